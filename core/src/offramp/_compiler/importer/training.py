"""Tells from its ops that a graph was exported in training mode."""

from torch import fx

from offramp._compiler.importer.calls import bind, is_random
from offramp._torch_internals import OpOverload
from offramp._warn import warn


def warn_of_training(graph_module: fx.GraphModule) -> None:
    graphs = [inner.graph for inner in graph_module.modules() if isinstance(inner, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if _trains(node):
            warn(
                f"the model was exported in training mode: {node.target} will behave as in "
                "training; call model.eval() before torch.export.export"
            )
            return


def _trains(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    args = bind(op, node.args, node.kwargs)
    training = args.get("train") or args.get("training") or args.get("use_input_stats")
    if "running_mean" in args:
        # Without running statistics, a norm does the same in both modes.
        return bool(training or "with_update" in op.name()) and args["running_mean"] is not None
    return bool(training or args.get("dropout_p")) and is_random(op, args)
