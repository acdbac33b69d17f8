"""Views that move, select or make elements without arithmetic."""

from __future__ import annotations

from offramp._ir.dims import Dim
from offramp._ir.values import Value
from offramp._ir.views.base import View, one_of


class Reshape(View):
    """The same elements in the output's shape. Also squeeze, unsqueeze, flatten and a copy."""

    input: Value
    output: Value


class Permute(View):
    """Axis `i` of the output is axis `axes[i]` of the input. Also every transpose."""

    input: Value
    axes: tuple[int, ...]
    output: Value


class Expand(View):
    """Broadcasts to the output's shape, which may have more leading axes."""

    input: Value
    output: Value


class Slice(View):
    """`output.shape[axis]` elements along `axis`, from `start` (in range), `step` (> 0) apart."""

    input: Value
    axis: int
    start: Dim
    output: Value
    step: int = 1


class Select(View):
    """The entry `index` (in range) of `axis`, with that axis removed."""

    input: Value
    axis: int
    index: Dim
    output: Value


class Split(View):
    """Consecutive pieces that make up all of `axis`. Their sizes are the outputs'."""

    input: Value
    axis: int
    outputs: tuple[Value, ...]


class Concat(View):
    """Joins two or more inputs of one dtype and rank along `axis`. An input may repeat."""

    inputs: tuple[Value, ...]
    axis: int
    output: Value


class Pad(View):
    """Adds `padding[axis] = (before, after)` elements, none negative, to every axis.

    `mode` is "constant" (filling with `value`), "reflect" or "replicate".
    """

    input: Value
    padding: tuple[tuple[Dim, Dim], ...]
    output: Value
    mode: str = "constant"
    value: float = 0

    _choices = one_of(mode="constant reflect replicate")


class Flip(View):
    """Reverses each of `axes`."""

    input: Value
    axes: tuple[int, ...]
    output: Value


class PixelShuffle(View):
    """(N, C * factor ** 2, H, W) to (N, C, H * factor, W * factor), with C varying slowest."""

    input: Value
    factor: int
    output: Value


class Gather(View):
    """`numpy.take(input, indices, axis)`: embedding, `index_select`, and indexing by one tensor.

    An index out of range is an error. Negative ones count from the end if `wraps`.
    """

    input: Value
    indices: Value
    axis: int
    output: Value
    wraps: bool = False


class GatherElements(View):
    """`torch.gather`. Off `axis`, the indices' sizes may be smaller than the input's."""

    input: Value
    indices: Value
    axis: int
    output: Value


class Index(View):
    """`input[indices]` with NumPy's advanced indexing by integers. None keeps a whole axis."""

    input: Value
    indices: tuple[Value | None, ...]
    output: Value


class IndexPut(View):
    """A copy of the input after `input[indices] = values`, or `+=` if `accumulate`.

    `indices` are as in `Index`, and `values` broadcast. Without `wraps`, as for `index_copy`,
    a negative index is an error.
    """

    input: Value
    indices: tuple[Value | None, ...]
    values: Value
    output: Value
    accumulate: bool = False
    wraps: bool = True


class SliceScatter(View):
    """A copy of the input with `source` written over a slice, which is given as in `Slice`."""

    input: Value
    source: Value
    axis: int
    start: Dim
    output: Value
    step: int = 1


class Full(View):
    """A tensor filled with `value`. Unless something about it is dynamic, it is a constant."""

    value: float | Dim
    output: Value


class Arange(View):
    """`start + step * i` for each position of the output. Fixed ranges are constants instead."""

    start: float | Dim
    step: float
    output: Value
