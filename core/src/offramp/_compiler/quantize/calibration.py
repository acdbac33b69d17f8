"""The user's calibration data, checked as a call's arguments would be."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from offramp._backends.torch.interpreter import to_torch
from offramp._compiler.importer.model import Model
from offramp._errors import InputError, OfframpError
from offramp._ir.executable import Block, Executable
from offramp._ir.summary import Summary
from offramp._ir.weights import Weights
from offramp._runtime.calling import Convention

_EXAMPLE = "such as calibration=[(x1,), (x2,)], made of real inputs"


@dataclass(frozen=True)
class Batch:
    """The graph's inputs for one call, state included."""

    inputs: list[Any]
    sizes: Mapping[str, int]


def batch_of(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
    """A copy of one call's arguments: a data loader may fill the same tensors again."""
    graph = model.graph
    block = Block(tuple(graph.inputs), tuple(graph.outputs), ())
    convention = Convention(
        Executable(model.signature, block, model.state, Weights(), Summary((), ()))
    )
    arrays, sizes, _ = convention.arrays(convention.leaves(args, kwargs))
    arrays = [*map(copy.copy, arrays), *(value.data for value in model.state.values())]
    return Batch(list(map(to_torch, graph.inputs, arrays)), sizes)


def read_batches(model: Model, calibration: Iterable[Any] | None, needed_for: str) -> list[Batch]:
    """Each item is a tuple of positional arguments, or a dict of keyword ones."""
    if (
        calibration is None
        or isinstance(calibration, torch.Tensor | str)
        or not isinstance(calibration, Iterable)
    ):
        raise OfframpError(f"{needed_for} needs an iterable of argument tuples, {_EXAMPLE}")
    batches = []
    for position, item in enumerate(calibration):
        if not isinstance(item, tuple | list | Mapping):
            raise OfframpError(
                f"calibration item {position} is a {type(item).__name__}; "
                f"each must be a tuple of arguments, {_EXAMPLE}"
            )
        args, kwargs = ((), item) if isinstance(item, Mapping) else (item, {})
        try:
            batches.append(batch_of(model, args, kwargs))
        except InputError as error:
            raise InputError(
                f"calibration item {position} does not fit the model: {error}"
            ) from None
    if not batches:
        raise OfframpError(
            f"calibration is empty; {needed_for} needs at least one item, {_EXAMPLE}"
        )
    return batches
