"""Calls aimed at the emulator's known faults, which the visitors work around.

`offramp conform` runs them, to show whether the workarounds also hold on a device.
"""

from typing import Any


def probes(torch: Any) -> dict[str, tuple[Any, ...]]:
    nn, F, randn = torch.nn, torch.nn.functional, torch.randn
    # Most of these faults depend on the exact shapes.
    return {
        "padded_average_pool": (nn.AvgPool2d((7, 3), 4, 1), randn(1, 1, 19, 15)),
        "padded_max_pool": (nn.MaxPool2d(7, 2, 1), randn(1, 4, 7, 18) - 1),
        "pad_before_a_pool": (
            lambda x: F.avg_pool2d(F.pad(x, (0, 2, 1, 1)), 3, 2),
            randn(1, 7, 9, 7) - 2,
        ),
        "pointwise_convolution_of_a_long_column": (nn.Conv2d(1, 1, 1), randn(1, 1, 50, 1)),
        "transposed_convolution_with_output_padding": (
            nn.ConvTranspose2d(8, 4, 3, 3, output_padding=2),
            randn(1, 8, 5, 6),
        ),
        "matmul_broadcast_at_rank_5": (torch.matmul, randn(2, 1, 3, 4, 5), randn(1, 3, 1, 5, 6)),
        "softmax_far_from_zero": (nn.Softmax(-1), torch.arange(64.0).reshape(4, 16) % 7 - 2000),
        # The difference makes an error of 1 large against the result.
        "round_above_1024": (lambda x: x.round() - x, torch.arange(1020, 1030, 0.5).half()),
    }
