"""Argument grids: for each op view, calls that reach every field and its awkward values."""

from collections.abc import Callable

from offramp.testing._grids import elementwise, layers, movement, quantized, reduction
from offramp.testing._grids.base import Samples

GRIDS: dict[str, Callable[[], Samples]] = {
    **elementwise.GRIDS,
    **layers.GRIDS,
    **movement.GRIDS,
    **quantized.GRIDS,
    **reduction.GRIDS,
}
