"""What the conformance kit needs: OpInfo, dispatch modes and PT2E's operators."""

from typing import Any

import torch.ao.quantization.fx._decomposed  # Registers the `quantized_decomposed` operators.
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "opinfo_database", "quantized_decomposed"]

quantized_decomposed = torch.ops.quantized_decomposed


def opinfo_database() -> list[Any]:
    """Importing it takes seconds, and changes torch's global state."""
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)
