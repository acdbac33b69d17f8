"""Bilinear and nearest-neighbour resizing."""

from typing import Any

import numpy as np

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors.tensor import Tensor

# PyTorch finds each source pixel with a float32 reciprocal, which must not round down.
_WHOLE_FACTORS = [n for n in range(1, 65) if float(np.float32(1 / n)) * n >= 1]


@register_node_visitor(channels_last=True)
def resize(node: ops.Resize, graph: Builder) -> None:
    x, size = Tensor.of(graph, node.input), node.output.shape[1:-1]
    if node.mode == "linear":
        graph.require(len(size) == 2, "XNNPACK interpolates only in 2-D")
        attributes: dict[str, Any] = {"size": size, "align_corners": node.align_corners}
        x.op("static_resize_bilinear_2d", shape=node.output.shape, **attributes).store(node.output)
        return
    for axis, new in reversed(list(enumerate(size, 1))):
        old = x.shape[axis]
        factor = next((n for n in _WHOLE_FACTORS if old * n == new), None)
        if factor is None:
            graph.refuse("XNNPACK resizes by nearest neighbour only to a whole multiple")
        cells = x.around(axis, old, 1)
        x = cells.expand(cells.resized(2, factor)).reshape(x.resized(axis, new))
    x.store(node.output)
