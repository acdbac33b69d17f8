"""Linear, matmul and attention."""

import math

from offramp.sdk import Builder, Dim, Value, broadcast_shapes, ops, register_node_visitor
from offramp_mps import limits
from offramp_mps.limits import KERNEL_RANK
from offramp_mps.visitors.reduction import scan
from offramp_mps.visitors.tensor import Tensor


def matmul_operand(graph: Builder, value: Value) -> Tensor:
    """An operand of a matmul or a convolution, which run in float16 without an upcast."""
    return Tensor(graph, value) if value.dtype == "float16" else Tensor.floating(graph, value)


def _matmul(a: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-2 if transposed else -1])
    if len(shape) > KERNEL_RANK:
        count = math.prod(batch)
        a, b = (x.expand((*batch, *x.shape[-2:])).reshape((count, *x.shape[-2:])) for x in (a, b))
        return _matmul(a, b, transposed=transposed).reshape(shape)
    a, b = a.with_rank(len(shape)), b.with_rank(len(shape))
    return a.op("matrixMultiplication", b, shape=shape, transposeSecondary=transposed)


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    # The weight keeps its layout, so that an embedding tied to it is stored once.
    x = matmul_operand(graph, node.input)
    rows = x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
    result = _matmul(rows, matmul_operand(graph, node.weight), transposed=True)
    if node.bias is not None:
        result = result + matmul_operand(graph, node.bias)
    result.store(node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    left, right = matmul_operand(graph, node.left), matmul_operand(graph, node.right)
    _matmul(left, right, transposed=node.transpose_right).store(node.output)


def _repeat_heads(x: Tensor, group: int) -> Tensor:
    if group == 1:
        return x
    *batch, heads, length, features = x.shape
    repeated = x.reshape((*batch, heads, 1, length * features))
    repeated = repeated.expand((*batch, heads, group, length * features))
    return repeated.reshape((*batch, heads * group, length, features))


def _additive_mask(graph: Builder, value: Value) -> Tensor:
    mask, zero = Tensor.upcast(graph, value), Tensor.scalar(graph, 0, "float32")
    return zero.where(mask, -math.inf) if mask.dtype == "bool" else mask


def _query_blocks(queries: Dim, scores_per_query: Dim) -> list[tuple[int, Dim]]:
    """The start and length of each block. There are several if the scores exceed one tensor."""
    if isinstance(queries, int) and isinstance(scores_per_query, int):
        fitting = limits.MAX_BYTES // (4 * max(scores_per_query, 1))
        if 0 < fitting < queries:
            # Several tensors of a block's size are alive at once.
            step = max(fitting // 4, 1)
            return [(start, min(step, queries - start)) for start in range(0, queries, step)]
    return [(0, queries)]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal_from: int | None
) -> Tensor:
    """`causal_from` is the position of the first query, if it may see no later key."""
    scores = _matmul(query, key, transposed=True)
    if mask is not None:
        scores = scores + mask
    if causal_from is not None:
        # A select, since adding -inf would let a NaN in a later key through.
        queries, keys = (Tensor.arange(query.graph, size) for size in scores.shape[-2:])
        queries = queries + causal_from if causal_from else queries
        future = queries.reshape((*queries.shape, 1)) < keys
        scores = scores.masked_fill(future, -math.inf)
    last = scores.rank - 1
    weights = scan(scores, "softMax", last)
    return _matmul(weights.masked_fill(scores.reduce("max", (last,)).eq(-math.inf), 0), value)


@register_node_visitor
def attention(node: ops.Attention, graph: Builder) -> None:
    # MPSGraph's fused attention needs macOS 15, and has faults there.
    key, value = (
        _repeat_heads(Tensor.floating(graph, x), node.group_size) for x in (node.key, node.value)
    )
    query = Tensor.floating(graph, node.query) * node.scale
    *batch, queries, _ = node.output.shape
    blocks = []
    for start, count in _query_blocks(queries, math.prod(batch) * key.shape[-2]):
        mask = None if node.mask is None else Tensor(graph, node.mask)
        if mask is not None:
            if mask.rank > 1 and mask.shape[-2] != 1 and count != queries:
                mask = mask.slice(-2, start, count)
            mask = _additive_mask(graph, mask.value)
        block = query.slice(-2, start, count)
        blocks.append(_attend(block, key, value, mask, start if node.causal else None))
    Tensor.concat(blocks, -2).store(node.output)
