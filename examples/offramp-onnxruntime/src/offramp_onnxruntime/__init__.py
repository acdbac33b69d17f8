"""ONNX Runtime as a backend of Offramp.

Offramp imports this module just to list backends, so each hook imports what it needs.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from offramp.sdk import (
    Backend,
    Delegate,
    NodeVisitor,
    Review,
    RuntimeAdapter,
    Serializer,
    Subgraph,
    Value,
    hookimpl,
    visitors_in,
)


@dataclass(frozen=True)
class Options:
    # Also take masks and integer arithmetic, so that `export_native` writes the whole model.
    whole_graph: bool = False
    # A partition with more weights is split. An `.onnx` file must be under protobuf's 2 GiB.
    max_weight_mb: float = 2000


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "onnxruntime",
        description="ONNX Runtime, on CPUs",
        options=Options,
        dtypes=("float32", "int32", "int64", "bool"),
        dynamic_shapes=True,
        whole_graph=lambda options: options.whole_graph,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in(f"{__name__}.visitors")


@hookimpl
def offramp_review_partition(graph: Subgraph, options: Options) -> Review | None:
    import numpy as np

    weights: dict[str, set[Value]] = {}
    for op in graph.ops:
        weights.setdefault(op.origin, set()).update(v for v in op.inputs if v.is_constant)
    starts: list[str] = []
    held: set[Value] = set()
    total = 0.0
    for origin, own in weights.items():
        sizes = {v: math.prod(v.fixed_shape) * np.dtype(v.dtype).itemsize / 1e6 for v in own}
        added = sum(sizes[value] for value in own - held)
        # A node that is too large on its own still runs, in a partition of its own.
        if total and added and total + added > options.max_weight_mb:
            starts.append(origin)
            held, total, added = set(), 0.0, sum(sizes.values())
        held, total = held | own, total + added
    reason = f"its weights exceed max_weight_mb={options.max_weight_mb:g}"
    return Review(reason, split_before=starts) if starts else None


@hookimpl
def offramp_serializer() -> type[Serializer]:
    from .payload import OnnxSerializer

    return OnnxSerializer


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from .runtime import OnnxRuntime

    return OnnxRuntime


@hookimpl
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path]:
    from .payload import export

    return [export(delegate, stem)]
