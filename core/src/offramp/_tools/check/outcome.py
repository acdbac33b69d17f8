"""A call's results, mutated inputs and new state, captured without changing model or program."""

import copy
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from offramp._compiler.compare import relative_error
from offramp._compiler.importer.export import own_tensor
from offramp._compiler.quantize.error import relative_l2
from offramp._errors import OfframpError
from offramp._ir.executable import FORWARD
from offramp._program import Program
from offramp._runtime.tensors import to_tensor
from offramp._torch_internals import pytree
from offramp._torch_internals.tools import attribute_tables

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
State: TypeAlias = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Outcome:
    """The flat results, and the flat inputs and the state as the call leaves them."""

    results: list[Any]
    inputs: list[Any]
    state: State

    def error_against(self, expected: "Outcome", l2: bool) -> float:
        """The largest error. Only state that both sides have is compared."""
        shared = [name for name in self.state if name in expected.state]
        got, wanted = (
            [*side.results, *side.inputs, *(side.state[name] for name in shared)]
            for side in (self, expected)
        )
        return error_of(got, wanted, l2)


def error_of(actual: list[Any], expected: list[Any], l2: bool = False) -> float:
    """The largest error among the leaves: `relative_error`, or relative L2 error with `l2`."""
    if len(actual) != len(expected):
        return math.inf
    pairs = zip(actual, expected, strict=True)
    return max((_leaf_error(got, wanted, l2) for got, wanted in pairs), default=0.0)


def _leaf_error(got: Any, wanted: Any, l2: bool) -> float:
    if not isinstance(wanted, torch.Tensor | float):
        return 0.0 if type(got) is type(wanted) and got == wanted else math.inf
    error = relative_error(got, wanted)
    # The L2 error leaves out NaN and infinities, so those must agree first.
    if l2 and torch.is_tensor(wanted) and wanted.is_floating_point() and error < math.inf:
        return relative_l2([[got]], [[wanted]])
    return error


def state_of(program: Program) -> State:
    initial = program._instance.initial
    return {name: to_tensor(x, initial[name].dtype) for name, x in program.get_state().items()}


def tensors_named(module: torch.nn.Module, names: Collection[str]) -> State:
    """Those of the names that the module has, as parameters, buffers or plain attributes."""
    return {
        name: tensor.detach()
        for path, owner in module.named_modules(remove_duplicate=False)
        for table in attribute_tables(owner)
        for key, tensor in table.items()
        if (name := f"{path}.{key}".lstrip(".")) in names and isinstance(tensor, torch.Tensor)
    }


def program_outcome(
    program: Program, method: str, call: Arguments, start: State | None = None
) -> Outcome:
    """`start` replaces the program's own state, wherever it has a tensor of the same type."""
    replica = copy.copy(program)
    for name, own in state_of(program).items():
        given = (start or {}).get(name, own)
        if (given.shape, given.dtype) == (own.shape, own.dtype):
            replica.set_state({name: given})
    return Outcome(*_called(replica.methods[method], call), state_of(replica))


def eager_outcome(
    module: torch.nn.Module, method: str, call: Arguments, state: Collection[str]
) -> Outcome:
    """Run the model in eager mode. `state` names the tensors to capture after the call."""
    try:
        function = module if method == FORWARD else operator.attrgetter(method)(module)
    except AttributeError:
        raise OfframpError(
            f"{type(module).__name__} has no method or submodule {method!r}; pass what the "
            "program was lowered from"
        ) from None
    with _restored(module, tensors_named(module, state).values()):
        try:
            leaves = _called(function, call)
        except Exception as error:
            raise OfframpError(
                f"the model itself fails on these inputs: {type(error).__name__}: {error}"
            ) from error
        return Outcome(*leaves, {n: x.clone() for n, x in tensors_named(module, state).items()})


def _called(function: Any, call: Arguments) -> tuple[list[Any], list[Any]]:
    args, kwargs = pytree.tree_map(own_tensor, call)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        results = pytree.tree_leaves(function(*args, **kwargs))
        return list(map(own_tensor, results)), pytree.tree_leaves((args, kwargs))


@contextmanager
def _restored(module: torch.nn.Module, state: Iterable[torch.Tensor]) -> Iterator[None]:
    """Undoes what the block assigns to attributes, and writes to `state` or to any buffer."""
    tables = [
        (table, dict(table)) for owner in module.modules() for table in attribute_tables(owner)
    ]
    contents = [(x, x.clone()) for x in (*state, *module.buffers()) if x.layout is torch.strided]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        # Inference mode may write to any tensor. One that is equal may be read-only or expanded.
        with torch.inference_mode():
            for tensor, content in contents:
                if error_of([tensor], [content]):
                    tensor.copy_(content)
