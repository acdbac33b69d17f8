"""Dtype names and limits, for code that must not import NumPy."""

NUMPY_DTYPES = frozenset(
    ["bool", "complex64", "complex128", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)

FLOAT16_MAX = 65504.0
"""The largest finite float16."""
