"""Folds a clamp or ReLU into the quantize node after it.

    quantize(clamp(x, low, high))    becomes    quantize(x), with a narrower range of integers

This is exact, since rounding is monotonic.
"""

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.importer.readers import view_of
from offramp._ir.graph import Graph, Node
from offramp._ir.quantized_nodes import QUANTIZE, quantize_node, within
from offramp._ir.views.elementwise import Clamp


def fold_clamps(graph: Graph, excluded: Excluded) -> None:
    def fold(graph: Graph, node: Node) -> list[Node] | None:
        if node.op != QUANTIZE or graph.only_user(node.args["input"]) is not node:
            return None
        producer, (integers,) = graph.producers.get(node.args["input"]), node.results()
        clamp = view_of(producer) if producer and not excluded(producer) else None
        qparams = integers.quantization
        if not (isinstance(clamp, Clamp) and qparams and qparams.is_per_tensor):
            return None
        limits = (
            -np.inf if clamp.minimum is None else clamp.minimum,
            np.inf if clamp.maximum is None else clamp.maximum,
        )
        low, high = (
            qparams.quantize(np.full(qparams.scale.shape, limit, np.float32), integers.dtype).item()
            for limit in limits
        )
        integers.quantization = within(qparams, integers.dtype, low, high)
        return [quantize_node(clamp.input, integers, node.origin)]

    graph.rewrite(fold)
