"""The nodes that no delegate takes, as calls that ExecuTorch has kernels for."""

from collections.abc import Callable
from typing import Any

import executorch.exir  # Defines the quantized operators.
import executorch.kernels.quantized  # noqa: F401 (defines their `out` forms)
import numpy as np
import torch

from offramp._backends.torch.interpreter import PYTHON_OPS, STRIDED_OPS, flatten
from offramp._backends.torch.operators import find_op
from offramp._backends.torch.quantized import QUANTIZED_OPS
from offramp._compiler.partition.claims import Claim
from offramp._ir.graph import Node
from offramp._ir.quantized_nodes import DEQUANTIZE, QUANTIZE
from offramp._ir.values import Value
from offramp._ir.views.movement import Gather
from offramp._torch_internals import schema_of


def nodes_of(claim: Claim) -> tuple[Node, ...]:
    """The nodes that compute the claim. A quantized table is never expanded to floats."""
    view, node = claim.view, claim.node
    if not (node.members and isinstance(view, Gather) and view.input.is_constant):
        return node.members or (node,)
    table, qparams = view.input, view.input.quantization
    if (
        qparams is None
        or (table.dtype, table.rank, view.axis, view.wraps) != ("int8", 2, 0, False)
        or (view.indices.dtype, view.output.dtype) != ("int64", "float32")
        or qparams.zero_point.any()
        or len(qparams.scale) not in (1, table.shape[0])
    ):
        return node.members
    rows, columns = map(int, table.shape)
    op, data, limit = "embedding_byte", table.data, 128
    if qparams.bits == 4 and columns % 2 == 0:
        # Unlike `pack_int4`, this kernel has the first of two integers in the high half.
        shifted = (data + 8).astype(np.uint8)
        op, data, limit = "embedding_4bit", shifted[:, 0::2] << 4 | shifted[:, 1::2], 8
    args = {
        "weight": Value.of(data),
        "weight_scales": Value.of(np.broadcast_to(qparams.scale, (rows, qparams.scale.shape[1]))),
        "weight_zero_points": None,
        "weight_quant_min": -limit,
        "weight_quant_max": limit - 1,
        "indices": view.indices,
    }
    return (Node(f"quantized_decomposed.{op}.default", args, node.outputs, node.origin),)


def call_node(node: Node, argument: Callable[[Any], Any]) -> list[Any]:
    """The node's flat results, where `argument` makes each of its arguments traceable."""
    # Arguments named "$..." order PyTorch's random numbers, which ExecuTorch does not share.
    args = {name: argument(item) for name, item in node.args.items() if name[0] != "$"}
    namespace, _, name = node.op.partition(".")
    if namespace == "python":
        return [PYTHON_OPS[name](*args.values())]
    if node.op in QUANTIZED_OPS:
        return [_quantization(node, args)]
    if node.op in STRIDED_OPS:
        args["self"] = args["self"].clone(memory_format=torch.contiguous_format)
    op = find_op(node.op)
    names = [item.name for item in schema_of(op).arguments if not item.kwarg_only]
    return flatten(op(*[args.pop(name) for name in names if name in args], **args))


def _quantization(node: Node, args: dict[str, Any]) -> Any:
    if node.op not in (QUANTIZE, DEQUANTIZE) or node.args["scale"].numel != 1:
        return QUANTIZED_OPS[node.op](**args)
    x, kernels = args["input"], torch.ops.quantized_decomposed
    qparams = node.args["scale"].data.item(), node.args["zero_point"].data.item()
    if node.op == QUANTIZE:
        limits = args["minimum"], args["maximum"]
        return kernels.quantize_per_tensor.default(x, *qparams, *limits, args["dtype"])
    limits = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return kernels.dequantize_per_tensor.default(x, *qparams, *limits, x.dtype)
