"""Sizes at which MPSGraph aborts or gives wrong results.

Fixed sizes are checked when a model is lowered, and dynamic ones when it is called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offramp.sdk import Dim, Op

MAX_RANK = 16
# Reductions, scans, sorts and matmuls work only on the last four axes.
KERNEL_RANK = 4
# Matmuls with a larger dimension are wrong on some GPUs and releases, without an error.
MATMUL_TILE = 32768

_MAX_ELEMENTS = 2**31 - 1
_MAX_KERNEL = 255
_MAX_BATCH = 65535
_MAX_CONV_OUTPUT = 65536
_CONVOLUTIONS = ("convolution", "convolutionDataGradient", "depthwiseConvolution")


def _above(limit: int, *sizes: Dim) -> bool:
    return any(isinstance(size, int) and size > limit for size in sizes)


def exceeded(op: Op) -> str | None:
    """A message if the operation's fixed sizes exceed a limit, or None."""
    for value in (*op.inputs, *op.outputs):
        if value.rank > MAX_RANK:
            return f"rank {value.rank}: MPSGraph takes at most {MAX_RANK} axes"
        if not value.is_dynamic and _above(_MAX_ELEMENTS, value.numel):
            return f"{value.numel} elements: MPSGraph takes fewer than 2**31 in a tensor"
    if op.type in _CONVOLUTIONS:
        kernel, shape = op.inputs[1].shape[2:], op.outputs[0].shape
        if _above(_MAX_KERNEL, *kernel):
            return f"kernel {list(kernel)}: MPSGraph is wrong for sides above {_MAX_KERNEL}"
        if _above(_MAX_BATCH, shape[0]):
            return f"batch {shape[0]}: MPSGraph convolves at most {_MAX_BATCH} images"
        if _above(_MAX_CONV_OUTPUT, *shape):
            return f"output {list(shape)}: macOS 14 convolves no size above {_MAX_CONV_OUTPUT}"
    return None
