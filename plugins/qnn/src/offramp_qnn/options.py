"""The backend's options, and the chips that it compiles for."""

from dataclasses import dataclass

# QNN's number for each chip whose NPU computes in fp16.
SOCS = {
    "SA8295": 39,
    "SM8450": 36,
    "SM8475": 42,
    "SM8550": 43,
    "SM8650": 57,
    "SM8750": 69,
    "SM8850": 87,
}
_LONGEST_TIMEOUT = 86_400


@dataclass(frozen=True)
class QnnOptions:
    """`soc` is the chip to compile for. `timeout` is the seconds that one call to QNN may take."""

    soc: str = "SM8650"
    timeout: float = 600.0

    def __post_init__(self) -> None:
        if self.soc not in SOCS:
            raise ValueError(f"unknown soc {self.soc!r}; the known ones are {', '.join(SOCS)}")
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(
                f"timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds, "
                f"not {self.timeout}"
            )


@dataclass(frozen=True)
class QnnRunOptions:
    """`cache` is a folder that keeps the context binaries that must be compiled at load time."""

    cache: str | None = None

    def __post_init__(self) -> None:
        if self.cache is not None and (not self.cache or "\0" in self.cache):
            raise ValueError(f"cache must be the path of a folder, or None, not {self.cache!r}")
