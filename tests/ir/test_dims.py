"""Symbolic sizes agree with integer arithmetic, and refuse to pass for ints."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp._ir import dims
from offramp.sdk import FormatError, Refused

A, B = dims.symbol("s0"), dims.symbol("s1")
SIZES = {"s0": 7, "s1": 12}
leaves = st.sampled_from([(A, 7), (B, 12)]) | st.integers(-4, 9).map(lambda n: (n, n))


def combined(function, left, right):
    if function in (operator.floordiv, operator.mod) and not right[1]:
        return left
    return function(left[0], right[0]), function(left[1], right[1])


FUNCTIONS = st.sampled_from(
    [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
)
expressions = st.recursive(
    leaves, lambda inner: st.builds(combined, FUNCTIONS, inner, inner), max_leaves=8
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(expressions)
def test_arithmetic_and_text(pair):
    dim, value = pair
    assert dims.evaluate(dim, SIZES) == value
    assert dims.from_text(dims.to_text(dim)) == dim


def test_equal_sizes_compare_equal():
    assert (A + 1) * B - B == B * A
    assert (4 * A * B + 2 * A) // (2 * A) == 2 * B + 1
    assert dims.apply("max", A + 2, A) == A + 2


@pytest.mark.parametrize(
    "use", [int, bool, range, float, lambda dim: dim < 3, lambda dim: dim * 0.5]
)
def test_a_dynamic_size_is_no_int(use):
    with pytest.raises(Refused, match="dynamic"):
        use(A)


@pytest.mark.parametrize(
    "text", ["", "1 +", "1 2", "1 0 //", "a.b", "9" * 99, "a b + " + "c d + * " * 99]
)
def test_bad_text(text):
    with pytest.raises(FormatError):
        dims.from_text(text)


def test_the_size_after_many_strided_layers_stays_cheap():
    size, expected = A, 7
    for _ in range(30):
        size, expected = ((n * 3 - 1) // 2 + 1 for n in (size, expected))
    assert dims.evaluate(dims.from_text(dims.to_text(size)), SIZES) == expected
