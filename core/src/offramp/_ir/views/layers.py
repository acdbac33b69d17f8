"""Views of neural network layers."""

from typing import Self

from offramp._ir.values import Value
from offramp._ir.views.base import View, Window, one_of


class Conv(Window):
    """Convolution. `weight` is (out channels, in channels / groups, *kernel).

    `padding` is `(before, after)` for each spatial axis, and is zeros. `quantize_input` is as in
    `Linear`, with one range for each image.
    """

    input: Value
    weight: Value
    output: Value
    bias: Value | None = None
    stride: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    quantize_input: bool = False


class ConvTranspose(Window):
    """Transposed convolution. `weight` is (in channels, out channels / groups, *kernel).

    `padding` is cut from the result as `(before, after)`; then `output_padding` is appended.
    """

    input: Value
    weight: Value
    output: Value
    bias: Value | None = None
    stride: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    output_padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1


class Pool(Window):
    """The base of `AvgPool` and `MaxPool`."""

    input: Value
    kernel: tuple[int, ...]
    output: Value
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    ceil_mode: bool = False
    _first_spatial_axis: int = 2

    @property
    def overhang(self) -> tuple[int, ...]:
        """How far the last window reaches past the padding, on each spatial axis.

        It counts as reading `ceil_mode`, and refuses the node if that is set on a dynamic size.
        """
        # Reading `__dict__` does not mark these fields as read; the visitor still has to.
        fields, first = self.__dict__, self._first_spatial_axis
        ones = (1,) * len(self.kernel)
        if not self.ceil_mode:
            return (0,) * len(ones)
        sizes, counts = (x.shape[first : first + len(ones)] for x in (self.input, self.output))
        steps = fields["stride"], fields.get("dilation", ones), fields["padding"]
        axes = zip(sizes, counts, self.kernel, *steps, strict=True)
        return tuple(
            max(0, (int(count) - 1) * stride + dilation * (kernel - 1) + 1 - int(size) - 2 * pad)
            for size, count, kernel, stride, dilation, pad in axes
        )

    @property
    def explicit_padding(self) -> tuple[tuple[int, int], ...]:
        """The `(before, after)` padding that gives the same windows without `ceil_mode`.

        It is `padding` with `overhang` added at the ends, and counts as reading both.
        """
        return tuple((n, n + more) for n, more in zip(self.padding, self.overhang, strict=True))

    def _as_channels_last(self, input: Value, output: Value) -> Self:
        return self._replace(input=input, output=output, _first_spatial_axis=1)


class AvgPool(Pool):
    """Average pooling. `padding` has one number per axis, for both of its ends.

    `ceil_mode` is set only where it adds a window, which then reaches `overhang` cells past the
    padding; those never count. Padded cells count if `count_include_pad`, which is set only where
    there is padding. `divisor` replaces the count.
    """

    count_include_pad: bool = False
    divisor: int | None = None


class MaxPool(Pool):
    """Max pooling, with `padding` and `ceil_mode` as in `AvgPool`. Padded cells never win.

    `indices_output` is int64: each maximum's position in its flattened spatial axes.
    """

    dilation: tuple[int, ...] = ()
    indices_output: Value | None = None


class AdaptiveAvgPool(View):
    """Output `i` of `m` averages inputs `floor(i * n / m)` up to `ceil((i + 1) * n / m)` of `n`.

    If refused, it comes back as `Reduce`, `AvgPool` or matrix products.
    """

    input: Value
    output: Value


class Resize(View):
    """Resamples the spatial axes to the output's. `mode` is "nearest" or "linear".

    With `r = in / out`, output `i` reads position `floor(i * r)` for nearest and
    `(i + 0.5) * r - 0.5` for linear, or `i * (in - 1) / (out - 1)` if `align_corners`. Calls whose
    scale factor gives another `r` have no view and are decomposed.
    """

    input: Value
    mode: str
    output: Value
    align_corners: bool = False

    _choices = one_of(mode="nearest linear")


class Linear(View):
    """`input @ weight.T + bias`: `input` is (..., in), `weight` (out, in) and `bias` (out,).

    Also every matrix product whose right side is a constant matrix. With `quantize_input`, which is
    dynamic quantization, the weight is quantized, and each row of the float input is quantized
    to 8 bits over its own range.
    """

    input: Value
    weight: Value
    output: Value
    bias: Value | None = None
    quantize_input: bool = False


class MatMul(View):
    """`left @ right`, each of rank 2 or more, with the leading axes broadcast.

    With `transpose_right`, the last two axes of `right` are swapped first. The core offers that
    form only to save a permute, so a visitor may leave the field unread.
    """

    left: Value
    right: Value
    output: Value
    transpose_right: bool = False


class BatchNorm(View):
    """Inference: `(input - mean) / sqrt(variance + eps) * weight + bias`, per channel.

    The input may have no spatial axis. One that follows a convolution has been folded into it.
    """

    input: Value
    mean: Value
    variance: Value
    eps: float
    output: Value
    weight: Value | None = None
    bias: Value | None = None


class LayerNorm(View):
    """Normalizes over `axes`, which are the last ones. `weight` and `bias` have their shape.

    `mean_output` and `rstd_output`, `1 / sqrt(variance + eps)`, keep `axes` with size 1.
    """

    input: Value
    axes: tuple[int, ...]
    eps: float
    output: Value
    weight: Value | None = None
    bias: Value | None = None
    mean_output: Value | None = None
    rstd_output: Value | None = None


class RmsNorm(View):
    """`input / sqrt(mean(input ** 2) + eps) * weight` over `axes`, which are the last ones."""

    input: Value
    axes: tuple[int, ...]
    eps: float
    output: Value
    weight: Value | None = None


class GroupNorm(View):
    """Normalizes each of `groups` runs of channels, with the spatial axes, if there are any.

    `weight` and `bias` are per channel. Also instance norm.
    """

    input: Value
    groups: int
    eps: float
    output: Value
    weight: Value | None = None
    bias: Value | None = None


class Attention(View):
    """`softmax(query @ key.T * scale + mask) @ value`, on (..., heads, length, features).

    `mask` is additive, or bool with True for "may attend"; a row with nothing to attend to gives
    zeros. `causal` masks key `j` from query `i < j`. Each key and value head serves `group_size`
    consecutive query heads. Most backends need no visitor for this: it decomposes into matrix
    products and a softmax.
    """

    query: Value
    key: Value
    value: Value
    scale: float
    output: Value
    mask: Value | None = None
    causal: bool = False
    group_size: int = 1


class Rotary(View):
    """A rotary position embedding: `input * cos + rotated * sin`, all of one float dtype.

    The last axis, of a fixed size `2 * n`, holds pairs of features: `i` and `i + n`, or `2 * i` and
    `2 * i + 1` if `interleaved`. Where the input has the pair `(a, b)`, `rotated` has `(-b, a)`.

    `cos` and `sin` broadcast to the input. With `half_tables` their last axis has size `n`, one
    entry for each pair. `shared_angles` says that both features of a pair are known to have the
    same entry, as they always do with `half_tables`.

    The model writes this as several nodes. If it is refused, or has no visitor, those are offered.
    """

    input: Value
    cos: Value
    sin: Value
    shared_angles: bool
    output: Value
    interleaved: bool = False
    half_tables: bool = False
