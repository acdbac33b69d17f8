"""What `check` and the .pte writer need."""

from collections.abc import Callable
from typing import Any

import torch

# Tells an export that a condition on symbolic sizes holds.
assume: Callable[[Any], None] = torch._check


def attribute_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's own attributes, buffers and parameters."""
    return vars(module), module._buffers, module._parameters
