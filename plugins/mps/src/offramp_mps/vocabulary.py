"""The dtypes and the simple operations that a payload may name, by their MPSGraph names.

`validation.py` has the rule for each of these, and for the operations that take more arguments.
"""

# PyTorch's dtype names, each with the suffix of its `MPSDataType` constant.
DATA_TYPES = {
    "bool": "Bool",
    "uint8": "UInt8",
    "int8": "Int8",
    "int16": "Int16",
    "int32": "Int32",
    "int64": "Int64",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Float32",
}
ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(("int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "float32"), 4),
    "int64": 8,
}

BOOL = frozenset({"bool"})
INDEX = frozenset({"int32", "int64"})
INTEGER = INDEX | {"uint8", "int8", "int16"}
# bfloat16 is only moved and cast: arithmetic on it is done in float32.
FLOAT = frozenset({"float16", "float32"})
NUMBER = INTEGER | FLOAT

_FLOAT_FUNCTIONS = (
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exponent", "exponentBase2", "logarithm", "logarithmBase2", "logarithmBase10"),
    *("squareRoot", "reverseSquareRoot", "reciprocal", "erf", "sigmoid"),
    *("floor", "ceil", "truncate", "rint", "isNaN", "isInfinite", "signbit"),
)
_COMPARISONS = (
    *("equal", "notEqual"),
    *("lessThan", "lessThanOrEqualTo", "greaterThan", "greaterThanOrEqualTo"),
)

# NAMEWithTensor:name:, and the dtypes that each takes.
UNARY = {
    **dict.fromkeys(_FLOAT_FUNCTIONS, FLOAT),
    **dict.fromkeys(("absolute", "negative", "sign"), NUMBER - {"uint8"}),
    "bitwiseNOT": INTEGER,
    "not": BOOL,
}

# NAMEWithPrimaryTensor:secondaryTensor:name:
BINARY = {
    **dict.fromkeys(("addition", "subtraction", "multiplication", "division", "modulo"), NUMBER),
    **dict.fromkeys(_COMPARISONS, NUMBER),
    **dict.fromkeys(("power", "atan2"), FLOAT),
    # The first pair aborts on integers, and the second drops NaN.
    **dict.fromkeys(("maximumWithNaNPropagation", "minimumWithNaNPropagation"), FLOAT),
    **dict.fromkeys(("maximum", "minimum"), INTEGER),
    **dict.fromkeys(("bitwiseAND", "bitwiseOR", "bitwiseXOR"), INTEGER),
    **dict.fromkeys(("bitwiseLeftShift", "bitwiseRightShift"), INDEX),
    **dict.fromkeys(("logicalAND", "logicalOR", "logicalXOR"), BOOL),
}

RETURNS_BOOL = frozenset({*_COMPARISONS, "isNaN", "isInfinite", "signbit"})

CONVOLUTIONS = ("convolution", "convolutionDataGradient", "depthwiseConvolution")

# NAMEWithTensor:axes:name:. Reduced axes stay, with size 1.
REDUCTIONS = {
    **dict.fromkeys(("reductionSum", "reductionProduct"), FLOAT | INDEX),
    **dict.fromkeys(("reductionMaximumPropagateNaN", "reductionMinimumPropagateNaN"), FLOAT),
    **dict.fromkeys(("reductionMaximum", "reductionMinimum"), INDEX),
}

# NAMEWithTensor:axis:name:, which keep the shape.
SCANS = {"softMax": FLOAT, "cumulativeSum": FLOAT | INDEX, "cumulativeProduct": FLOAT | INDEX}
