"""Recognizes rotary position embeddings, with pairs in two halves or side by side.

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)

`a` and `b` may be taken from `x`, and joined, by any ops that only move features. The features'
numbers are pushed through those ops to see where each one ends up.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from offramp._compiler.importer.readers import view_of
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Array, Value, is_float
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Cast, Unary
from offramp._ir.views.layers import Rotary
from offramp._ir.views.movement import Concat, Expand, Flip, Gather, Reshape, Select, Slice, Split

_STACK, _UNBIND = "aten.stack.default", "aten.unbind.int"
_MAX_DEPTH = 8


class RotaryFinder:
    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers

    def ending_at(self, node: Node) -> Rotary | None:
        """The embedding whose result the node computes."""
        y = node.outputs[0] if len(node.outputs) == 1 else None
        if y is None or not y.rank or not is_float(y.dtype):
            return None
        if not isinstance(width := y.shape[-1], int) or width % 2 or not width:
            return None
        for view in itertools.chain(self._sum_form(y), self._joined_form(y)):
            size = width // 2 if view.half_tables else width
            if all(t.shape[-1:] == (size,) and t.dtype == y.dtype for t in (view.cos, view.sin)):
                return view
        return None

    def _view(self, value: Value) -> View | None:
        node = self._producers.get(value)
        return view_of(node) if node else None

    def _terms(self, value: Value, function: str) -> list[tuple[Value, Value]]:
        """The operands of that function, in each order that gives the value."""
        view = self._view(value)
        if not isinstance(view, Binary) or view.function != function:
            return []
        return [(view.left, view.right), *[(view.right, view.left)] * (function != "sub")]

    def _products(self, value: Value, function: str) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each way to read the value as `function(p * q, r * s)`."""
        for left, right in self._terms(value, function):
            for first, second in itertools.product(*(self._terms(v, "mul") for v in (left, right))):
                yield *first, *second

    def _sum_form(self, y: Value) -> Iterator[Rotary]:
        for x, cos, rotated, sin in self._products(y, "add"):
            if x.shape != y.shape or x.dtype != y.dtype:
                continue
            features = _numbered(y)
            moved = self._follow(rotated, {x: features}, y)
            for interleaved in (False, True):
                a, b = _pairs(features, interleaved)
                if _same(moved, _joined(-b, a, interleaved)):
                    yield Rotary(
                        input=x,
                        cos=cos,
                        sin=sin,
                        shared_angles=all(self._repeats(t, interleaved) for t in (cos, sin)),
                        output=y,
                        interleaved=interleaved,
                    )

    def _joined_form(self, y: Value) -> Iterator[Rotary]:
        joins = (self._producers.get(value) for value in self._upstream(y))
        join = next((node for node in joins if node and len(node.operands()) == 2), None)
        if join is None or not (join.op == _STACK or isinstance(view_of(join), Concat)):
            return
        first, second = (list(self._upstream(value))[-1] for value in join.operands())
        features = _numbered(y)
        if not first.shape == second.shape == (*y.shape[:-1], len(features) // 2):
            return
        for (a, cos, b, sin), interleaved in itertools.product(
            self._products(first, "sub"), (False, True)
        ):
            left, right = _pairs(features, interleaved)
            if (b, cos, a, sin) not in set(self._products(second, "add")):
                continue
            if not _same(self._follow(y, {first: left, second: right}, y), features):
                continue
            for x in self._upstream(a):
                if (x.shape, x.dtype) == (y.shape, y.dtype) and all(
                    _same(self._follow(half, {x: features}, y), wanted)
                    for half, wanted in ((a, left), (b, right))
                ):
                    yield Rotary(
                        input=x,
                        cos=cos,
                        sin=sin,
                        shared_angles=True,
                        output=y,
                        interleaved=interleaved,
                        half_tables=True,
                    )

    def _upstream(self, value: Value) -> Iterator[Value]:
        """The value, and those that it is a reshape or a part of."""
        for _ in range(_MAX_DEPTH):
            yield value
            node = self._producers.get(value)
            if node is None or not (
                node.op == _UNBIND or isinstance(view_of(node), Reshape | Slice | Select | Split)
            ):
                return
            value = next(node.values())

    def _follow(
        self, value: Value, given: Mapping[Value, Array], y: Value, depth: int = _MAX_DEPTH
    ) -> Array | None:
        """The signed feature numbers in the axes that replace the last one of `y`.

        None unless the value only moves and negates `given`, and keeps the leading axes of `y`.
        """
        if value in given:
            return given[value]
        lead, node = y.rank - 1, self._producers.get(value)
        if node is None or not depth or value.shape[:lead] != y.shape[:lead]:
            return None
        shape = [size for size in value.shape[lead:] if isinstance(size, int)]
        if len(shape) != value.rank - lead:
            return None
        found = [self._follow(operand, given, y, depth - 1) for operand in node.values()]
        parts = [part for part in found if part is not None]
        if not parts or len(parts) != len(found):
            return None
        match view := view_of(node):
            case Reshape():
                return parts[0].reshape(shape) if parts[0].size == np.prod(shape) else None
            case Unary(function="neg"):
                return -parts[0]
            case Slice(start=int()) if view.axis >= lead:
                steps = np.arange(shape[view.axis - lead]) * view.step
                return parts[0].take(int(view.start) + steps, view.axis - lead)
            case Select(index=int()) if view.axis >= lead:
                return np.asarray(parts[0].take(int(view.index), view.axis - lead))
            case Split() if view.axis >= lead:
                ends = np.cumsum([int(piece.shape[view.axis]) for piece in view.outputs])
                return np.split(parts[0], ends[:-1], view.axis - lead)[view.outputs.index(value)]
            case Concat() if view.axis >= lead:
                return np.concatenate(parts, view.axis - lead)
            case Flip() if min(view.axes, default=-1) >= lead:
                return np.flip(parts[0], tuple(axis - lead for axis in view.axes))
        if node.op == _STACK and (axis := node.args["dim"] % value.rank) >= lead:
            return np.stack(parts, axis - lead)
        if node.op == _UNBIND and (axis := node.args["dim"] % (value.rank + 1)) >= lead:
            return np.asarray(parts[0].take(node.outputs.index(value), axis - lead))
        return None

    def _repeats(self, table: Value, interleaved: bool, depth: int = _MAX_DEPTH) -> bool:
        """Whether both features of each pair are sure to have the same entry."""
        if table.shape[-1:] in ((), (1,)):
            return True
        if table.is_constant:
            return _same(*_pairs(table.data, interleaved))
        sources: tuple[Value, ...] = ()
        match view := self._view(table):
            case Concat(inputs=(left, right)) if view.axis == table.rank - 1:
                return left is right and not interleaved
            case Binary():
                sources = view.left, view.right
            case Unary() | Cast():
                sources = (view.input,)
            case Reshape() | Expand() if view.input.shape[-1:] == table.shape[-1:]:
                sources = (view.input,)
            case Slice() | Select() | Gather() if view.axis < view.input.rank - 1:
                sources = (view.input,)
        inner = (self._repeats(source, interleaved, depth - 1) for source in sources)
        return bool(sources and depth) and all(inner)


def _numbered(y: Value) -> Array:
    return np.arange(1, int(y.shape[-1]) + 1)


def _pairs(x: Array, interleaved: bool) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _joined(a: Array, b: Array, interleaved: bool) -> Array:
    return np.stack([a, b], int(interleaved)).reshape(-1)


def _same(a: Array | None, b: Array) -> bool:
    return a is not None and np.array_equal(a, b)
