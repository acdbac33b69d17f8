"""Delegates as modules that ExecuTorch traces and emits."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from executorch.exir import lowered_backend_module
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.compile_spec_schema import CompileSpec

from offramp._ir.values import Value
from offramp._ir.weights import ALIGNMENT
from offramp._plugin.pte import PteDelegate


class Results:
    """A stub for a delegate's original program, which ExecuTorch runs only for output types."""

    def __init__(self) -> None:
        self._types: list[tuple[Sequence[Any], torch.dtype]] = []

    def declare(self, values: Sequence[Value], shapes: Sequence[Sequence[Any]]) -> None:
        """The shapes hold the export's own symbols, which all of ExecuTorch's passes keep."""
        self._types = [(s, getattr(torch, v.dtype)) for v, s in zip(values, shapes, strict=True)]

    @property
    def graph(self) -> torch.fx.Graph:
        """The emitter counts its outputs."""
        graph = torch.fx.Graph()
        graph.output((None,) * len(self._types))
        return graph

    def module(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return lambda *_: tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in self._types)


# ExecuTorch knows a delegate by the name of its class.
class LoweredBackendModule(lowered_backend_module.LoweredBackendModule):  # type: ignore[misc]
    def __init__(self, delegate: PteDelegate) -> None:
        store = NamedDataStore()
        for key, data in delegate.named_data.items():
            store.add_named_data(key, data, ALIGNMENT)
        specs = [CompileSpec(key, value) for key, value in delegate.compile_specs.items()]
        named_data = store.get_named_data_store_output()
        super().__init__(Results(), delegate.backend_id, delegate.payload, specs, named_data)

    def __deepcopy__(self, memo: object) -> Self:
        return self
