"""Records what a function does to fake tensors, as a graph.

Under inference mode a dispatch mode sees each call as it was written, before any composite op is
decomposed. So one trace is one step of decomposition, and costs a few milliseconds.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from offramp._backends.torch.interpreter import flatten
from offramp._compiler.importer.calls import CHECKS, bind, literal, make_node, value_of
from offramp._compiler.importer.mutation import out_of_place
from offramp._compiler.importer.symbols import NotInteger, from_sympy
from offramp._compiler.importer.weights import constant_of
from offramp._errors import Refused
from offramp._ir.dims import Atom, Dim, Sym, apply, evaluate, substitute, symbol, symbols
from offramp._ir.graph import Graph, Origin, map_leaves
from offramp._ir.values import Value
from offramp._runtime.tensors import to_tensor
from offramp._torch_internals import fake_tracing, schema_of
from offramp._torch_internals.fake_tracing import storage_id, untraced

_IMAGE_OPS = ("::conv", "_pool", "::upsample")
# Their C++ kernels fix every dynamic size.
_PADS = ("aten::pad", "aten::constant_pad_nd")
_T = TypeVar("_T", bound=Hashable)
# A function of a constant operand, and that operand's position.
Query = tuple[Callable[[Tensor], Hashable], int]


class Untraceable(Exception):
    """The function does something that a graph cannot hold."""


def if_constant(tensor: Tensor, function: Callable[[Tensor], _T]) -> _T | None:
    """In a rule: `function` of an operand's data, or None if the operand is not a constant.

    The trace is then reused only for nodes whose operand gives the same answer.
    """
    tracer: Any = fake_tracing.current_mode()
    query = function, [id(each) for each in tracer.inputs].index(id(tensor))
    answer: _T | None = tracer.answers.setdefault(query, answer_to(query, tracer.operands))
    return answer


def answer_to(query: Query, operands: Sequence[Value]) -> Hashable:
    function, value = query[0], operands[query[1]]
    with untraced():
        return function(to_tensor(value.data, value.dtype)) if value.is_constant else None


class Tracer(fake_tracing.TorchDispatchMode):
    """Records one call of a rule on fake tensors that stand for `operands`.

    `sizes` are the symbols' values in the example call. Unless `dynamic`, they replace the symbols.
    """

    def __init__(self, operands: list[Value], sizes: Mapping[str, int], dynamic: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph([Value(value.dtype, value.shape) for value in operands])
        self.operands = operands
        self.inputs: list[Tensor] = []
        self.answers: dict[Query, Any] = {}
        self._sizes = sizes
        self._shapes = fake_tracing.ShapeEnv() if dynamic else None
        self._atoms: dict[Atom, Any] = {}
        self._names: dict[Any, Dim] = {}
        # By a tensor's id. The tensor is kept, so that the id is not used again.
        self._values: dict[int, tuple[Tensor, Value | None]] = {}

    @contextmanager
    def faking(self) -> Iterator[None]:
        """New tensors are fake, and `inputs` holds those that stand for the operands."""
        fake = fake_tracing.fake_tensors(self._shapes)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), fake:
            self.inputs = [self.like(value) for value in self.operands]
            pairs = zip(self.inputs, self.graph.inputs, strict=True)
            self._values = {id(tensor): (tensor, value) for tensor, value in pairs}
            yield

    def size(self, dim: Dim) -> Any:
        """A size as PyTorch's symbolic int. Each atom is a symbol of its own, and at least 2."""
        return substitute(dim, self._atom) if self._shapes else evaluate(dim, self._sizes)

    def _atom(self, atom: Atom) -> Any:
        if atom not in self._atoms:
            assert self._shapes is not None
            dim = symbol(atom) if isinstance(atom, str) else apply(*atom)
            hint = max(evaluate(dim, self._sizes), 2)
            name = f"size{len(self._atoms)}"
            created, self._atoms[atom] = fake_tracing.new_size(self._shapes, name, hint)
            self._names[created] = dim
        return self._atoms[atom]

    def like(self, value: Value) -> Tensor:
        """A fake tensor of the value's dtype and shape."""
        shape = [self.size(dim) for dim in value.shape]
        return torch.empty(shape, dtype=getattr(torch, value.dtype))

    def needs_fixed_size(self, expression: Any = None) -> Refused:
        """The refusal of a rule that depends on the sizes in a sympy expression, or on any."""
        used = self._names if expression is None else expression.free_symbols
        names = symbols(self._names[each] for each in used if each in self._names)
        for value in self.operands:
            for axis, size in enumerate(value.shape):
                if names & symbols([size]):
                    return Refused(f"its decomposition needs a fixed size on axis {axis}")
        return Refused("its decomposition needs fixed sizes")

    def finish(self, results: list[Tensor]) -> Graph:
        self.graph.outputs = [self._convert(result) for result in results]
        for guard in self._shapes.guards if self._shapes else ():
            if not self._holds(guard.expr):
                raise self.needs_fixed_size(guard.expr)
        self.graph.remove_dead_nodes()
        return self.graph

    def _holds(self, guard: Any) -> bool:
        """Whether a guard is always true, or follows from export's assumption that sizes are 2+.

        PyTorch knows that of a symbol, but asks again about a size computed from one, as `n - 2`.
        """
        if not isinstance(condition := self._dim(guard), Sym):
            return bool(condition)
        relation = type(guard).__name__
        if relation == "Unequality" and guard.args[1] == 1:
            return True
        if relation not in ("Unequality", "GreaterThan") or guard.args[1] != 0:
            return False
        values = [value for _, value in self._values.values() if value]
        return any(self._dim(guard.args[0]) in value.shape for value in values)

    def _dim(self, expression: Any) -> Dim:
        try:
            return from_sympy(expression, self._names)
        except NotInteger:
            raise self.needs_fixed_size(expression) from None

    def _convert(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt):
            return self._dim(leaf.node.expr)
        if isinstance(leaf, torch.SymFloat | torch.SymBool):
            raise self.needs_fixed_size(leaf.node.expr)
        if not isinstance(leaf, Tensor):
            return literal(leaf)
        if id(leaf) not in self._values and not isinstance(leaf, fake_tracing.FakeTensor):
            with untraced():
                self._values[id(leaf)] = leaf, constant_of(leaf)
        value = self._values[id(leaf)][1]
        if value is None:
            raise Untraceable("it writes through a view")
        return value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = schema_of(op).name
        if name.startswith(("prim::", "aten::sym_", "aten::is_")) or name in CHECKS:
            return op(*args, **(kwargs or {}))
        if "as_strided" in name:
            raise Untraceable("it depends on strides")
        bound = {k: map_leaves(self._convert, v) for k, v in bind(op, args, kwargs or {}).items()}
        # Their fake kernels ask about sizes only to choose an algorithm and a layout.
        quiet = self._shapes if any(kind in name for kind in _IMAGE_OPS) else None
        with (
            quiet.suppress_guards() if quiet else nullcontext(),
            fake_tracing.python_kernels() if self._shapes and name in _PADS else nullcontext(),
        ):
            result = op(*args, **(kwargs or {}))
        if schema_of(op).is_mutable and name != "aten::detach_":
            op = self._overwritten(op, args)
        tensors = flatten(result)
        if not all(isinstance(tensor, Tensor | None) for tensor in tensors):
            raise Untraceable("it reads a tensor's value")
        outputs = [value_of(tensor, self._names) for tensor in tensors]
        made = make_node(op, bound, outputs, Origin(""))
        if isinstance(made, Value):
            outputs = [made]
        elif made.ordered:
            raise Untraceable(f"it calls {op}")
        else:
            self.graph.nodes.append(made)
        self._values |= {id(t): (t, value) for t, value in zip(tensors, outputs, strict=True)}
        return result

    def _overwritten(self, op: Any, args: Any) -> Any:
        """The out-of-place form of `op`. Aliases of what it overwrote may not be read again."""
        functional, storage = out_of_place(op), storage_id(args[0])
        dtypes = {a.dtype for a in flatten(args) if isinstance(a, Tensor)} - {torch.bool}
        if functional is None or storage in map(storage_id, self.inputs) or len(dtypes) > 1:
            raise Untraceable(f"it calls {op}")
        for key, (tensor, _) in self._values.items():
            if tensor is not None and storage_id(tensor) == storage:
                self._values[key] = tensor, None
        return functional
