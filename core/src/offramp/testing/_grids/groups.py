"""Grids for quantized ops: float layers for `quantize=`, and PT2E's dequantize-op-quantize."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._torch_internals.conformance import quantized_decomposed
from offramp.testing._grids.base import Samples, call, constant, integers, product, weight, x

_OPS = quantized_decomposed
_PICTURE = (2, 4, 7, 6)
_SCALE = 0.05


def _conv_clamp(image: Tensor, kernel: Tensor, low: float, high: float | None) -> Tensor:
    return F.conv2d(image, kernel).clamp(low, high)


def _switched_off(*shape: int) -> Tensor:
    """A weight with a channel of zeros, and one whose scale is too small to hold a bias."""
    sizes = torch.tensor([0, 1e-9, 1]).reshape(3, *[1] * len(shape))
    return constant(torch.randn(3, *shape) * sizes)


def conv() -> Samples:
    for stride, padding, dilation in [(1, 0, 1), ((2, 1), (1, 2), 1), (1, 1, (1, 2))]:
        options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        yield call(F.conv2d, x(*_PICTURE) + 1, weight(3, 4, 3, 2), weight(3), **options)
        yield call(F.conv2d, x(*_PICTURE) + 1, weight(4, 1, 3, 3), None, groups=4, **options)
    yield call(F.conv2d, x(*_PICTURE), weight(6, 2, 2, 3), weight(6), groups=2)
    yield call(F.conv2d, x(*_PICTURE), _switched_off(4, 1, 1), weight(3))
    for low, high in [(0.0, None), (0.0, 6.0), (1.0, 3.0)]:
        yield call(_conv_clamp, x(*_PICTURE), weight(3, 4, 1, 1), low, high)


def _tied(tokens: Tensor, table: Tensor) -> Tensor:
    return F.linear(F.embedding(tokens, table), table)


def linear() -> Samples:
    for shape in [(64,), (3, 64), (2, 3, 96), (3, 7)]:
        yield call(F.linear, x(*shape) + 1, weight(5, shape[-1]), constant(x(5) * 8))
    yield call(F.linear, x(3, 64), weight(1, 64))
    yield call(F.linear, x(3, 64), _switched_off(64), weight(3))
    yield call(F.linear, x(3, 64) * torch.tensor([[0], [1], [3]]), weight(5, 64), weight(5))
    yield call(torch.addmm, weight(5), x(3, 64), weight(64, 5))
    yield call(_tied, integers(2, 3, low=0, high=6), weight(6, 64))


def residual(y: Tensor) -> Tensor:
    return (y + F.max_pool2d(y, 3, 1, 1)).relu()


def pool(y: Tensor) -> Tensor:
    return F.max_pool2d(y, 2, ceil_mode=True)


def pad(y: Tensor) -> Tensor:
    return F.pad(y, (1, 0, 2, 1))


def shuffle(y: Tensor) -> Tensor:
    return y.permute(0, 1, 3, 2).reshape(2, 4, 2, 21)


def _between(image: Tensor, first: Tensor, op: Callable[[Tensor], Tensor], last: Tensor) -> Tensor:
    return F.conv2d(op(F.conv2d(image, first)), last)


def between() -> Samples:
    """Ops that stay quantized between two layers."""
    for op in (residual, pool, pad, shuffle):
        yield call(_between, x(*_PICTURE) + 1, weight(4, 4, 1, 1), op, weight(3, 4, 1, 1))


def _rounded(real: Tensor, scale: float, offset: int, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    how = (scale, limits.min + 128 + offset, limits.min, limits.max, dtype)
    result: Tensor = _OPS.dequantize_per_tensor(_OPS.quantize_per_tensor(real, *how), *how)
    return result


def _operands(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Inputs for `_group`, none so near a tie that half precision could round it the other way.

    That would be one step of the input, which an op with a finer result turns into several.
    """
    operands = []
    for n, shape in enumerate(shapes, 1):
        steps = x(*shape) / (_SCALE / n)
        nearest, room = steps.round(), (0.48 - steps.abs() / 400).clamp(min=0)
        operands.append((nearest + (steps - nearest).clamp(-room, room)) * (_SCALE / n))
    return operands


def _group(op: Callable[..., Tensor], *reals: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Each operand has a scale and a zero point of its own."""
    operands = [_rounded(real, _SCALE / n, -20 * n, dtype) for n, real in enumerate(reals, 1)]
    return _rounded(op(*operands), scale, -20, dtype)


def _layer(
    op: Callable[..., Tensor],
    real: Tensor,
    stored: Tensor,
    scales: Tensor,
    bias: Tensor,
    **how: Any,
) -> Tensor:
    if len(scales) == 1:
        kernel = _OPS.dequantize_per_tensor(stored, 0.004, 0, -127, 127, torch.int8)
    else:
        axis = int(op is F.conv_transpose2d)
        kernel = _OPS.dequantize_per_channel(stored, scales, None, axis, -127, 127, torch.int8)
    return _group(lambda y: op(y, kernel, bias).relu(), real, **how)


def mean(y: Tensor) -> Tensor:
    return y.mean((2, 3), keepdim=True)


def average(y: Tensor) -> Tensor:
    return F.avg_pool2d(y, 2)


def cat(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)


def pt2e() -> Samples:
    """A scale of 0.05 is the input's own, so data movement can copy; any other requantizes."""
    layers = [(F.linear, (3, 6)), (F.conv2d, (3, 4, 2, 2)), (F.conv_transpose2d, (4, 3, 2, 2))]
    for dtype in (torch.int8, torch.uint8):
        for op, shape in layers:
            for channels in (1, 3):
                stored = constant(integers(*shape, low=-127, high=128).to(torch.int8))
                scales = constant(torch.linspace(0.002, 0.006, channels))
                operands = *_operands(_PICTURE), stored, scales, weight(3)
                yield call(_layer, op, *operands, scale=0.04, dtype=dtype)
        for joins in (torch.add, torch.sub, torch.mul, cat):
            yield call(_group, joins, *_operands(_PICTURE, _PICTURE), scale=0.07, dtype=dtype)
        yield call(_group, torch.matmul, *_operands((2, 3, 4), (2, 4, 5)), scale=0.15, dtype=dtype)
        for bounded in (torch.sigmoid, torch.tanh, mean):
            yield call(_group, bounded, *_operands(_PICTURE), scale=0.01, dtype=dtype)
        for how in product(op=(pool, pad, shuffle, average, F.hardswish), scale=(0.05, 0.03)):
            yield call(_group, how["op"], *_operands(_PICTURE), scale=how["scale"], dtype=dtype)


# The samples of these are lowered with each scheme that the backend declares.
BY_SCHEME = {"between": between, "conv": conv, "linear": linear}
GRIDS = {**BY_SCHEME, "pt2e": pt2e}
