"""Calls at the sizes and patterns where MPSGraph is known to fail, for a check on a real GPU.

Most test a workaround. `integer_top_k` and `long_max_pool` test for faults that similar
operations have, but that nobody has reported for these.
"""

import importlib
from typing import Any


def probes() -> dict[str, tuple[Any, ...]]:
    # By name: only the conformance kit calls this, and the plugin does not depend on torch.
    torch = importlib.import_module("torch")
    nn, functional, randn = torch.nn, torch.nn.functional, torch.randn
    integers = torch.randint(-(2**63), 2**63 - 1, (8, 8))
    order = torch.randperm(8)

    # The casts and float arithmetic keep these calls on the GPU, and away from the host.
    def gathers(x: Any, rows: Any, zero: Any) -> Any:
        x, rows = x + zero.sin().long(), rows + zero.sin().long()
        narrow = (x & 0x7FFFFFFF).int()
        return x.index_select(0, rows), narrow[rows], x.gather(1, rows.expand(8, 8))

    def top_k(x: Any, zero: Any) -> Any:
        x = x + zero.sin().long()
        return (x + 2**30).int().topk(4), (x + 2**60).topk(4)

    def deep(a: Any, b: Any) -> Any:
        return a @ b, a[:, :32766] @ b[:32766], a[None, :, :32767] @ b[None, :32767]

    def biased(x: Any, weight: Any, bias: Any) -> Any:
        layers = [functional.linear(rows, weight, bias) for rows in (x, x[0])]
        return layers, torch.baddbmm(bias, x, weight.t().expand(80, -1, -1))

    def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
        return functional.scaled_dot_product_attention(q, k, v, mask)

    def quiet_after_loud(x: Any) -> Any:
        return [functional.avg_pool1d(x, size, 1).log() for size in (30, 300)]

    audio = nn.Conv1d(1, 2, 7, padding=3), nn.Conv1d(2, 4, 10, 5), nn.ConvTranspose1d(4, 1, 10, 5)
    loud = torch.cat([torch.rand(1, 1, 18000) * 3e6, torch.rand(1, 1, 1000) * 1e-3], 2)
    return {
        "integer_gather": (gathers, integers, order, torch.zeros(1)),
        "integer_top_k": (top_k, order, torch.zeros(1)),
        "deep_matmul": (deep, randn(16, 40001), randn(40001, 16)),
        "matmul_with_bias": (biased, randn(80, 1, 2), randn(192, 2), randn(192)),
        "attention_with_bias": (attention, *map(randn, [(12, 4, 49, 32)] * 3), randn(1, 4, 49, 49)),
        "linear_of_rank_5": (nn.Linear(2, 4), randn(2, 1, 2, 1, 2)),
        "depthwise_transposed": (nn.ConvTranspose1d(4, 4, 3, 2, 0, 1, groups=4), randn(1, 4, 8)),
        "long_convolution": (nn.Sequential(*audio), randn(1, 1, 80000)),
        "long_max_pool": (nn.MaxPool1d(3, 1), randn(1, 2, 80000)),
        "long_average_pool": (quiet_after_loud, loud),
    }
