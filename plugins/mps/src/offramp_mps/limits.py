"""Sizes at which MPSGraph aborts or gives wrong results, and that no workaround avoids.

Fixed sizes are checked when a model is lowered, and dynamic ones when it is called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from offramp_mps.vocabulary import CONVOLUTIONS, ITEM_SIZES

if TYPE_CHECKING:
    from offramp.sdk import Dim, Op

MAX_RANK = 16
# Reductions, scans, sorts and matmuls work only on the last four axes.
KERNEL_RANK = 4
MAX_BYTES = 2**32 - 1
MAX_KERNEL = 255
# A larger convolution is cut into pieces, and a piece with its window must be within the limit.
MAX_CONV_SIZE = 65536
CONV_PIECE = MAX_CONV_SIZE // 2

_MAX_ELEMENTS = 2**31 - 1


def _above(limit: int, *sizes: Dim) -> bool:
    return any(isinstance(size, int) and size > limit for size in sizes)


def exceeded(op: Op) -> str | None:
    """A message if the operation's fixed sizes exceed a limit, or None."""
    for value in (*op.inputs, *op.outputs):
        if value.rank > MAX_RANK:
            return f"rank {value.rank}: MPSGraph takes at most {MAX_RANK} axes"
        count = 0 if value.is_dynamic else int(value.numel)
        if count > _MAX_ELEMENTS:
            return f"{count} elements: MPSGraph takes fewer than 2**31 in a tensor"
        if count * ITEM_SIZES.get(value.dtype, 1) > MAX_BYTES:
            return f"{value}: MPSGraph takes no tensor of 4 GiB or more"
    if op.type in CONVOLUTIONS:
        source, kernel, result = (value.shape[2:] for value in (*op.inputs, *op.outputs))
        if _above(MAX_KERNEL, *kernel):
            return f"kernel {list(kernel)}: MPSGraph is wrong for sides above {MAX_KERNEL}"
        for side, dilation, *sizes in zip(
            kernel, op.attributes["dilations"], source, result, strict=True
        ):
            if _above(MAX_CONV_SIZE, *sizes) and _above(CONV_PIECE, (side - 1) * dilation + 1):
                return (
                    f"dilation {dilation}: on an axis above {MAX_CONV_SIZE}, "
                    f"a window may span at most {CONV_PIECE} elements"
                )
    return None
