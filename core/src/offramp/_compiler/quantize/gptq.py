"""GPTQ: rounds a weight column by column, and corrects each error in the columns that remain.

See Frantar et al., "GPTQ", 2022. torchao's version runs only on CUDA, with its own formats.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from offramp._ir.quantization import pack_int4
from offramp._ir.values import Array, Value
from offramp._ir.views.layers import Conv, Linear
from offramp._runtime.tensors import to_tensor

_COLUMNS_AT_ONCE = 64
# About how many rows of each layer's input are held.
_SAMPLED_ROWS = 4096


class Sample:
    """Evenly spaced rows of a layer's input from each round. A convolution's rows are patches."""

    def __init__(self, layer: Conv | Linear, rounds: int) -> None:
        self._layer, self._per_call = layer, max(1, _SAMPLED_ROWS // rounds)
        self.rows: list[Tensor] = []

    def observe(self, x: Tensor) -> None:
        layer = self._layer
        if not x.numel():
            return
        if isinstance(layer, Conv):
            x = torch.nn.functional.pad(x, [n for sides in layer.padding[::-1] for n in sides])
            windows = zip(layer.weight.fixed_shape[2:], layer.stride, layer.dilation, strict=True)
            for axis, (size, stride, dilation) in enumerate(windows, 2):
                x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
            x = x.movedim(1, layer.input.rank - 1)
        positions = x.shape[: layer.input.rank - 1]
        count = positions.numel()
        chosen = torch.linspace(
            0, count - 1, min(count, self._per_call), dtype=torch.float64
        ).long()
        rows = x[torch.unravel_index(chosen, positions)] if positions else x
        rows = rows.reshape(len(chosen), -1).nan_to_num(0, 0, 0)
        # Every token counts alike, since the first can dwarf all the others.
        is_token = isinstance(layer, Linear)
        self.rows.append(torch.nn.functional.normalize(rows).bfloat16() if is_token else rows)


def checksum(integers: Array) -> int:
    """Of 4-bit integers as backends store them, which is how `Weights` knows a block."""
    return zlib.crc32(np.ascontiguousarray(pack_int4(integers)).data)


def corrected(weight: Value, nearest: Value, inputs: Tensor) -> Value:
    """Integers at the scales of `nearest`, with less error on `inputs`, which are rows."""
    assert nearest.quantization is not None
    hessian = inputs.T @ inputs
    diagonal = hessian.diagonal()
    if not 0 < diagonal.sum() < torch.inf:
        return nearest
    order = diagonal.argsort(descending=True, stable=True)
    # With few rows most correlations are chance, so they are trusted less.
    damping = 0.01 + 0.1 * len(order) / len(inputs)
    diagonal += damping * diagonal + 0.01 * diagonal.mean()
    # With H = R @ R.T and R upper triangular, column j takes on errors[:j] by R[:j, j] / R[j, j].
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    shares = (factor / factor.diagonal()).T.contiguous().numpy()

    low, high = {4: (-8, 7), 7: (-63, 63)}.get(nearest.quantization.bits, (-127, 127))
    scales = nearest.quantization.scale
    scales = np.ascontiguousarray(scales.reshape(len(scales), -1).T)
    scales = scales[order.numpy() // (len(order) // len(scales))]
    real = to_tensor(weight.data, "float32").flatten(1).T[order].numpy()
    integers, errors = np.empty(real.shape, np.int8), np.empty(real.shape, np.float32)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = start + _COLUMNS_AT_ONCE
        wanted = real[start:end] + shares[start:end, :start] @ errors[:start]
        for j, column in enumerate(wanted, start):
            column += shares[j, start:j] @ errors[start:j]
            integers[j] = np.rint(column / scales[j]).clip(low, high)
            errors[j] = real[j] - integers[j] * scales[j]
    data = np.ascontiguousarray(integers[order.argsort().numpy()].T).reshape(nearest.data.shape)
    return Value("int8", weight.shape, data, quantization=nearest.quantization)
