"""NumPy kernels for simulators: plain, vendor-neutral, and quick enough for whole models.

Images are (N, C, *spatial), with any number of spatial axes. `kernel`, `stride` and `dilation` have
one number per spatial axis, and `padding` one `(before, after)` pair; None means no stride,
dilation or padding. Windows that do not fit the padded input are dropped.

A float result has its input's dtype, and is computed in float32 or better. Arguments that do not
fit together raise `ValueError`. No kernel writes to its inputs.
"""

from offramp.sdk._kernels.functions import (
    erf,
    gelu,
    log_softmax,
    normalize,
    sigmoid,
    softmax,
    top_k,
)
from offramp.sdk._kernels.images import (
    avg_pool,
    conv,
    conv_transpose,
    depth_to_space,
    max_pool,
    max_pool_indices,
    resize_linear,
    resize_nearest,
)

__all__ = [
    "avg_pool",
    "conv",
    "conv_transpose",
    "depth_to_space",
    "erf",
    "gelu",
    "log_softmax",
    "max_pool",
    "max_pool_indices",
    "normalize",
    "resize_linear",
    "resize_nearest",
    "sigmoid",
    "softmax",
    "top_k",
]
