"""Calls whose ENN form only Samsung's compiler and an NPU can confirm, for `offramp conform`."""

from typing import Any


def probes(torch: Any) -> dict[str, tuple[Any, ...]]:
    nn, F = torch.nn, torch.nn.functional
    # Equal sizes, so that the wrong axis gives wrong numbers and not an error.
    x = torch.randn(1, 8, 8, 8)
    return {
        "enn_rms_norm_axis": (nn.RMSNorm(8), x),
        "enn_top_k_values_alone": (lambda x: x.topk(3).values, x),
        "enn_top_k_as_indices": (
            lambda scores, table: table.index_select(0, scores.topk(3).indices) * 2,
            torch.randperm(8).float(),
            torch.randn(8, 4),
        ),
        "enn_grouped_convolution": (nn.Conv2d(8, 8, 3, groups=2), x),
        "enn_depthwise_transposed": (nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8), x),
        # Half precision cannot hold these indices.
        "enn_large_indices": (
            nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 8)),
            torch.tensor([[2049, 4097, 4999]]),
        ),
        "enn_pad_value": (lambda x: F.pad(x, (1, 2, 3, 0), value=1.5) * 2, x),
        "enn_align_corners": (
            lambda x: F.interpolate(x, (13, 11), mode="bilinear", align_corners=True),
            x,
        ),
        "enn_constant_base": (torch.exp2, x),
    }
