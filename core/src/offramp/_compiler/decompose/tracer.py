"""Records what a function does to fake tensors, as a graph. PyTorch's private APIs live here.

Under inference mode a dispatch mode sees each call as it was written, before any composite op is
taken apart. So one trace is one step of decomposition, and costs a few milliseconds.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from offramp._backends.torch.interpreter import flatten
from offramp._compiler.importer.calls import CHECKS, bind, literal, make_node, value_of
from offramp._compiler.importer.mutation import out_of_place
from offramp._compiler.importer.symbols import from_sympy
from offramp._compiler.importer.weights import constant_of
from offramp._ir.dims import Atom, Dim, Sym, apply, evaluate, substitute, symbol
from offramp._ir.graph import Graph, Origin, map_leaves
from offramp._ir.values import Value
from offramp._torch_internals import schema_of

_IMAGE_OPS = ("::conv", "_pool", "::upsample")
_FAKE_LOG = logging.getLogger(FakeTensor.__module__)


class Untraceable(Exception):
    """The function does something that a graph cannot hold."""


@contextmanager
def for_real() -> Iterator[None]:
    """Inside a rule, compute constants on real tensors."""
    with _disable_current_modes():
        yield


def pytorch_rules(op: Any) -> list[Callable[..., Any]]:
    """PyTorch's own ways to take an op apart, the one that eager mode uses first."""
    rules = []
    if op._can_decompose():
        rules.append(op.decompose)
    if op in decomposition_table:
        rules.append(decomposition_table[op])
    if hasattr(op, "impl_aten"):
        rules.append(op.impl_aten)
    return rules


class Tracer(TorchDispatchMode):
    """One trace. `sizes` are the symbols' values in the example call."""

    def __init__(self, sizes: Mapping[str, int], dynamic: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self._sizes = sizes
        self._shapes = ShapeEnv() if dynamic else None
        self._fake_mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._atoms: dict[Atom, Any] = {}
        self._names: dict[Any, Dim] = {}
        # By a tensor's id. The tensor is kept, so that the id is not used again.
        self._values: dict[int, tuple[Tensor, Value | None]] = {}
        self._inputs: set[int] = set()

    @contextmanager
    def faking(self) -> Iterator[None]:
        # A rule that fails only leaves its node whole, but PyTorch would log a traceback for it.
        def quiet(record: logging.LogRecord) -> bool:
            return False

        _FAKE_LOG.addFilter(quiet)
        try:
            with torch.inference_mode(), torch.autocast("cpu", enabled=False), self._fake_mode:
                yield
        finally:
            _FAKE_LOG.removeFilter(quiet)

    def size(self, dim: Dim) -> Any:
        """A size as PyTorch's symbolic int. Each atom is a symbol of its own, and at least 2."""
        return substitute(dim, self._atom)

    def _atom(self, atom: Atom) -> Any:
        if atom not in self._atoms:
            assert self._shapes is not None
            dim = symbol(atom) if isinstance(atom, str) else apply(*atom)
            hint = max(evaluate(dim, self._sizes), 2)
            source = ConstantSource(f"size{len(self._atoms)}")
            created = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._names[created] = dim
            self._atoms[atom] = self._shapes.create_symintnode(created, hint=hint)
        return self._atoms[atom]

    def like(self, value: Value) -> Tensor:
        """A fake tensor of the value's type, which stands for nothing."""
        shape = [self.size(dim) for dim in value.shape]
        return torch.empty(shape, dtype=getattr(torch, value.dtype))

    def input(self, value: Value) -> Tensor:
        """A fake tensor for the graph's next input."""
        tensor, placeholder = self.like(value), Value(value.dtype, value.shape)
        self.graph.inputs.append(placeholder)
        self._values[id(tensor)] = tensor, placeholder
        self._inputs.add(_storage(tensor))
        return tensor

    def finish(self, results: list[Tensor]) -> Graph:
        for guard in self._shapes.guards if self._shapes else ():
            if not _holds(guard.expr, self._names):
                raise Untraceable("it depends on a dynamic size")
        self.graph.outputs = [self._convert(result) for result in results]
        self.graph.remove_dead_nodes()
        return self.graph

    def _convert(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt):
            return from_sympy(leaf.node.expr, self._names)
        if not isinstance(leaf, Tensor):
            return literal(leaf)
        if id(leaf) not in self._values and not isinstance(leaf, FakeTensor):
            with for_real():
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
        with quiet.suppress_guards() if quiet else nullcontext():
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
        """The out-of-place twin of `op`. Other views of what it overwrote may not be read again."""
        twin, storage = out_of_place(op), _storage(args[0])
        dtypes = {a.dtype for a in flatten(args) if isinstance(a, Tensor)} - {torch.bool}
        if twin is None or storage in self._inputs or len(dtypes) > 1:
            raise Untraceable(f"it calls {op}")
        for key, (tensor, _) in self._values.items():
            if tensor is not None and _storage(tensor) == storage:
                self._values[key] = tensor, None
        return twin


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _holds(guard: Any, names: Mapping[Any, Dim]) -> bool:
    """Whether a guard is always true, or only tells a size from 1, as export assumes anyway."""
    condition = from_sympy(guard, names)
    if not isinstance(condition, Sym):
        return bool(condition)
    return type(guard).__name__ == "Unequality" and guard.args[1] == 1
