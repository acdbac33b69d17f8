"""A simulator of MPSGraph that replaces PyObjC, below the runtime adapter.

It is deliberately strict. `bridge` checks every call against Apple's declarations.
`arithmetic`, `movement` and `images` raise where MPSGraph would abort, and compute the rest in
NumPy. Where Apple leaves a behaviour undocumented, they choose the one least like PyTorch's.
They have the faults reported for any chip or release of macOS, all at once.
"""

import contextlib
from types import SimpleNamespace

from offramp_mps.binding import OLDEST_MACOS, Frameworks
from offramp_mps.simulator import arithmetic, bridge, execution, images, movement

__all__ = ["frameworks"]


class _ObjectiveCError(Exception):
    """`objc.error`, which wraps an NSException."""


def frameworks(macos: tuple[int, int] = (OLDEST_MACOS, 0)) -> Frameworks:
    """Simulated PyObjC modules for a release of macOS."""
    methods = execution.METHODS | arithmetic.METHODS | movement.METHODS | images.METHODS
    mac = bridge.Mac(macos, methods)
    device = mac.new("MTLDevice", name="simulator", maxBufferLength=2**33)
    return Frameworks(
        objc=SimpleNamespace(autorelease_pool=contextlib.nullcontext, error=_ObjectiveCError),
        foundation=execution.foundation(mac),
        # As over ssh, there is no default device.
        metal=mac.module(
            "Metal", MTLCreateSystemDefaultDevice=lambda: None, MTLCopyAllDevices=lambda: (device,)
        ),
        shaders=mac.module("MetalPerformanceShaders"),
        graph=mac.module("MetalPerformanceShadersGraph"),
    )
