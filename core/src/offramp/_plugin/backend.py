"""How a plugin describes its backend."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True, kw_only=True)
class Availability:
    """What a backend can do on this machine.

    `native`: the real engine can run here. `stand_in` is "simulator" or "emulator" if the runtime
    adapter has one that works here; users reach it only with `simulate=True`. `compiles`: lowering
    gives all that a device needs. `reason` says what is missing, and how to get it.
    """

    native: bool = True
    stand_in: str | None = None
    compiles: bool = True
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """One way of quantizing that a backend has kernels for, which users ask for by name.

    Weights become symmetric int8 with a scale per output channel. With `weight_bits=4`, matrices
    whose rows split into runs of `block` have a scale per run instead, exact in bfloat16.
    `activations` is an integer dtype for calibrated ranges, "dynamic", or None for float.
    """

    activations: str | None = None
    weight_bits: int = 8
    block: int | None = None


@dataclass(frozen=True)
class NoOptions:
    """The options of a backend that has none."""


@dataclass(frozen=True)
class Backend:
    """A backend's description. The core refuses nodes outside its limits before a visitor runs.

    Attributes:
        name: The name of its entry point.
        description: One line for `offramp backends`.
        options: A dataclass of bools, numbers, strings or None, each with a default. It may raise
            `ValueError` from `__post_init__`. Options are saved with the program.
        payload_version: The newest payload version that the plugin writes and reads.
        tolerance: How far one op may be from PyTorch, as a share of its largest output; or a
            function from the options to that.
        largest: The largest magnitude that the engine's floats hold, if less than their dtype's;
            or a function from the options to that. `verify` names the node that exceeds it.
        priority: With `backends=None`, higher goes first.
        dtypes: The dtypes that the engine takes for values computed at run time.
        max_rank: The highest rank that it takes, if there is one.
        dynamic_shapes: Whether visitors and the adapter handle `Sym` sizes.
        propagates_nan: Whether NaN and infinities behave as in PyTorch. If not, comparisons with
            PyTorch leave out the calls that hold them.
        schemes: The values of `quantize=` that it takes, and what each means.
        verify: The default of `lower(verify=...)`.
        availability: Says quickly, and without importing torch, what works on this machine.
    """

    name: str
    _: KW_ONLY
    description: str = ""
    options: type = NoOptions
    payload_version: int = 1
    tolerance: float | Callable[..., float] = 1e-4
    largest: float | Callable[..., float | None] | None = None
    priority: int = 0
    dtypes: Collection[str] = ("float32",)
    max_rank: int | None = None
    dynamic_shapes: bool = False
    propagates_nan: bool = True
    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    verify: bool = False
    availability: Callable[[], Availability] = Availability
