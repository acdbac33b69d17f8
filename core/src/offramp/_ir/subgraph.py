"""What visitors record and serializers receive: operations in a vendor's own vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from offramp._ir.dims import Sym
from offramp._ir.execution import execute, schedule
from offramp._ir.liveness import live_steps

# Plugins' entry modules import `Op`, and listing backends must not wait for NumPy.
if TYPE_CHECKING:
    from offramp._ir.values import Array, Value


@dataclass(frozen=True, eq=False)
class Op:
    """One vendor operation. To change one, use `dataclasses.replace`.

    Attributes:
        type: The vendor's name for the operation.
        inputs: The values that it reads, constants included.
        outputs: The values that it writes.
        attributes: Each is None, a bool, an int, a float, a string, a `Sym`, or a tuple of those.
        origin: The name of the plan's node that it came from.
    """

    type: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""

    @property
    def is_dynamic(self) -> bool:
        """Whether a `Sym` is among its values' sizes or its attributes."""
        shapes = [value.shape for value in (*self.inputs, *self.outputs)]
        return _holds_sym((*shapes, *self.attributes.values()))


def _holds_sym(item: object) -> bool:
    return any(map(_holds_sym, item)) if isinstance(item, tuple) else isinstance(item, Sym)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """One partition, with its operations in the order of execution.

    Constants appear only as operands. Two operations may share one, and two may hold equal data.

    Attributes:
        inputs: Distinct, used and not constant.
        outputs: Distinct, and each written by an operation. Later operations may read them.
        ops: Each value is written once, before it is read.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    ops: tuple[Op, ...]

    def readers(self) -> dict[Value, list[Op]]:
        """Every value, with the operations that read it: in order, and once for each operand.

        Before fusing a value away, also check that it is not in `outputs`.
        """
        readers: dict[Value, list[Op]] = {value: [] for value in self.inputs}
        for op in self.ops:
            for value in op.inputs:
                readers.setdefault(value, []).append(op)
            readers.update((value, []) for value in op.outputs)
        return readers

    def pruned(self) -> Subgraph:
        """The graph without the operations whose results no output depends on."""
        reads, writes = attrgetter("inputs"), attrgetter("outputs")
        live = live_steps(self.ops, self.outputs, reads, writes, lambda op: not op.outputs)
        return replace(self, ops=tuple(live))

    def without_copies(self, reshape: str) -> Subgraph:
        """The graph, pruned, with chains of reshapes joined and no-op reshapes removed.

        `reshape` is the type of the vendor's reshape: it has one operand and one result, and never
        changes an element or a scale. A copy stays if it reads a constant, or if both its ends are
        among the graph's inputs and outputs.
        """
        sources: dict[Value, Value] = {}
        joined = []
        for op in self.ops:
            if op.type == reshape:
                sources[op.outputs[0]] = source = sources.get(op.inputs[0], op.inputs[0])
                op = replace(op, inputs=(source,))
            joined.append(op)

        boundary = {*self.inputs, *self.outputs}
        renamed: dict[Value, Value] = {}

        def current(value: Value) -> Value:
            return current(renamed[value]) if value in renamed else value

        kept = []
        for op in replace(self, ops=tuple(joined)).pruned().ops:
            if op.type == reshape and op.inputs[0].shape == op.outputs[0].shape:
                source, result = current(op.inputs[0]), op.outputs[0]
                if not source.is_constant and not {source, result} <= boundary:
                    old, new = (source, result) if result in boundary else (result, source)
                    renamed[old] = new
                    continue
            kept.append(op)
        ops = (
            replace(
                op, inputs=tuple(map(current, op.inputs)), outputs=tuple(map(current, op.outputs))
            )
            for op in kept
        )
        return replace(self, ops=tuple(ops))

    def interpret(
        self, inputs: Sequence[Array], compute: Callable[[Op, list[Array]], Any]
    ) -> list[Array]:
        """Run the operations one by one, as a simulator does, and return what `run` must.

        `compute(op, operands)` gives the result, or a list or tuple of them, and may give a view of
        an operand. Each array is freed after its last use. NumPy's warnings about infinities and
        NaN are off, and the outputs are copied into their declared dtypes.
        """
        import numpy as np

        from offramp._ir.values import storage_dtype

        arrays = dict(zip(self.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for op in execute(schedule(self.ops, self.outputs), arrays):
                made = compute(op, [v.data if v.is_constant else arrays[v] for v in op.inputs])
                results = made if isinstance(made, list | tuple) else [made]
                arrays.update(zip(op.outputs, map(np.asarray, results), strict=True))
            return [np.array(arrays[v], storage_dtype(v.dtype), order="C") for v in self.outputs]
