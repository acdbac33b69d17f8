"""The backend's options."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class MpsOptions:
    """The options of `offramp.backend("mps", ...)`.

    Attributes:
        fp16: Run convolutions and matmuls in float16, with float16 weights.
        package_platform: The system that `export_native` writes packages for.
    """

    fp16: bool = False
    package_platform: Literal["macOS", "iOS"] = "macOS"
