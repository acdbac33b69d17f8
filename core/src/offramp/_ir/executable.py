"""A lowered program as data: what lowering makes, the file holds and the runtime runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from offramp._ir.dims import Dim, Sym
from offramp._ir.summary import Summary, size_label
from offramp._ir.values import Value
from offramp._ir.weights import Weights

FORWARD = "forward"


@dataclass(frozen=True)
class Tree:
    """The structure of arguments or results.

    | kind | meaning |
    |---|---|
    | leaf | the next of the flat values |
    | literal | `literal` itself: None, a bool, an int, a float or a string |
    | tuple, list | `children`; a tuple's `name` may be "torch.Size" |
    | dict | `children` under `keys` (strings or ints); `name` may be "collections.OrderedDict" |
    | namedtuple | the class `name`, with the fields `keys` |
    | object | a class registered with PyTorch's pytree as `name`, such as a `ModelOutput`, |
    |        | with the fields `keys`; `literal` is its pytree context as JSON, or None |

    A literal with a `name` is an enum member. See `_runtime/fixed.py`.
    """

    kind: str
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    name: str = ""
    literal: Any = None


@dataclass(frozen=True)
class Symbol:
    """A dynamic size of a method. It is solved from the input shapes of each call.

    Attributes:
        name: The name of the user's `Dim`, or else PyTorch's own, such as "s21".
        minimum: The smallest size that a call may have.
        maximum: The largest, or None if there is no limit.
        example: Its size in the example inputs, or None if the file does not hold it.
    """

    name: str
    minimum: int = 0
    maximum: int | None = None
    example: int | None = None


# From the weakest to the strictest.
LAYOUT_KINDS = ("order", "strides", "offset")


@dataclass(frozen=True)
class Layout:
    """What the input at a flat position must share with the example, and why.

    | kind | must match, on the axes that are longer than 1 |
    |---|---|
    | order | the order of `strides`, which count elements |
    | strides | `strides` |
    | offset | `strides`, and the storage offset `offset` |
    """

    position: int
    kind: str
    strides: tuple[Dim, ...]
    offset: int = 0
    reason: str = ""


@dataclass(frozen=True)
class Signature:
    """How a call maps to the flat values of the main block.

    The block's inputs are the leaves of `arguments`, then the state. Its outputs are the leaves
    of `results`, then the new contents of the mutated inputs, then the new state.
    """

    # A dict tree, from each parameter's name to what the export was given for it.
    arguments: Tree
    # The names that positional arguments bind to, in order. Some may be absent from `arguments`.
    positional: tuple[str, ...]
    results: Tree
    # Positions among the flat inputs.
    mutated: tuple[int, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    # Conditions that the export assumed. Each must evaluate to non-zero.
    guards: tuple[Sym, ...] = ()
    # For an input that is a dynamic Python int: its flat position, and the symbol that it binds.
    integers: tuple[tuple[int, str], ...] = ()
    # For each of the first guards: what goes wrong in a call that fails it.
    reasons: tuple[str, ...] = ()
    layouts: tuple[Layout, ...] = ()
    # Pairs of flat positions that the export was given one tensor for. They must be equal.
    repeats: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """What a vendor's compiler made of a payload.

    Attributes:
        data: The bytes to save.
        info: Whatever the plugin wants to know when it loads them, such as SDK versions.
    """

    data: bytes
    info: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Step:
    """One partition. Its inputs are never constants."""

    backend: str
    # The distribution that provides the backend, to name it when it is missing.
    package: str
    options: Mapping[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    payload: bytes
    payload_version: int
    # Its position in the summary's partitions.
    partition: int
    compiled: Compiled | None = None
    # The positions of attention masks and masked scores in its inputs followed by its outputs.
    # Their very negative elements pass the range check. None means unknown: any value may be one.
    masks: tuple[int, ...] | None = None
    # Those of the signature.
    symbols: tuple[Symbol, ...] = ()


@dataclass(frozen=True, eq=False)
class Control:
    """Control flow. Inputs may be constants or repeat.

    | kind | inputs | bodies |
    |---|---|---|
    | cond | predicate, operands | if true, if false: each takes the operands |
    | while_loop | carried values, others | condition, body (gives the carried): each takes all |
    | map | `carried` values, `count` tensors to map over axis 0, others | one |

    A map's body gives the next carried values, then results that are stacked. So it is also a scan.
    """

    kind: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    bodies: tuple[Block, ...]
    count: int = 0
    carried: int = 0


@dataclass(frozen=True, eq=False)
class Block:
    """Steps in order. An output may be an input or a constant, and may repeat.

    Arrays have `storage_dtype(value.dtype)`; a value of one of `SCALAR_DTYPES` is a Python number.
    A size may name a symbol that the signature lacks: it then depends on data, and only `torch`
    steps and control flow touch the value.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    steps: tuple[Step | Control, ...]

    def partitions(self) -> Iterator[Step]:
        """Every partition, those inside control flow included."""
        for step in self.steps:
            if isinstance(step, Step):
                yield step
            else:
                for body in step.bodies:
                    yield from body.partitions()


@dataclass(frozen=True, eq=False)
class Executable:
    """One variant of one method: its signature, steps, state, weights and plan.

    A program is a list of these. They have one `weights`, and share state by name.
    """

    signature: Signature
    main: Block
    # The initial state, as constants, by buffer name.
    state: Mapping[str, Value]
    weights: Weights
    summary: Summary
    method: str = FORWARD
    # The dynamic sizes that this variant has fixed.
    sizes: Mapping[str, int] = field(default_factory=dict)

    @property
    def size_label(self) -> str:
        return size_label(self.sizes)

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The main block's inputs that the caller passes."""
        return self.main.inputs[: len(self.main.inputs) - len(self.state)]

    @property
    def state_inputs(self) -> dict[str, Value]:
        """The main block's input for each buffer, by name."""
        return dict(zip(self.state, self.main.inputs[len(self.arguments) :], strict=True))

    @property
    def results(self) -> tuple[Value, ...]:
        """The main block's outputs that the caller receives."""
        updates = len(self.signature.mutated) + len(self.state)
        return self.main.outputs[: len(self.main.outputs) - updates]
