"""Views that combine the elements along some axes. Inputs have at least one axis."""

from offramp._ir.values import Value
from offramp._ir.views.base import View, one_of


class Reduce(View):
    """Reduces `axes` (sorted, never empty), keeping the dtype. With `keepdim` they stay, as 1.

    `function` is one of sum, mean, prod, max, min, and, on bools, any and all.
    """

    function: str
    input: Value
    axes: tuple[int, ...]
    output: Value
    keepdim: bool = False

    _choices = one_of(function="sum mean prod max min any all")


class ArgReduce(View):
    """The int64 position of the first "max" or "min" (`function`) along `axis`.

    NaN wins. With `keepdim` the axis stays, as 1.
    """

    function: str
    input: Value
    axis: int
    output: Value
    keepdim: bool = False

    _choices = one_of(function="max min")


class Cumsum(View):
    """The inclusive running sum along `axis`, keeping the dtype."""

    input: Value
    axis: int
    output: Value


class TopK(View):
    """The `k` largest or smallest along `axis`, best first. NaN counts as the largest.

    `indices_output` is their int64 positions, if anything reads them.
    """

    input: Value
    k: int
    axis: int
    output: Value
    indices_output: Value | None = None
    largest: bool = True


class Softmax(View):
    """Softmax along `axis`, or its logarithm if `log`."""

    input: Value
    axis: int
    output: Value
    log: bool = False
