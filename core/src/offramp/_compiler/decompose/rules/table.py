"""The tables of our own decomposition rules.

A rule is ordinary PyTorch code, which is traced on fake tensors. It returns None for a kind of call
that it is not meant for, and raises `Refused` if a size or an argument keeps it from applying. The
ops that it calls are offered to the backend in turn, and decomposed further if refused.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from offramp._errors import Refused
from offramp._ir.graph import Node
from offramp._ir.views.base import View

_R = TypeVar("_R", bound=Callable[..., Any])

VIEW_RULES: dict[type[View], Callable[..., Any]] = {}
# By "aten.add.Tensor" for one overload, or by "aten.add" for all.
OP_RULES: dict[str, Callable[..., Any]] = {}


def op_rule(node: Node) -> Callable[..., Any] | None:
    return OP_RULES.get(node.op) or OP_RULES.get(node.op.rpartition(".")[0])


def expands(*views: type[View]) -> Callable[[_R], _R]:
    """Register a function of a view, whose fields hold tensors. It gives the view's results."""

    def register(rule: _R) -> _R:
        VIEW_RULES.update(dict.fromkeys(views, rule))
        return rule

    return register


def rewrites(*names: str) -> Callable[[_R], _R]:
    """Register a function `(node, args, out)` for nodes that no view fits.

    `args` holds tensors by name, and `out` is a tensor of the first used result's type.
    """

    def register(rule: _R) -> _R:
        for name in names:
            OP_RULES[name if name.startswith("prims.") else f"aten.{name}"] = rule
        return rule

    return register


def scalar(value: Any, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=like.dtype)


def wide(x: Tensor) -> Tensor:
    """In the precision that PyTorch computes in."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def centred(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    """`x` minus its mean over `axes`, and that mean.

    The second pass removes the rounding error of the first, which a norm would divide by
    `sqrt(eps)` if the elements are all equal.
    """
    mean = x.mean(axes, keepdim=True)
    offsets = x - mean
    return offsets - offsets.mean(axes, keepdim=True), mean


def is_fixed(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def require(condition: object, need: str) -> None:
    if not condition:
        raise Refused(f"its decomposition needs {need}")


def require_fixed(x: Tensor, *axes: int) -> None:
    for axis in axes:
        require(is_fixed(x.shape[axis]), f"a fixed size on axis {axis}")


def piece(x: Tensor, axis: int, start: Any, end: Any, step: int = 1) -> Tensor:
    return torch.ops.aten.slice.Tensor(x, axis, start, end, step)  # type: ignore[no-any-return]
