"""Assembles the built steps into a program."""

import functools
from collections.abc import Mapping

from offramp._compiler.importer.model import Model
from offramp._compiler.partition.regions import Part, Region, block_of
from offramp._ir.executable import Executable, Step
from offramp._ir.summary import Summary
from offramp._ir.values import Value
from offramp._ir.weights import Weights


def assemble(
    model: Model, region: Region, steps: Mapping[Part, Step], weights: Weights, summary: Summary
) -> Executable:
    @functools.cache
    def own(value: Value) -> Value:
        """A constant is copied into the program's memory, where the model cannot change it."""
        if not value.is_constant:
            return value
        data = value.data
        return Value(
            value.dtype, value.shape, weights.get(weights.add(data), value.dtype, data.shape)
        )

    state = {name: own(value) for name, value in model.state.items()}
    main = block_of(region, steps.__getitem__, own)
    return Executable(
        model.signature, main, state, weights, summary, model.method, model.fixed_sizes
    )
