"""Large attention in blocks of heads and queries, so that all its scores never exist at once.

softmax(q @ k + mask) @ v   becomes   concatenate(softmax(q[i] @ k + mask[i]) @ v for each block i)
"""

import functools
import math
from dataclasses import replace

from offramp.sdk import Op, Subgraph, Value
from offramp_xnnpack.rewrites.writer import Writer, replace_ops

_MATMUL = "batch_matrix_multiply"
# What may scale and mask the scores.
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "causal_mask", "minimum"}
# Counts of scores. Each block packs its keys and values again, so smaller blocks cost time.
_MAX_UNSPLIT = 1 << 20
_BLOCK = 1 << 19
# The payload and the time to load it grow with the number of blocks.
_MAX_BLOCKS = 64


def split_attention(graph: Subgraph) -> Subgraph:
    readers, outputs = graph.readers(), set(graph.outputs)

    def only_user(op: Op) -> Op | None:
        """The only user of this operation's result, if that is its first operand."""
        (result,), found = op.outputs, readers[op.outputs[0]]
        alone = len(found) == 1 and result not in outputs and found[0].inputs[0] is result
        return found[0] if alone else None

    replaced: dict[Op, list[Op]] = {}
    for first in graph.ops:
        if first.type != _MATMUL or first in replaced:
            continue
        chain = [first]
        while (op := only_user(chain[-1])) and op.type in _ARITHMETIC:
            chain.append(op)
        if op and op.type == "softmax" and (last := only_user(op)) and last.type == _MATMUL:
            chain += [op, last]
            if _is_large(chain):
                replaced |= {op: [] for op in chain} | {last: _in_blocks(chain)}
    return replace_ops(graph, replaced.get)


def _is_large(chain: list[Op]) -> bool:
    scores = chain[0].outputs[0].shape
    return (
        not any(op.is_dynamic for op in chain)
        and all(op.outputs[0].shape[:-1] == scores[:-1] for op in chain)
        and all(op.outputs[0].shape == scores for op in chain[:-1])
        and math.prod(map(int, scores)) > _MAX_UNSPLIT
    )


def _in_blocks(chain: list[Op]) -> list[Op]:
    writer = Writer(chain[-1])
    *whole, keys = chain[0].outputs[0].fixed_shape
    max_rows = max(_BLOCK // keys, math.prod(whole) // _MAX_BLOCKS, 1)
    sliced = functools.cache(writer.slice)

    def part(x: Value, spans: list[range], kept: int) -> Value:
        """`spans` cover the axes before the last `kept`, as far as `x` is not broadcast there."""
        cut = [range(size) for size in x.fixed_shape]
        for axis, span in zip(range(x.rank - kept - 1, -1, -1), reversed(spans), strict=False):
            cut[axis] = span if len(cut[axis]) > 1 else cut[axis]
        return sliced(x, tuple(span.start for span in cut), tuple(map(len, cut)))

    def block(spans: list[range]) -> Value:
        x = part(chain[0].inputs[0], spans, 1)
        for op in chain:
            batched = (spans[:-1], 2) if op.type == _MATMUL else (spans, 1)
            operands = [x, *(part(other, *batched) for other in op.inputs[1:])]
            shape = *map(len, spans), op.outputs[0].shape[-1]
            x = writer.emit(op.type, operands, shape, **op.attributes)
            writer.ops[-1] = replace(writer.ops[-1], origin=op.origin)
        return x

    writer.in_blocks(whole, max_rows, block)
    return writer.finish()
