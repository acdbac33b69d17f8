"""What `offramp.backend("enn", ...)` takes."""

from dataclasses import dataclass

from offramp_enn import binding

# Exynos 2500 and Exynos 2600, with the numbers that Samsung's compiler knows them by.
CHIPSETS = {"E9955": 9955, "E9965": 9965}


@dataclass(frozen=True)
class EnnOptions:
    """The options of the `enn` backend.

    Attributes:
        chipset: The chip to compile for: "E9955" (Exynos 2500) or "E9965" (Exynos 2600).
        compile_timeout: The seconds that Samsung's compiler may take over one partition.
        simulate_fp16: Have the simulator round every float tensor to half precision, which
            estimates the NPU's accuracy. It changes nothing on a device.
    """

    chipset: str = "E9955"
    compile_timeout: float = 1800.0
    simulate_fp16: bool = False

    def __post_init__(self) -> None:
        if self.chipset not in CHIPSETS:
            raise ValueError(
                f"chipset={self.chipset!r}: choose 'E9955' (Exynos 2500) or 'E9965' (Exynos 2600)"
            )
        if not 0 < self.compile_timeout <= 86400:
            raise ValueError(
                f"compile_timeout={self.compile_timeout!r}: give seconds, above 0 and up to a day"
            )


def tolerance(options: EnnOptions) -> float:
    """The NPU computes in half precision, and the simulator by default in float32."""
    return 1e-4 if binding.missing() and not options.simulate_fp16 else 1e-2
