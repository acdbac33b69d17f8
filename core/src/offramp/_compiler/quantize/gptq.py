"""GPTQ: rounds a weight column by column, and corrects each error in the columns that remain.

See Frantar et al., "GPTQ", 2022. torchao's version runs only on CUDA, with its own formats.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from offramp._ir.quantization import pack_int4
from offramp._ir.values import Array, Value
from offramp._runtime.tensors import to_tensor

_COLUMNS_AT_ONCE = 64
DAMP = [0.1]


def checksum(integers: Array) -> int:
    """Of 4-bit integers as backends store them, which is how `Weights` knows a block."""
    return zlib.crc32(np.ascontiguousarray(pack_int4(integers)).data)


def corrected(weight: Value, nearest: Value, inputs: Tensor) -> Value:
    """4-bit integers at the scales of `nearest`, with less error in `inputs @ weight.T`."""
    assert nearest.quantization is not None
    hessian = inputs.T @ inputs
    diagonal = hessian.diagonal()
    if not 0 < diagonal.sum() < torch.inf:
        return nearest
    order = diagonal.argsort(descending=True, stable=True)
    # With few rows most correlations are chance, so they are trusted less.
    damping = 0.01 + DAMP[0] * len(order) / len(inputs)
    diagonal += damping * diagonal + 0.01 * diagonal.mean()
    # With H = R @ R.T and R upper triangular, column j takes on errors[:j] by R[:j, j] / R[j, j].
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    shares = (factor / factor.diagonal()).T.contiguous().numpy()

    block = len(order) // nearest.quantization.scale.shape[1]
    scales = np.ascontiguousarray(nearest.quantization.scale.T)[order.numpy() // block]
    real = to_tensor(weight.data, "float32").T[order].numpy()
    integers, errors = np.empty(real.shape, np.int8), np.empty(real.shape, np.float32)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = start + _COLUMNS_AT_ONCE
        wanted = real[start:end] + shares[start:end, :start] @ errors[:start]
        for j, column in enumerate(wanted, start):
            column += shares[j, start:j] @ errors[start:j]
            integers[j] = np.rint(column / scales[j]).clip(-8, 7)
            errors[j] = real[j] - integers[j] * scales[j]
    data = np.ascontiguousarray(integers[order.argsort().numpy()].T)
    return Value("int8", weight.shape, data, quantization=nearest.quantization)
