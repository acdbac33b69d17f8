"""How a plugin describes its backend."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Availability:
    """What a backend can do on this machine.

    Attributes:
        native: The real engine can run here.
        stand_in: "simulator" or "emulator" if the runtime adapter has one that works here. Users
            reach it only with `simulate=True`.
        compiles: Lowering here gives all that a device needs.
        reason: What is missing, and how to get it.
    """

    native: bool = True
    stand_in: str | None = None
    compiles: bool = True
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """One way of quantizing that a backend has kernels for, which users ask for by name.

    Weights become symmetric integers, by default with a scale per output channel.

    Attributes:
        activations: An integer dtype for calibrated ranges, "dynamic" for `quantize_input` in the
            views of layers, or None for float.
        weight_bits: 8, 7 or 4. With 7, weights are int8 from -63 to 63, for kernels that add pairs
            of products in 16 bits.
        block: With 4 bits, matrices whose rows split into runs of this length have a scale per run,
            exact in bfloat16. Other weights keep 8 bits.
        symmetric_activations: Calibrated activations have the middle of their dtype as zero point.
        per_tensor_weights: A weight has 8 bits and one scale, not one for each output channel.
        shared_scales: The operands and the result of a concatenation or an addition have one scale.
        fixed_ranges: The results of sigmoid, softmax and tanh have those functions' whole range.
        integer_only: Every op between the inputs and the outputs is quantized, not only the layers.
    """

    activations: str | None = None
    weight_bits: int = 8
    block: int | None = None
    symmetric_activations: bool = False
    per_tensor_weights: bool = False
    shared_scales: bool = False
    fixed_ranges: bool = False
    integer_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One way of running a model on a backend, for `offramp.tune` to try.

    Attributes:
        options: Values for the backend's options. The others keep their defaults.
        scheme: A key of `Backend.schemes`, or None for float. Layers that the budget keeps in float
            run as `options` say.
        exact: It computes in float32 throughout. Only exact settings compete without a budget.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    scheme: str | None = None
    exact: bool = False


@dataclass(frozen=True)
class NoOptions:
    """The options of a backend that has none."""


@dataclass(frozen=True)
class Backend:
    """A backend's description. The core refuses nodes outside its limits before a visitor runs.

    It also refuses those with an empty tensor, unless only a dynamic size makes it so.

    Attributes:
        name: The name of its entry point.
        description: One line for `offramp backends`.
        options: A dataclass of bools, numbers, strings or None, each with a default. It may raise
            `ValueError` from `__post_init__`. Options are saved with the program.
        payload_version: The newest payload version that the plugin writes and reads.
        tolerance: How far one op may be from PyTorch, as a share of its largest output; or a
            function from the options to that.
        max_magnitude: The largest that the engine's floats hold, if less than their dtype's; or a
            function from the options to that. The core then gives the backend norms in a form that
            cannot overflow, and raises `EngineError` for an input or a result beyond the limit.
        priority: With `backends=None`, higher goes first.
        dtypes: The dtypes that the engine takes for values computed at run time. Beside such an
            operand, a constant (indices, say) may have any other. So may a quantized value.
        max_rank: The highest rank that it takes, if there is one.
        dynamic_shapes: Whether visitors and the adapter handle `Sym` sizes.
        propagates_nan: Whether NaN and infinities behave as in PyTorch. If not, the core raises
            `EngineError` for a NaN input, and the conformance kit leaves out the elements that
            depend on either.
        whole_graph: Whether it is also offered what `host` takes otherwise: masks, integer
            arithmetic on the inputs, and partitions that only move data. Or a function from the
            options to that.
        schemes: The values of `quantize=` that it takes, and what each means.
        verify: The default of `lower(verify=...)`.
        availability: Says quickly, and without importing torch, what works on this machine. If it
            takes an argument, that is the run options.
        run_options: A dataclass like `options`, for settings of the machine that runs a program,
            such as a device or a cache folder. They are never saved.
        settings: Gives the `Setting`s that `offramp.tune` should try on this machine, the most
            promising first. If it takes an argument, that is the run options. Without it, `tune`
            tries the default options, in float and with each scheme. The float one then counts as
            exact if `tolerance` is below 1e-3 and there is no `max_magnitude`.
        standby: With `backends=None`, it is used only if no backend without this runs natively.
            So installing it changes no default program. `tune` tries it all the same.
    """

    name: str
    _: KW_ONLY
    description: str = ""
    options: type = NoOptions
    payload_version: int = 1
    tolerance: float | Callable[[Any], float] = 1e-4
    max_magnitude: float | Callable[[Any], float | None] | None = None
    priority: int = 0
    dtypes: Collection[str] = ("float32",)
    max_rank: int | None = None
    dynamic_shapes: bool = False
    propagates_nan: bool = True
    whole_graph: bool | Callable[[Any], bool] = False
    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    verify: bool = False
    availability: Callable[..., Availability] = Availability
    run_options: type = NoOptions
    settings: Callable[..., Iterable[Setting]] | None = None
    standby: bool = False
