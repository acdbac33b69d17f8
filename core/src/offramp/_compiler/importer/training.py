"""Warns of a graph that was exported in training mode."""

from typing import Any

from torch import fx

from offramp._compiler.importer.calls import is_random
from offramp._compiler.importer.fx_nodes import (
    all_nodes,
    arguments_of,
    op_name,
)
from offramp._warn import warn


def warn_of_training(graph_module: fx.GraphModule) -> None:
    for node in all_nodes(graph_module):
        if _trains(node):
            warn(
                f"the model was exported in training mode: {node.target} will behave as in "
                "training; call model.eval() before torch.export.export"
            )
            return


def _trains(node: fx.Node) -> bool:
    if not op_name(node).startswith("aten::"):
        return False
    op: Any = node.target
    args = arguments_of(node)
    training = args.get("train") or args.get("training") or args.get("use_input_stats")
    if "running_mean" in args:
        # Without running statistics, a norm does the same in both modes.
        return bool(training or "with_update" in op.name()) and args["running_mean"] is not None
    return bool(training or args.get("dropout_p")) and is_random(op, args)
