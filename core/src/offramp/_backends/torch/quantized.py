"""Reference implementations of the graph's three quantization ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _expand_blocks(part: Tensor, like: Tensor) -> Tensor:
    for axis, (count, size) in enumerate(zip(part.shape, like.shape, strict=True)):
        if count not in (1, size):
            part = part.repeat_interleave(size // count, axis)
    return part


def quantize(
    input: Tensor, scale: Tensor, zero_point: Tensor, minimum: int, maximum: int, dtype: torch.dtype
) -> Tensor:
    rounded = (input * (1 / _expand_blocks(scale, input))).round() + _expand_blocks(
        zero_point, input
    )
    return rounded.clamp(minimum, maximum).to(dtype)


def dequantize(input: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return (input.float() - _expand_blocks(zero_point, input)) * _expand_blocks(scale, input)


def dynamic(input: Tensor, axes: int) -> Tensor:
    """Dynamic 8-bit fake quantization, with min and max taken over the last `axes` axes."""
    if not input.numel():
        return input
    last = list(range(-axes, 0))
    low, high = input.amin(last, True).clamp(max=0), input.amax(last, True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    zero_point = (-low / scale).round()
    return (((input / scale).round() + zero_point).clamp(0, 255) - zero_point) * scale


QUANTIZED_OPS: dict[str, Callable[..., Any]] = {
    f"quant.{function.__name__}.default": function for function in (quantize, dequantize, dynamic)
}
