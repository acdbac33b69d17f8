"""What the `torch` backend asks of PyTorch's dispatcher."""

from typing import Any

import torch


def has_kernel(op: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def decomposition_of(op: Any) -> Any:
    """PyTorch's own decomposition of the operator, or None."""
    return torch._decomp.decomposition_table.get(op)
