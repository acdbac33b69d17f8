"""Every use of PyTorch's private APIs. When a new PyTorch breaks Offramp, look here first.

This module has what most stages need. The submodules each serve one stage or tool.
"""

from typing import Any

from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree", "schema_of"]


def schema_of(op: Any) -> Any:
    """An operator's `FunctionSchema`, or None for any other target of an fx node."""
    return getattr(op, "_schema", None)
