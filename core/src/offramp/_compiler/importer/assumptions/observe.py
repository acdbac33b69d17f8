"""Records what a model's Python code asks about sizes, strides and export itself.

Export assumes that no dynamic size is 0 or 1 and that inputs have the example's strides. It keeps
no guard for a branch that those assumptions decide, and no node for a `contiguous()` that does not
copy. This module patches PyTorch during the export to see both.
"""

import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.symbols import SYMBOLIC
from offramp._ir.sources import short_path
from offramp._torch_internals.importing import (
    FakeTensor,
    rewrite_calls,
    unsimplified,
    watch_mode_queries,
)

# The methods that read the value of a symbolic number, each with its equivalent on plain numbers.
_QUERIES: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "__sym_max__": operator.ge,
    "__sym_min__": operator.le,
    "__int__": int,
    "__index__": int,
}
_LAYOUT_READERS = ("is_contiguous", "stride", "storage_offset", "dim_order")
# PyTorch's modules that run as part of a model. Dynamo runs the branches of `torch.cond`.
_MODEL_CODE = ("torch.nn.", "torch.functional", "torch.distributions", "torch._dynamo.utils")
# Frames to skip: they only forward their caller's query.
_RELAYS = ("__torch_function__", "handle_torch_function", "_tensor_min_max", "dim_order")
# The names of `torch.compiler.is_exporting` and the like, and of the libraries' wrappers for them.
_MODE_QUERY = re.compile(r"_?is_\w*(compiling|exporting|tracing)")
# These ask only to skip checks and shortcuts that depend on data.
_SAME_WHEN_EXPORTED = ("torch", "torchao", "transformers")
_PATCHING = threading.RLock()


@dataclass(frozen=True)
class Decision:
    """A query on sizes, such as a comparison, that the model made at `place`."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    place: str

    def outcome(self, sizes: Mapping[str, int]) -> Any:
        """The result at these sizes, or None if it is undefined."""
        try:
            return self.function(*(_number(operand, sizes) for operand in self.operands))
        except (ArithmeticError, AssertionError, KeyError, TypeError, ValueError):
            return None


def _number(operand: Any, sizes: Mapping[str, int]) -> Any:
    if not isinstance(operand, SYMBOLIC):
        return operand
    expression = operand.node.expr
    values = {symbol: sympy.Integer(sizes[symbol.name]) for symbol in expression.free_symbols}
    return operand.node.pytype(expression.xreplace(values))


@dataclass
class Observed:
    """The queries of one export."""

    # Each distinct query, by its expressions.
    decisions: dict[Any, Decision] = field(default_factory=dict)
    # Where the model first read a tensor's strides or offset, if it did.
    layout_read: str | None = None
    # Where it first asked whether it is being exported or compiled.
    mode_read: str | None = None

    def decide(self, function: Callable[..., Any], operands: tuple[Any, ...], place: str) -> None:
        if all(isinstance(operand, (*SYMBOLIC, int, float)) for operand in operands):
            key = function, *(unsimplified(x) if isinstance(x, SYMBOLIC) else x for x in operands)
            self.decisions.setdefault(key, Decision(function, operands, place))


@contextmanager
def observing() -> Iterator[Observed]:
    """Observe the exports that this thread makes."""
    observed, thread = Observed(), threading.get_ident()

    def recording(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        def method(*operands: Any) -> Any:
            if (place := _model_line(sys._getframe(1))) and threading.get_ident() == thread:
                observed.decide(function, operands, place)
            return original(*operands)

        return method

    def rewrite(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        name = getattr(function, "__name__", "")
        caller = sys._getframe(2)  # Frame 1 is the wrapper in `rewrite_calls`.
        if args and isinstance(args[0], FakeTensor) and threading.get_ident() == thread:
            if isinstance(args[0], torch.nn.Parameter):
                pass  # No call changes its layout.
            elif name in _LAYOUT_READERS and (place := _model_line(caller)):
                observed.layout_read = observed.layout_read or place
                for size in args[0].shape:
                    observed.decide(operator.le, (size, 1), place)
            elif name == "contiguous" or (name != "is_contiguous" and "memory_format" in kwargs):
                function, args = _through_alias(function, name, args)
        return function, args

    def asked(frame: FrameType) -> None:
        while frame.f_back and _MODE_QUERY.fullmatch(frame.f_code.co_name):
            frame = frame.f_back
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        if package not in _SAME_WHEN_EXPORTED and threading.get_ident() == thread:
            observed.mode_read = observed.mode_read or _model_line(frame)

    with _PATCHING, rewrite_calls(rewrite), watch_mode_queries(asked), ExitStack() as patches:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in _QUERIES.keys() & vars(kind).keys():
                method = recording(vars(kind)[name], _QUERIES[name])
                patches.enter_context(mock.patch.object(kind, name, method))
        yield observed


def _through_alias(function: Any, name: str, args: Any) -> tuple[Any, Any]:
    """Rewrite a call that may return its operand, so that its result gets a node of its own."""
    if name in ("clone", "resize_", "resize_as_"):
        return function, args
    return (
        aten.contiguous.default if name == "contiguous" else function,
        (aten.alias.default(args[0]), *args[1:]),
    )


def _model_line(frame: FrameType | None) -> str | None:
    """The file and line of the caller, unless that is one of PyTorch's kernels or tracers."""
    while frame and (frame.f_globals.get("__name__") == "torch" or frame.f_code.co_name in _RELAYS):
        frame = frame.f_back
    if frame is None:
        return None
    module = frame.f_globals.get("__name__") or ""
    internal = module.partition(".")[0] in ("torch", "sympy", "offramp")
    if internal and not module.startswith(_MODEL_CODE):
        return None
    return f"{short_path(frame.f_code.co_filename.partition(' from ')[0])}:{frame.f_lineno}"
