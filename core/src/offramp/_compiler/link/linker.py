"""Joins the claims of one partition into a subgraph, without the permutes that cancel."""

import dataclasses
import logging
from collections.abc import Sequence

from offramp._compiler.link import layout
from offramp._compiler.link.layout import Order
from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.recording import channels_last, inverse, record, validate
from offramp._compiler.targets import Target
from offramp._errors import Refused
from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Value, permuted, reshaped
from offramp._ir.views.base import View
from offramp._ir.views.layers import MatMul
from offramp._ir.views.movement import Permute, Reshape

_log = logging.getLogger("offramp")


def link(claims: Sequence[Claim], outputs: Sequence[Value], target: Target) -> Subgraph:
    """The subgraph that computes `outputs`."""
    if target.is_vendor:
        try:
            linker = _Linker(target)
            for claim in claims:
                linker.add(claim)
            results = linker.finish(outputs, claims[-1].root.origin.name)
            return _subgraph(linker.ops, results)
        except Refused as refusal:
            # Each claim is complete with its own permutes, so this costs only speed.
            _log.info(
                "%s keeps its permutes, since it refuses a moved one: %s", target.name, refusal
            )
    return _subgraph([op for claim in claims for op in claim.recording.ops], outputs)


def _subgraph(ops: Sequence[Op], outputs: Sequence[Value]) -> Subgraph:
    written = {value for op in ops for value in op.outputs}
    read = dict.fromkeys(value for op in ops for value in op.inputs)
    inputs = tuple(value for value in read if value not in written and not value.is_constant)
    return Subgraph(inputs, tuple(outputs), tuple(ops))


def _only_moves(view: Permute | Reshape) -> bool:
    """False if it also requantizes, or if its input is a constant."""
    a, b = view.input.quantization, view.output.quantization
    same = a is b if a is None or b is None else a.is_same_as(b)
    return same and not view.input.is_constant


def _identity(rank: int) -> Order:
    return tuple(range(rank))


class _Linker:
    """Emits a permute only when something needs its result.

    Each value of the graph is held as `(stored, axes)`, and equals `stored.permute(axes)`.
    """

    def __init__(self, target: Target) -> None:
        self.ops: list[Op] = []
        self._target = target
        self._held: dict[Value, tuple[Value, Order]] = {}
        self._permuted: dict[tuple[Value, Order], Value] = {}
        # The values with the same elements in the same order as an earlier one.
        self._reshaped_from: dict[Value, Value] = {}
        self._origin = ""

    def _stored_as(self, value: Value) -> tuple[Value, Order]:
        return self._held.get(value) or (value, _identity(value.rank))

    def _emit(self, view: View) -> None:
        ops = record(self._target, view, self._origin).ops
        validate(self._target, ops)
        self.ops += ops

    def _reshape(self, stored: Value, result: Value) -> Value:
        source = self._reshaped_from.get(stored, stored)
        if source.shape == result.shape:
            return source
        self._emit(Reshape(input=source, output=result))
        self._reshaped_from[result] = source
        return result

    def _materialize(self, value: Value, order: Order | None = None) -> Value:
        """`value.permute(order)`, with a permute emitted now if one is needed."""
        stored, axes = self._stored_as(value)
        wanted = axes if order is None else tuple(axes[axis] for axis in order)
        if wanted == _identity(stored.rank):
            return stored
        if (stored, wanted) not in self._permuted:
            result = permuted(stored, wanted)
            if stored.is_constant:
                pass
            elif layout.moves_data(stored.shape, wanted):
                self._emit(Permute(input=stored, axes=wanted, output=result))
            else:
                result = self._reshape(stored, result)
            self._permuted[stored, wanted] = result
        return self._permuted[stored, wanted]

    def _copy(self, ops: Sequence[Op], given: dict[Value, Value]) -> None:
        for op in ops:
            inputs = tuple(given.get(value) or self._materialize(value) for value in op.inputs)
            self.ops.append(op if inputs == op.inputs else dataclasses.replace(op, inputs=inputs))

    def add(self, claim: Claim) -> None:
        self._origin = claim.root.origin.name
        view = claim.view
        if isinstance(view, Permute) and _only_moves(view):
            stored, axes = self._stored_as(view.input)
            self._held[view.output] = stored, tuple(axes[axis] for axis in view.axes)
        elif claim.recording.inner is not None:
            image, result = view.input, view.output  # type: ignore[union-attr]
            x, ops, y = claim.recording.inner
            order = channels_last(x.rank)
            self._copy(ops, {x: self._materialize(image, order)})
            self._held[result] = y, inverse(order)
        elif not self._rewrite(claim):
            self._copy(claim.recording.ops, {})

    def _rewrite(self, claim: Claim) -> bool:
        """Emit the claim on its operands as they are stored, if that saves a permute."""
        view = claim.view
        try:
            if isinstance(view, Reshape) and _only_moves(view):
                return self._sink_reshape(view)
            if not any(value in self._held for value in claim.operands):
                return False
            if isinstance(view, MatMul):
                return self._absorb_transpose(view)
            return isinstance(view, layout.SINKABLE) and self._sink(view, claim.operands)
        except Refused:
            return False

    def _sink_reshape(self, view: Reshape) -> bool:
        stored, axes = self._stored_as(view.input)
        order = layout.reshape_order(view.input.shape, view.output.shape, inverse(axes))
        if order is None:
            stored, order = self._materialize(view.input), _identity(view.output.rank)
        elif not layout.moves_data(view.output.shape, order):
            order = _identity(view.output.rank)
        self._held[view.output] = (
            self._reshape(stored, permuted(view.output, order)),
            inverse(order),
        )
        return True

    def _absorb_transpose(self, view: MatMul) -> bool:
        _, axes = self._stored_as(view.right)
        rank = len(axes)
        if axes[-2] != rank - 1:
            return False
        right = self._materialize(view.right, (*range(rank - 2), rank - 1, rank - 2))
        self._emit(
            view._replace(left=self._materialize(view.left), right=right, transpose_right=True)
        )
        return True

    def _sink(self, view: View, operands: Sequence[Value]) -> bool:
        rank = max(value.rank for value in view._operands())
        held = [(v, inverse(self._stored_as(v)[1])) for v in operands if v.numel != 1]
        pending = [order for v, order in held if layout.moves_data(v.shape, order)]
        if not pending or any(value.rank != rank for value, _ in held):
            return False
        order = pending[0]
        # Where operands disagree one must be permuted. That pays only for a channels-last image.
        agree = all(_same_layout(value, own, order) for value, own in held)
        fields = layout.reordered_fields(view, order)
        if fields is None or not (
            agree or _same_layout(view._results()[0], channels_last(rank), order)
        ):
            return False
        after = layout.result_order(view, order)
        results = {value: permuted(value, after) for value in view._results()}

        def stored(value: Value) -> Value:
            if value in results:
                return results[value]
            if value.rank == rank:
                return self._materialize(value, order)
            if value.numel == 1:
                return self._materialize(value)
            return permuted(reshaped(value, (1,) * (rank - value.rank) + value.shape), order)

        self._emit(view._replace(**layout.map_values(view, stored), **fields))
        self._held |= {value: (result, inverse(after)) for value, result in results.items()}
        return True

    def finish(self, outputs: Sequence[Value], origin: str) -> list[Value]:
        """The values that hold the outputs, each computed and distinct. Drops unused ops."""
        written = {value: op.origin for op in self.ops for value in op.outputs}
        results: dict[Value, None] = {}
        for output in outputs:
            stored = self._stored_as(output)[0]
            self._origin = written.get(stored, origin)
            result = self._materialize(output)
            source = self._reshaped_from.get(result, result)
            is_input = result not in written and result in (stored, self._reshaped_from.get(stored))
            if result in results or is_input:
                result = Value(output.dtype, output.shape, quantization=output.quantization)
                self._emit(Reshape(input=source, output=result))
            results[result] = None
        self.ops = list(Subgraph((), tuple(results), tuple(self.ops)).pruned().ops)
        return list(results)


def _same_layout(value: Value, a: Order, b: Order) -> bool:
    """Whether two orders lay the value's elements out alike."""
    return [x for x in a if value.shape[x] != 1] == [x for x in b if value.shape[x] != 1]
