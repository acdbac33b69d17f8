"""Matrix products and attention."""

import math

from offramp.sdk import Builder, Value, broadcast_shapes, ops, register_node_visitor
from offramp_mps.limits import KERNEL_RANK
from offramp_mps.visitors.reduction import scan
from offramp_mps.visitors.tensor import Tensor


def factor(graph: Builder, value: Value) -> Tensor:
    """An operand of a product or a convolution. These take float16 as it is."""
    return Tensor(graph, value) if value.dtype == "float16" else Tensor.real(graph, value)


def _product(a: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-2 if transposed else -1])
    if len(shape) > KERNEL_RANK:
        count = math.prod(batch)
        a, b = (x.expand((*batch, *x.shape[-2:])).reshape((count, *x.shape[-2:])) for x in (a, b))
        return _product(a, b, transposed=transposed).reshape(shape)
    a, b = a.with_rank(len(shape)), b.with_rank(len(shape))
    return a.op("matrixMultiplication", b, shape=shape, transposeSecondary=transposed)


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    # The weight keeps its layout, so that an embedding tied to it is stored once.
    x = factor(graph, node.input)
    rows = x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
    result = _product(rows, factor(graph, node.weight), transposed=True)
    if node.bias is not None:
        result = result + factor(graph, node.bias)
    result.store(node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    left, right = factor(graph, node.left), factor(graph, node.right)
    _product(left, right, transposed=node.transpose_right).store(node.output)


def _repeat_heads(x: Tensor, group: int) -> Tensor:
    if group == 1:
        return x
    *batch, heads, length, features = x.shape
    repeated = x.reshape((*batch, heads, 1, length * features))
    repeated = repeated.expand((*batch, heads, group, length * features))
    return repeated.reshape((*batch, heads * group, length, features))


def _additive(graph: Builder, value: Value) -> Tensor:
    mask, zero = Tensor.wide(graph, value), Tensor.scalar(graph, 0, "float32")
    return zero.like(-math.inf).unless(mask, zero) if mask.dtype == "bool" else mask


@register_node_visitor
def attention(node: ops.Attention, graph: Builder) -> None:
    # MPSGraph's fused attention needs macOS 15.
    key, value = (
        _repeat_heads(Tensor.real(graph, x), node.group_size) for x in (node.key, node.value)
    )
    scores = _product(Tensor.real(graph, node.query) * node.scale, key, transposed=True)
    mask = None if node.mask is None else _additive(graph, node.mask)
    if mask is not None:
        scores = scores + mask
    if node.causal:
        # A selection, since adding -inf would let a NaN in a later key through.
        queries, keys = (Tensor.positions(graph, size) for size in scores.shape[-2:])
        ahead = queries.reshape((*queries.shape, 1)) < keys
        scores = scores.unless(ahead, -math.inf)
        mask = mask and mask.unless(ahead, -math.inf)
    result = _product(scan(scores, "softMax", scores.rank - 1), value)
    if mask is not None:
        mask = mask.with_rank(result.rank)
        result = result.unless(mask.extreme("max", (mask.rank - 1,)).equals(-math.inf), 0)
    result.store(node.output)
