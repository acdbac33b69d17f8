"""The op views that visitors target. Each view's docstring defines its meaning.

These hold for all of them:

- Results are the fields named `output`, `outputs` or `..._output`. They have their shapes and
  dtypes already, and the visitor writes them.
- The operands of elementwise views broadcast as in NumPy. The core has applied PyTorch's type
  promotion and made Python numbers rank-0 constants, so they share a dtype. So do all the float
  operands of a layer.
- Images always have a batch axis: (N, C, *spatial), with one to three spatial axes. `kernel`,
  `stride`, `padding` and `dilation` have one entry for each spatial axis. A backend that takes
  only two can refuse the rest: the core rewrites 1-D as 2-D.
- For a visitor that declares `channels_last`, `input` and `output` (and no other field) are
  (N, *spatial, C).
- The names listed for a `function` or a `mode` are final. Later releases add only new views, or
  new fields that have defaults.
"""

from offramp._ir.graph import Named
from offramp._ir.views.base import Call, View
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Compare, Elu, LeakyRelu, Unary, Where
from offramp._ir.views.layers import (
    AdaptiveAvgPool,
    Attention,
    AvgPool,
    BatchNorm,
    Conv,
    ConvTranspose,
    GroupNorm,
    LayerNorm,
    Linear,
    MatMul,
    MaxPool,
    Resize,
    RmsNorm,
    Rotary,
)
from offramp._ir.views.movement import (
    Arange,
    Concat,
    Expand,
    Flip,
    Full,
    Gather,
    GatherElements,
    Index,
    IndexPut,
    Pad,
    Permute,
    PixelShuffle,
    Reshape,
    Select,
    Slice,
    SliceScatter,
    Split,
)
from offramp._ir.views.quantized import Dequantize, Quantize
from offramp._ir.views.reduction import ArgReduce, Cumsum, Reduce, Softmax, TopK

__all__ = [
    "AdaptiveAvgPool",
    "Arange",
    "ArgReduce",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Binary",
    "Call",
    "Cast",
    "Clamp",
    "Compare",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Cumsum",
    "Dequantize",
    "Elu",
    "Expand",
    "Flip",
    "Full",
    "Gather",
    "GatherElements",
    "GroupNorm",
    "Index",
    "IndexPut",
    "LayerNorm",
    "LeakyRelu",
    "Linear",
    "MatMul",
    "MaxPool",
    "Named",
    "Pad",
    "Permute",
    "PixelShuffle",
    "Quantize",
    "Reduce",
    "Reshape",
    "Resize",
    "RmsNorm",
    "Rotary",
    "Select",
    "Slice",
    "SliceScatter",
    "Softmax",
    "Split",
    "TopK",
    "Unary",
    "View",
    "Where",
]
