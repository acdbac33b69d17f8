"""The table from op names to the functions that read their nodes as views."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from offramp._ir.dims import Sym
from offramp._ir.graph import Node, leaves
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._ir.views.base import View
from offramp._runtime.tensors import dtype_name, to_array, to_tensor

Reader = Callable[[Node, Value], View | str]
_R = TypeVar("_R", bound=Reader)

# By "aten.add.Tensor" for one overload, or by "aten.add" for all.
READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[_R], _R]:
    """Register a function of a node and its first result. It gives a view, or why none fits."""

    def register(reader: _R) -> _R:
        READERS.update(dict.fromkeys((f"aten.{name}" for name in names), reader))
        return reader

    return register


def name_of(node: Node) -> str:
    """The op without its namespace and overload, such as "add"."""
    return node.op.split(".")[1]


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def per_axis(given: int | Sequence[int], count: int) -> tuple[int, ...]:
    """An int or a one-element list stands for every axis."""
    items = (given,) if isinstance(given, int) else tuple(given)
    return items * count if len(items) == 1 else items


def mixed_dtypes(*values: Value | None) -> str:
    """The reason to give if the values differ in dtype, and else the empty string."""
    dtypes = sorted({value.dtype for value in values if value is not None})
    return f"it mixes the dtypes {' and '.join(dtypes)}" if len(dtypes) > 1 else ""


def dynamic_argument(node: Node, *names: str) -> str:
    """The reason to give if one of these arguments holds a dynamic size."""
    dynamic = [n for n in names if any(isinstance(x, Sym) for x in leaves(node.args.get(n)))]
    return f"{dynamic[0]}={node.args[dynamic[0]]} depends on a dynamic size" if dynamic else ""


def needs_cast(node: Node, output: Value) -> str:
    """The reason to give if `as_operand` gave None."""
    return dynamic_argument(node, *node.args) or mixed_dtypes(*node.values(), output)


def promoted(*operands: Any) -> str:
    """The dtype in which PyTorch combines two tensors or numbers."""

    def stand_in(operand: Any) -> Any:
        if not isinstance(operand, Value):
            return 1 if isinstance(operand, Sym) else operand
        if operand.dtype in SCALAR_DTYPES:
            return SCALAR_DTYPES[operand.dtype]()
        return torch.empty((1,) * min(operand.rank, 1), dtype=getattr(torch, operand.dtype))

    return dtype_name(torch.result_type(*map(stand_in, operands)))


def as_operand(item: Any, dtype: str) -> Value | None:
    """A tensor or a number as a value of `dtype`, unless that takes work at run time."""
    wanted = getattr(torch, dtype)
    if isinstance(item, Value):
        if item.dtype == dtype:
            return item
        if not item.is_constant:
            return None
        return Value(
            dtype, item.shape, lambda: to_array(to_tensor(item.data, item.dtype).to(wanted))
        )
    if isinstance(item, Sym):
        return None
    # Left to itself, PyTorch would round a float to 32 bits, and fail on an unsigned 64-bit int.
    exact = torch.tensor(item, dtype=getattr(torch, np.asarray(item).dtype.name))
    return Value(dtype, (), to_array(exact.to(wanted)))


def loses_range(item: Any, dtype: str) -> bool:
    """Whether a number that PyTorch applies in float32 would overflow or underflow in float16."""
    if isinstance(item, Value):
        if item.dtype == dtype or item.rank or not item.is_constant:
            return False
        item = to_tensor(item.data, item.dtype).item()
    if dtype != "float16" or not isinstance(item, int | float) or not math.isfinite(item):
        return False
    limits = torch.finfo(torch.float16)
    return item != 0 and not limits.tiny <= abs(item) <= limits.max
