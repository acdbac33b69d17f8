"""Nearest and linear resizing. Three spatial axes take two 2-D steps."""

import numpy as np

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_mps.visitors.pooling import steps_2d
from offramp_mps.visitors.tensor import Tensor


def _nearest(node: ops.Resize, graph: Builder) -> Tensor:
    before, after = node.input.shape, node.output.shape
    x = Tensor(graph, node.input)
    sizes = list(zip(before[2:], after[2:], strict=True))
    if x.is_float and all(new in (old, old * 2, old * 4, old * 8) for old, new in sizes):
        for step in steps_2d(before, after):
            x = x.reshape(step.before).op("resizeNearest", shape=step.after)
        return x
    # At other ratios the source index depends on rounding, and PyTorch's is float32.
    for axis, (old, new) in enumerate(sizes, 2):
        if old != new:
            sources = np.arange(int(new), dtype=np.float32) * np.float32(int(old) / int(new))
            x = x.take(sources.clip(0, int(old) - 1), axis)
    return x


@register_node_visitor
def resize(node: ops.Resize, graph: Builder) -> None:
    if node.mode == "nearest":
        _nearest(node, graph).store(node.output)
        return
    x = Tensor.floating(graph, node.input)
    for step in steps_2d(node.input.shape, node.output.shape):
        x = x.reshape(step.before)
        for axis in (2, 3):
            # Aligned corners would make MPSGraph divide by zero for an output of size 1.
            if node.align_corners and step.after[axis] == 1:
                x = x.slice(axis, 0, 1)
        x = x.op("resizeBilinear", shape=step.after, alignCorners=node.align_corners)
    x.store(node.output)
