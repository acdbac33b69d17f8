"""Visitors for resizing and adaptive pooling. They take only dynamic sizes.

With fixed sizes these ops decompose for an engine, and otherwise PyTorch's kernels are faster.
"""

import math
import re
from typing import Any

from offramp.sdk import Builder, Value, register_node_visitor

_RESIZES = tuple(
    f"aten.{name}.{overload}"
    for name in (
        *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    )
    for overload in ("default", "vec")
)
_AVERAGE_POOLS = (
    "aten.adaptive_avg_pool1d.default",
    *(f"aten.{p}adaptive_avg_pool{n}d.default" for p in ("", "_") for n in "23"),
)


def _require_dynamic(x: Value, result: Value, graph: Builder) -> None:
    graph.require(x.is_dynamic or result.is_dynamic, "PyTorch's kernel is faster than NumPy")


def _spatial_axes(node: Any) -> int:
    return int(re.findall(r"\d", node.op)[0])


@register_node_visitor(target=_RESIZES)
def resize(node: Any, graph: Builder) -> None:
    args = node.arguments
    x, corners = next(iter(args.values())), bool(args.get("align_corners"))
    _require_dynamic(x, node.output, graph)
    graph.require("nearest" in node.op or x.dtype.startswith("float"), f"it mixes {x.dtype} pixels")
    graph.require(not (corners and "_aa" in node.op), "antialias=True with align_corners=True")
    given = args.get("scale_factors") or [v for k, v in args.items() if k.startswith("scales")]
    scales = [scale or 0.0 for scale in given or [None] * (x.rank - 2)]
    mode = node.op.split(".")[1]
    graph.add("resize", [x], [node.output], mode=mode, corners=corners, scales=scales)


@register_node_visitor(target=_AVERAGE_POOLS)
def adaptive_average_pool(node: Any, graph: Builder) -> None:
    x = node.arguments["self"]
    _require_dynamic(x, node.output, graph)
    graph.require(x.dtype.startswith("float"), f"no average of {x.dtype}")
    graph.add("adaptive_average", [x], [node.output], axes=_spatial_axes(node))


@register_node_visitor(target=tuple(f"aten.adaptive_max_pool{n}d.default" for n in "123"))
def adaptive_max_pool(node: Any, graph: Builder) -> None:
    x, (values, indices), axes = node.arguments["self"], node.outputs, _spatial_axes(node)
    indices = indices or graph.value(values.shape, "int64")
    _require_dynamic(x, indices, graph)
    graph.add("adaptive_argmax", [x], [indices], axes=axes)
    if values:
        pixels, chosen = (
            graph.reshape(each, (*each.shape[:-axes], math.prod(each.shape[-axes:])))
            for each in (x, indices)
        )
        flat = graph.emit("gather_elements", [pixels, chosen], chosen.shape, axis=x.rank - axes)
        graph.add("reshape", [flat], [values])
