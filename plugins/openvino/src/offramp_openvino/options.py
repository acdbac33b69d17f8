"""The backend's options."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OpenVinoOptions:
    """The options of `offramp.backend("openvino", ...)`.

    Attributes:
        precision: The float type that the engine computes in. Files hold float32 weights.
    """

    precision: Literal["float32", "bfloat16", "float16"] = "float32"


@dataclass(frozen=True)
class OpenVinoRunOptions:
    """The run options.

    Attributes:
        device: "CPU", "GPU" or "NPU", with a number if there are several, as in "GPU.1".
        cache: A folder in which OpenVINO keeps compiled partitions for later processes.
    """

    device: str = "CPU"
    cache: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"CPU|[GN]PU(\.\d+)?", self.device):
            raise ValueError(f"device must be CPU, GPU, NPU or such as GPU.1, not {self.device!r}")
