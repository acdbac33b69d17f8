"""Describes the inputs and the results of a method."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offramp._ir import dims
from offramp._ir.executable import Executable
from offramp._ir.values import Value
from offramp._runtime.trees import leaf_names


@dataclass(frozen=True)
class TensorSpec:
    """One input or result of a method.

    Attributes:
        name: Its place in the call or the result, such as "x", "batch['mask']" or "logits".
        dtype: PyTorch's name, such as "float32"; or "int", "float" or "bool" for a Python number.
        shape: A dynamic size is a string, such as "batch" or "2*length".
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def input_specs(variants: Sequence[Executable]) -> list[TensorSpec]:
    names = leaf_names(variants[0].signature.arguments, "")
    return _specs(names, variants, [each.arguments for each in variants])


def output_specs(variants: Sequence[Executable]) -> list[TensorSpec]:
    alike = [each for each in variants if each.signature.results == variants[0].signature.results]
    names = leaf_names(alike[0].signature.results, "output")
    return _specs(names, alike, [each.results for each in alike])


def _specs(
    names: Iterable[str], variants: Sequence[Executable], values: Sequence[Sequence[Value]]
) -> list[TensorSpec]:
    """An axis that differs among the variants is dynamic."""
    specs = []
    for name, *same in zip(names, *values, strict=True):
        pairs = [(v, x) for v, x in zip(variants, same, strict=True) if x.rank == same[0].rank]
        shape = (_size([(v, x.shape[axis]) for v, x in pairs]) for axis in range(same[0].rank))
        specs.append(TensorSpec(name, same[0].dtype.removeprefix("py_"), tuple(shape)))
    return specs


def _size(seen: Sequence[tuple[Executable, dims.Dim]]) -> int | str:
    """The size in terms of those that the variants have fixed, or "?" if it is linear in none."""
    variant, first = seen[0]
    if not isinstance(first, int):
        return str(first)
    if all(size == first for _, size in seen):
        return first
    for name, start in variant.sizes.items():
        points = [(v.sizes.get(name, start) - start, size - first) for v, size in seen]
        slope = next((rise // run for run, rise in points if run and isinstance(rise, int)), 0)
        if all(rise == slope * run for run, rise in points):
            return str(slope * (dims.symbol(name) - start) + first)
    return "?"
