"""The backend's options."""

from dataclasses import dataclass
from typing import NamedTuple

from offramp_qnn import installation
from offramp_qnn.socs import soc_name, soc_number


class PerformanceMode(NamedTuple):
    """The voltage of the NPU's core and bus, and how soon it wakes. Polling keeps a CPU busy."""

    voltage_corner: int
    scales_down: bool
    wake_microseconds: int
    polling_microseconds: int = 0


# These have the same names and settings in Qualcomm's ONNX Runtime provider. "system" is no vote.
PERFORMANCE_MODES = {
    "burst": PerformanceMode(0xA0, False, 40, polling_microseconds=9999),
    "high_performance": PerformanceMode(0x80, False, 100),
    "balanced": PerformanceMode(0x70, True, 1000),
    "power_saver": PerformanceMode(0x40, True, 1000),
    "system": None,
}
_DEFAULT_SOC = "SM8650"
_LONGEST_TIMEOUT = 86_400


@dataclass(frozen=True)
class QnnOptions:
    """`soc` is the chip to compile for. `timeout` is the seconds that one call to QNN may take.

    "auto" becomes this machine's chip, or SM8650 if it has no NPU.
    """

    soc: str = "auto"
    timeout: float = 600.0

    def __post_init__(self) -> None:
        if self.soc == "auto":
            object.__setattr__(self, "soc", installation.local_soc() or _DEFAULT_SOC)
        object.__setattr__(self, "soc", soc_name(soc_number(self.soc)))
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(
                f"timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds, "
                f"not {self.timeout}"
            )


@dataclass(frozen=True)
class QnnRunOptions:
    """`cache` is a folder that keeps the context binaries that must be compiled at load time.

    `performance` is the clock speed that the NPU is asked for while the program runs.
    """

    cache: str | None = None
    performance: str = "burst"

    def __post_init__(self) -> None:
        if self.performance not in PERFORMANCE_MODES:
            modes = ", ".join(PERFORMANCE_MODES)
            raise ValueError(f"performance must be one of {modes}, not {self.performance!r}")
        if self.cache is not None and (not self.cache or "\0" in self.cache):
            raise ValueError(f"cache must be the path of a folder, or None, not {self.cache!r}")
