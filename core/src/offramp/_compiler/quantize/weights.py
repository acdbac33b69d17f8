"""Quantizes weights to symmetric integers, per output channel, per tensor or in blocks."""

import numpy as np
import torch

from offramp._compiler.quantize.layers import Weight, by_group
from offramp._ir.quantization import Quantization
from offramp._ir.values import Array, Value
from offramp._plugin.backend import Scheme
from offramp._runtime.tensors import to_tensor

# With 16 levels, clipping a block's largest weight often costs less than the coarser step.
_CLIPPINGS = (1.0, 0.9, 0.8)
_ROWS_AT_ONCE = 1 << 18


def gets_4_bits(weight: Weight, scheme: Scheme) -> bool:
    # An embedding that is tied to the output layer keeps 8 bits, because it multiplies the
    # largest activations. In 4 bits, it alone makes GPT-2's perplexity eight times as high.
    if scheme.weight_bits != 4 or weight.is_tied or weight.min_scale is not None:
        return False
    return not scheme.per_tensor_weights and _splits_into_blocks(weight.value, scheme.block)


def _splits_into_blocks(weight: Value, block: int | None) -> bool:
    return bool(block and weight.rank == 2 and weight.fixed_shape[1] % block == 0)


def integers_of(weight: Weight, scheme: Scheme) -> Value:
    """The one quantized value that every layer with this weight reads."""
    if weight.integers is None:
        keeps_bytes = scheme.weight_bits == 4 and not gets_4_bits(weight, scheme)
        bits = 8 if keeps_bytes else scheme.weight_bits
        weight.integers = quantize_weight(
            weight.value, bits, scheme.block, weight.min_scale, scheme.per_tensor_weights
        )
    return weight.integers


def corrected_bias(weight: Weight, bias: Value | None) -> Value:
    """The bias, less the mean error that rounding the weight adds to each output channel."""
    integers, mean = weight.integers, weight.input_mean
    assert integers and integers.quantization and mean is not None
    error = integers.quantization.dequantize(integers.data) - weight.value.data
    grouped = by_group(error, len(mean))
    shift = np.einsum("goik,gi->go", grouped, mean.reshape(len(grouped), -1)).ravel()
    return Value.of((bias.data if bias else 0) - shift)


def quantize_weight(
    weight: Value,
    bits: int,
    block: int | None,
    min_scale: Array | None = None,
    per_tensor: bool = False,
) -> Value:
    """`weight` has its output channels first. Matrices whose rows split into blocks get `bits`.

    `min_scale` is the smallest scale that each channel of an 8-bit weight may have.
    With `per_tensor`, every weight has one scale, and no blocks.
    """
    real = to_tensor(weight.data, "float32").reshape(int(weight.shape[0]), -1)
    if bits == 4 and block and not per_tensor and _splits_into_blocks(weight, block):
        blocks = real.reshape(-1, block)
        pieces = [_four_bits(piece) for piece in blocks.split(_ROWS_AT_ONCE // block)]
        integers, scale = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    else:
        bits = 7 if bits == 7 else 8
        largest = torch.maximum(real.amax(1, True), -real.amin(1, True))
        scale = _positive_normal(largest / (2 ** (bits - 1) - 1))
        if min_scale is not None:
            scale = scale.maximum(to_tensor(min_scale, "float32").reshape(-1, 1))
        if per_tensor:
            scale = scale.amax(0, True)
        integers = (real / scale).round_().to(torch.int8)
    shape = (1 if per_tensor else len(real), -1, *[1] * (weight.rank - 2))
    zero_point = np.zeros((1,) * weight.rank, np.int32)
    qparams = Quantization(scale=scale.reshape(shape).numpy(), zero_point=zero_point, bits=bits)
    return Value(
        "int8", weight.shape, integers.numpy().reshape(weight.data.shape), quantization=qparams
    )


def _positive_normal(scale: torch.Tensor) -> torch.Tensor:
    """Engines take only normal positive scales, and a channel of zeros has none."""
    return scale.clamp(min=1e-12)


def _four_bits(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    full = torch.maximum(blocks.amin(1, True) / -8, blocks.amax(1, True) / 7)
    # Block scales are bfloat16 numbers, so that an engine can store them in 16 bits exactly.
    scales = _positive_normal(torch.stack([full * clip for clip in _CLIPPINGS])).bfloat16().float()
    rounded = (blocks / scales).round_().clamp_(-8, 7).mul_(scales)
    errors = rounded.sub_(blocks).square_().sum(-1, True)
    scale = scales.gather(0, errors.min(0, True).indices)[0]
    return (blocks / scale).round_().clamp_(-8, 7).to(torch.int8), scale
