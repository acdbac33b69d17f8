"""A partition after linking: how it is serialized, and how it is run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from offramp._ir.executable import Compiled, Symbol
    from offramp._ir.subgraph import Subgraph
    from offramp._ir.values import Array, Value
    from offramp._ir.weights import Weights


class Serializer:
    """Turns a partition into a payload. This default writes the core's FlatBuffers op list.

    Override `serialize` to fuse operations before calling it, or to write a format of your own.

    Attributes:
        options: The backend's options.
        for_pte: Whether the payload is for ExecuTorch's runtime, through the plugin's `PteWriter`.
        symbols: The range and example of each dynamic size, by name.
    """

    for_pte: bool = False
    symbols: Mapping[str, Symbol] = MappingProxyType({})

    def __init__(self, options: Any) -> None:
        self.options = options

    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        """The payload. Put constants in `weights`, and keep the order of inputs and outputs."""
        from offramp._format import oplist

        return oplist.encode(graph, weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class Delegate:
    """A serialized partition.

    It may come from an edited file: check whatever a C library would trust.

    Attributes:
        payload: What the serializer returned.
        payload_version: The one that it was written with, and never newer than the backend's.
        weights: Holds what the serializer added, under the same numbers.
        options: The backend's options, as the program was lowered with them.
        inputs: The types of the arrays that a call gives, in order.
        outputs: The types of those that it must return.
        compiled: What `offramp_compile` made, if anything.
        symbols: The range and example of each dynamic size, by name.
    """

    payload: bytes
    payload_version: int
    weights: Weights
    options: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    compiled: Compiled | None = None
    symbols: Mapping[str, Symbol] = field(default_factory=dict)

    def graph(self) -> Subgraph:
        """Decode a payload that the default serializer wrote. Raises `FormatError`.

        Each value is written once, before it is read; constants have their full data; and the
        boundary has the types of `inputs` and `outputs`. Types and attributes of ops are unchecked.
        """
        from offramp._format import oplist

        return oplist.decode(self.payload, self.weights, self.inputs, self.outputs)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How a program is to run.

    Attributes:
        threads: How many the engine may use.
        simulate: Use the stand-in, since the user allows it and the engine is not here.
        shared: One dict for all of this backend's adapters in a program, for pools and caches.
            If they are `concurrent`, each replica of the program has its own.
        options: The backend's `run_options`, as the user gave them on this machine.
        common: One dict for this backend's adapters in every replica and copy of a program, for
            packed weights and compiled models. Fill it in `__init__`; what it holds must be
            thread-safe. It is dropped with the last copy, and a forked child gets a new one.
    """

    threads: int
    simulate: bool
    shared: dict[str, Any]
    options: Any = None
    common: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OpTime:
    """How long an engine spent on one of its operations.

    Attributes:
        type: The engine's name for it.
        origin: The `Op.origin` that it serves, or "".
        seconds: Its time in one run.
    """

    type: str
    origin: str
    seconds: float


class DeviceBuffer:
    """Memory of the engine's that holds one state. `RuntimeAdapter.allocate_state` makes it.

    Any of the backend's adapters in the program may get it, in any method.

    Attributes:
        in_place: Set it to True if `run_into` can take this buffer as an input and as an output of
            one call. That saves a second buffer, but a failed call then loses the state. Every
            operation of the partition that reads the input must still see the old contents.
        intact: With `in_place`, set it to True as `run_into` starts, and to False before the first
            write. A call that fails in between then keeps the state.
    """

    in_place: bool = False
    intact: bool = False

    def read(self) -> Array:
        """The contents, with the state's dtype and shape. The core copies them at once."""
        raise NotImplementedError

    def write(self, array: Array) -> None:
        """Replace the contents with a copy of `array`, which is like an input of `run`."""
        raise NotImplementedError

    def extremes(self) -> tuple[float, float] | None:
        """Optional. The smallest and the largest element, or NaN if any element is NaN.

        The check of `max_magnitude` and `propagates_nan` uses it. Without it, that check reads the
        whole buffer in each call.
        """
        return None

    def close(self) -> None:
        """Release the memory. It is called at most once, before the adapters are closed."""


class RuntimeAdapter:
    """Runs one partition. It is made before the first call, and again in a forked child.

    Adapters with the same `settings.shared` are never called at the same time. Raise
    `EngineError` when the engine fails, `FormatError` for an invalid payload, and `InputError` for
    inputs that PyTorch would reject too, such as an index out of range. Any other exception is
    reported as the plugin's bug.

    Attributes:
        delegate: The partition.
        settings: How it is to run.
        has_full_range: Set it to True if this adapter, such as a float32 simulator, is free of the
            backend's `max_magnitude` and propagates NaN. The core then checks no values.
        concurrent: Set it to True on the class to let calls of one program overlap. The core then
            makes a replica of the adapters for each overlapping call, one adapter at a time. The
            adapters of one partition get the same `delegate`, which can be a key in
            `settings.common`. They are closed in any order, while those of other copies run.
    """

    has_full_range: bool = False
    concurrent: ClassVar[bool] = False

    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        self.delegate = delegate
        self.settings = settings

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        """Compute the outputs, as arrays that no later call changes.

        `inputs` are C-contiguous and aligned, have the declared types, and must not be written to.
        `sizes` gives `evaluate` the value of each dynamic size.
        """
        raise NotImplementedError

    def run_into(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        """Optional, and called in place of `run`. Write every element of `outputs`.

        Each output is an uninitialized, C-contiguous array with its shape in this call. Do not use
        it after the call. An input or output that is state may be a `DeviceBuffer` instead.
        """
        raise NotImplementedError

    def allocate_state(self, name: str, value: Value) -> DeviceBuffer | None:
        """Optional, with `run_into`. An uninitialized buffer for a state of this type.

        The core asks for up to two for each state that only this backend reads and writes in a
        method. None declines, and the state then comes and goes as an array.
        """
        return None

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        """Optional. Run once more, and give the engine's time for each operation, in order."""
        return ()

    def close(self) -> None:
        """Release what the engine holds. It is called at most once, in the process that loaded."""
