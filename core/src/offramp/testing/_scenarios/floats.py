"""Where float arithmetic goes wrong: 16-bit tensors, long sums, and the ends of the range."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp.testing._grids.base import Samples, constant, positive, weight, x
from offramp.testing._scenarios.base import calls, put
from offramp.testing._scenarios.calls import causal_attention


def half() -> Samples:
    """PyTorch accumulates 16-bit floats in float32, and rounds once."""
    for dtype in (torch.float16, torch.bfloat16):
        row, ones = x(2, 4096).to(dtype), torch.ones(2, 4096, dtype=dtype)
        small, matrix = x(3, 8).to(dtype), constant((positive(3, 4096) / 8).to(dtype))
        yield calls(torch.add, (small, small.flip(0)))
        yield calls(torch.sum, (row.abs(), 1), (ones, 1))
        yield calls(torch.mean, (row.abs(), 1), (ones * 100, 1))
        yield calls(F.linear, (row.abs(), matrix), (ones, matrix))
        yield calls(torch.softmax, (small, 1), (small + 30, 1))
        yield calls(Tensor.float, small)
        yield calls(Tensor.to, (x(3, 8), dtype))
    small = x(3, 8).half()
    yield calls(F.gelu, small, small * 50)
    yield calls(F.layer_norm, (small, (8,)), (small * 300, (8,)))
    yield calls(F.conv2d, (x(1, 3, 5, 5).half(), constant(x(4, 3, 3, 3).half())))


def long_sums() -> Samples:
    """A norm divides any error in the mean of equal numbers by the square root of its epsilon."""
    scale, bias = weight(4096), constant(torch.ones(4096))
    rows = [x(1, 4096), torch.full((1, 4096), 1000.1), x(1, 4096) + 100]
    yield calls(F.layer_norm, *((row, (4096,), scale, bias) for row in rows))
    scale, bias = weight(4), constant(torch.ones(4))
    images = [x(1, 4, 64, 64), torch.full((1, 4, 64, 64), 0.7), torch.full((1, 4, 64, 64), 254.9)]
    yield calls(F.instance_norm, *((image, None, None, scale, bias) for image in images))
    yield calls(F.group_norm, *((image, 2, scale, bias) for image in images))
    yield calls(torch.var, (x(2, 4096), 1), (x(2, 4096) + 1000, 1))
    page = (torch.rand(1, 1, 512, 512) > 0.05) * 254.9
    yield calls(torch.mean, (positive(1, 1, 512, 512), (2, 3)), (page, (2, 3)))
    # With dynamic sizes, a visitor cannot see that the sum is long.
    yield calls(F.instance_norm, x(1, 1, 8, 6), page[..., :500])


def entropy(p: Tensor) -> Tensor:
    """Finite at 0, unless the engine flushes the denormal to zero."""
    return p * torch.log(p + 1e-40)


def angle_of_negated(y: Tensor, x: Tensor) -> Tensor:
    """The sign of a zero decides between pi and -pi."""
    return torch.atan2(-y, x)


def rms_norm(values: Tensor) -> Tensor:
    return values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + 1e-6)


def addmm_without_product(added: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(added, left, right, alpha=0)


def largest(values: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.topk(1))


def float_range() -> Samples:
    plain, top = x(2, 4), torch.finfo().max
    nan, inf = put(plain, (0, 1), math.nan), put(put(plain, (0, 1), math.inf), (1, 2), -math.inf)
    for activation in (torch.relu, F.hardtanh, torch.sigmoid, torch.tanh):
        yield calls(activation, plain, nan, inf, plain * 1e30, may_raise=True)
    for activation in (F.gelu, F.silu, F.softplus):
        yield calls(activation, plain, nan, plain * 100, may_raise=True)
    masked = put(plain, (0, 1), -math.inf)
    yield calls(torch.amax, *((each, 1) for each in (plain, nan, inf)), may_raise=True)
    scores = (plain, masked, plain + 1000, nan)
    yield calls(torch.softmax, *((each, 1) for each in scores), may_raise=True)
    # The operand that is not selected must not reach the result.
    finite = (nan + inf).isfinite()
    yield calls(torch.where, *((finite, n, -plain) for n in (plain, nan, inf)), may_raise=True)
    yield calls(largest, plain, put(inf, (0, 0), top), may_raise=True)
    yield calls(entropy, torch.tensor([0.5, 0.5]), torch.tensor([0.0, 1.0]), may_raise=True)
    yield calls(angle_of_negated, (x(2), x(2)), (torch.zeros(2), -torch.ones(2)), may_raise=True)
    yield calls(rms_norm, plain, plain * 1000, may_raise=True)
    slopes = (x(2), torch.tensor([math.inf, math.nan]))
    yield calls(F.prelu, *((positive(1, 2, 2, 2), each) for each in slopes), may_raise=True)
    factors = ((x(2, 2), each, x(4, 2)) for each in (plain, nan))
    yield calls(addmm_without_product, *factors, may_raise=True)
    # Earlier queries do not attend to the last key.
    query, key, value = x(3, 1, 1, 4, 8) / 2
    keys = (key, put(key, (0, 0, 3, 0), math.nan))
    yield calls(causal_attention, *((query, each, value) for each in keys), may_raise=True)
    # Large enough for Winograd's algorithm, whose transforms spread an infinity and overflow.
    image, kernel = x(1, 128, 12, 12), constant(x(128, 128, 3, 3) / 200)
    huge = put(image, (0, 0, slice(4, 6), slice(4, 6)), -top)
    images = (image, put(image, (0, 0, 5, 5), math.inf), huge)
    yield calls(F.conv2d, *((each, kernel, None, 1, 1) for each in images), may_raise=True)
