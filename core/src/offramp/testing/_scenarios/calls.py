"""What changes from one call to the next: sizes, state, and the memory of the inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offramp.testing._grids.base import Samples, weight, x
from offramp.testing._scenarios.base import calls

# Larger than the example, then 1, which broadcasts, then a size that the engine has seen before.
_SIZES = (3, 17, 1, 6, 3)


def flatten_and_scale(values: Tensor) -> Tensor:
    return values.reshape(-1) * values.shape[0]


def last_row_and_concat(values: Tensor) -> Tensor:
    return torch.cat([values, values[-1:] * 2])


def add_positions(values: Tensor) -> Tensor:
    return values + torch.arange(values.shape[0])[:, None]


def variance(values: Tensor) -> Tensor:
    """NaN for a single row."""
    return values.var(0)


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def dynamic() -> Samples:
    matrix, bias, kernel = weight(5, 4), weight(5), weight(4, 3, 3, 3)
    yield calls(F.linear, *((x(2, n, 4), matrix, bias) for n in _SIZES))
    yield calls(torch.add, *((x(n, 4), x(n, 1)) for n in _SIZES))
    yield calls(torch.matmul, *((x(2, n), x(n, 4)) for n in _SIZES))
    yield calls(F.leaky_relu, *((x(n, 4), 0.2) for n in _SIZES))
    yield calls(F.layer_norm, *((x(n, 8), (8,)) for n in _SIZES))
    for reduction in (torch.mean, torch.amax, torch.softmax):
        yield calls(reduction, *((x(2, n), 1) for n in _SIZES))
    for function in (torch.t, flatten_and_scale, last_row_and_concat, add_positions):
        yield calls(function, *(x(n, 4) for n in _SIZES))
    yield calls(variance, *(x(n, 4) for n in _SIZES), may_raise=True)
    yield calls(causal_attention, *(tuple(x(3, 1, 2, n, 4) / 2) for n in _SIZES))
    images = [(2, 3, 8, 6), (3, 3, 13, 16), (1, 3, 6, 9), (2, 3, 8, 6)]
    yield calls(F.conv2d, *((x(*shape), kernel, None, 2, 1) for shape in images))
    yield calls(F.max_pool2d, *((x(*shape), 2) for shape in images))
    yield calls(F.adaptive_avg_pool2d, *((x(*shape), 1) for shape in images))


class RunningSum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.total = nn.Buffer(x(2, 4))

    def forward(self, values: Tensor) -> Tensor:
        self.total.add_(values)
        return self.total * 2


class Delay(nn.Module):
    """Reads the old state after the new one is computed, and moves one buffer into another."""

    def __init__(self) -> None:
        super().__init__()
        self.last, self.before_last = nn.Buffer(x(2, 4)), nn.Buffer(x(2, 4))

    def forward(self, values: Tensor) -> Tensor:
        old = self.before_last.clone()
        self.before_last.copy_(self.last)
        self.last.copy_(values * 2)
        return old + values


class Recurrent(nn.Module):
    """Returns its new state, which the next call must not change."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.weight = nn.Buffer(x(2, 4)), nn.Buffer(x(4, 4) / 8)

    def forward(self, values: Tensor) -> Tensor:
        hidden = torch.tanh(F.linear(self.hidden, self.weight) + values)
        self.hidden.copy_(hidden)
        return hidden


class KVCache(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.zeros(1, 2, 6, 4)) for _ in range(2))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        self.keys.index_copy_(2, position, token * 0.5)
        self.values.index_copy_(2, position, token)
        return (token @ self.keys.mT).softmax(-1) @ self.values


class Counter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.ones(1, dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        self.count.add_(1)
        return values * self.count


def state() -> Samples:
    for module in (RunningSum(), Delay(), Recurrent(), Counter()):
        yield calls(module, *(x(2, 4) for _ in range(4)))
    yield calls(KVCache(), *((x(1, 2, 1, 4) / 2, torch.tensor([n])) for n in (0, 1, 5, 1)))


def write_to_input(values: Tensor, other: Tensor) -> Tensor:
    return values.add_(other) * other


def write_to_a_slice(values: Tensor, other: Tensor) -> Tensor:
    result = values + other
    result[:, 1:3].mul_(2)
    return result


def return_twice(values: Tensor, other: Tensor) -> tuple[Tensor, ...]:
    total = values + other
    return total, total, total.reshape(-1), values


def read_input_again(values: Tensor, other: Tensor) -> Tensor:
    """Wrong if an engine computes the activation in the memory of its operand."""
    return F.leaky_relu(values, 0.2) * other + values


def same_operand_twice(values: Tensor, other: Tensor) -> Tensor:
    return values * values + (other + other)


def aliasing() -> Samples:
    functions = (write_to_input, write_to_a_slice, return_twice, read_input_again)
    for function in (*functions, same_operand_twice):
        yield calls(function, (x(3, 4), x(3, 4)), (x(3, 4), x(4, 3).t()), (x(3, 4), x(3, 4)))
