"""One call of an operator, and the module that makes several such calls."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from offramp._runtime.tensors import dtype_name
from offramp._torch_internals import pytree

# The seed that OpInfo's wrappers of random operators set for themselves.
SEED = 42


@dataclass(frozen=True, eq=False)
class Sample:
    """`function(*args, **kwargs)`. An `nn.Parameter` is a constant; other tensors are inputs.

    `after_conv` passes the first input through a convolution that changes no value, so that a
    backend meets it in the layout of its convolutions; the results in `into_conv`, by position
    and shape, then enter another. `undefined` says that only the types of the results are defined.

    `later` holds the `args` of further calls. With `may_raise`, their values are beyond what some
    engines hold, and a clear error is as good as the right result.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    after_conv: bool = False
    into_conv: tuple[tuple[int, torch.Size], ...] = ()
    undefined: bool = False
    later: tuple[tuple[Any, ...], ...] = ()
    may_raise: bool = False

    def tensors(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    def inputs(self, change: Callable[[Tensor], Tensor] = torch.clone) -> list[Tensor]:
        """Copies of the tensors that are not constants."""
        return [change(x.detach()) for x in self.tensors() if not isinstance(x, nn.Parameter)]

    def eager(self, change: Callable[[Tensor], Tensor] = torch.clone) -> list[Any]:
        """PyTorch's results on changed copies of the tensors, then what the inputs hold."""
        module, inputs = SampleModule(self, change), self.inputs(change)
        return [*seeded(module, inputs), *inputs]

    def between_convs(self) -> Sample:
        """A sample that follows a convolution, with one more after each result that can take it.

        Only then can the permutes of a channels-last backend cancel across the operator.
        """
        if not self.after_conv or self.undefined:
            return self
        results = seeded(SampleModule(self), self.inputs())
        images = tuple((n, y.shape) for n, y in enumerate(results) if is_image(y, ranks=(4,)))
        return replace(self, into_conv=images)

    def with_first_input(self, change: Callable[[Tensor], Tensor]) -> Sample:
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        first = next(n for n, x in enumerate(leaves) if type(x) is Tensor)
        leaves[first] = change(leaves[first])
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return replace(self, args=args, kwargs=kwargs)

    def __str__(self) -> str:
        def show(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return _Text(x.__name__) if callable(x) and hasattr(x, "__name__") else x
            constant = "const " * isinstance(x, nn.Parameter)
            return _Text(f"{constant}{dtype_name(x.dtype)}{list(x.shape)}")

        args, kwargs = pytree.tree_map(show, (self.args, self.kwargs))
        shown = [*map(repr, args), *(f"{key}={item!r}" for key, item in kwargs.items())]
        name = getattr(self.function, "name", getattr(self.function, "__name__", None))
        name = name or type(self.function).__name__
        return f"{name}({', '.join(shown)})"


class _Text(str):
    __repr__ = str.__str__


def seeded(function: Callable[..., Any], *args: Any) -> Any:
    """Call with the generator in a fixed state, which makes random operators comparable."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(SEED)
        return function(*args)


def is_image(x: Any, ranks: Collection[int]) -> bool:
    """Whether a convolution can take `x` and change none of its values."""
    return (
        isinstance(x, Tensor)
        and (x.dtype, x.layout) == (torch.float32, torch.strided)
        and x.ndim in ranks
        and x.numel() > 0
        and bool(x.isfinite().all())
    )


class _IdentityConv(nn.Module):
    """Its weight is made beforehand, since every traced node adds to the time of an export."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        identity = torch.eye(shape[1])
        self.weight = nn.Buffer(identity.reshape(*identity.shape, *[1] * (len(shape) - 2)))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if x.dtype == self.weight.dtype else self.weight.to(x.dtype)
        return (torch.conv1d, torch.conv2d, torch.conv3d)[x.ndim - 3](x, weight)


class SampleModule(nn.Module):
    """A sample as a module, from the list of its inputs to the flat list of its results."""

    def __init__(self, sample: Sample, change: Callable[[Tensor], Tensor] = torch.clone) -> None:
        super().__init__()
        self.sample = sample
        function = sample.function
        self.function = copy.deepcopy(function) if isinstance(function, nn.Module) else function
        self.convs = nn.ModuleDict({str(n): _IdentityConv(shape) for n, shape in sample.into_conv})
        if sample.after_conv:
            self.convs["first"] = _IdentityConv(sample.inputs()[0].shape)
        tensors = (x for x in sample.tensors() if isinstance(x, nn.Parameter))
        constants = {f"constant{position}": x for position, x in enumerate(tensors)}
        self.constants = list(constants)
        for name, constant in constants.items():
            self.register_buffer(name, change(constant.detach()))
        self.eval()

    def forward(self, inputs: list[Tensor]) -> list[Any]:
        if self.sample.after_conv:
            inputs = [self.convs["first"](inputs[0]), *inputs[1:]]
        given = iter(inputs)
        constants = (getattr(self, name) for name in self.constants)
        args, kwargs = pytree.tree_map_only(
            Tensor,
            lambda x: next(constants if isinstance(x, nn.Parameter) else given),
            (self.sample.args, self.sample.kwargs),
        )
        results = pytree.tree_leaves(self.function(*args, **kwargs))
        for position, _ in self.sample.into_conv:
            results[position] = self.convs[str(position)](results[position])
        return results


class Batch(nn.Module):
    """Independent calls in one module, which costs far less to export and lower than one each.

    The nodes of call `i` have the module path `calls.i`.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.calls = nn.ModuleList(map(SampleModule, samples))
        self.eval()

    def forward(self, inputs: list[list[Tensor]]) -> list[list[Any]]:
        return [call(given) for call, given in zip(self.calls, inputs, strict=True)]
