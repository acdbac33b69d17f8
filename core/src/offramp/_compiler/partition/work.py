"""Estimates of work that a node's shapes do not show."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping

import torch
from torch.utils.flop_counter import FlopCounterMode

from offramp._backends.torch.interpreter import materialize
from offramp._backends.torch.operators import find_op
from offramp._ir import data_sizes
from offramp._ir.dims import Dim, evaluate
from offramp._ir.graph import Node
from offramp._ir.values import Value, is_float

# These hold matmuls that PyTorch's counter finds. Counting every op would slow lowering down.
_COMPOSITES = (
    "mm",
    "mv",
    "dot",
    "matmul",
    "linear",
    "einsum",
    "conv",
    "attention",
    "lstm",
    "gru",
    "rnn",
)


def expected_sizes(nodes: Iterable[Node], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, and a guess at those that depend on data.

    The groups of a grouped matmul share its rows evenly. Any other choice takes one row.
    """
    found = dict(sizes)
    for node in nodes:
        if node.op.startswith("aten.tensor_split.") and data_sizes.in_shapes(node.results()):
            rows = node.args["self"].shape[node.args["dim"]]
            total = evaluate(rows, dict.fromkeys(data_sizes.data_symbols([rows]), 1) | found)
            count = max(len(node.outputs) - 1, 1)
            for index, group in enumerate(node.outputs):
                for name, _ in data_sizes.bindings(group) if group else ():
                    found.setdefault(name, (total + count - 1 - index) // count * (index < count))
    return found


def hidden_flops(node: Node, example: Callable[[Dim], int]) -> int:
    """The FLOPs of the matmuls inside an op that has no view, or 0 if none is known."""
    is_custom = not node.op.startswith(("aten.", "prims.", "python.", "control.", "higher_order."))
    if not (is_custom or any(word in node.op for word in _COMPOSITES)):
        return 0

    def meta(value: Value) -> torch.Tensor:
        shape = list(map(example, value.shape))
        return torch.empty(shape, dtype=getattr(torch, value.dtype), device="meta")

    # An op may fail on meta tensors in any way. It is then counted by its shapes.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        args = {name: materialize(item, meta, example) for name, item in node.args.items()}
        with FlopCounterMode(display=False) as counter:
            find_op(node.op)(**args)
        if flops := counter.get_total_flops():
            return int(flops)
    return _as_linear_layers(node, example) if is_custom or "grouped_mm" in node.op else 0


def _as_linear_layers(node: Node, example: Callable[[Dim], int]) -> int:
    """The FLOPs if each row of the first operand meets one matrix of each weight that fits it."""
    x = next((value for value in node.operands() if value.rank and is_float(value.dtype)), None)
    if x is None or not (features := example(x.shape[-1])):
        return 0
    matrices = [v.shape[-2:] for v in node.values() if v.is_constant and v.rank >= 2]
    weights = sum(example(a * b) for a, b in matrices if features in (a, b))
    return 2 * example(x.numel) // features * weights
