"""Our own decompositions, where PyTorch has none or where ours suit an engine better."""

from offramp._compiler.decompose.rules import (  # noqa: F401
    attention,
    elementwise,
    images,
    indexing,
    layers,
    movement,
    recurrent,
    reduction,
    resampling,
)
from offramp._compiler.decompose.rules.table import OP_RULES, VIEW_RULES, op_rule

__all__ = ["OP_RULES", "VIEW_RULES", "op_rule"]
