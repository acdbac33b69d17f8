"""The tables of the `.fbs` files beside this one, which say what each field means.

Released files must stay readable: only ever add a field at the end of a table, with a default.
"""

from typing import NamedTuple

LARGEST = (1 << 63) - 1

# common.fbs


class Literal(NamedTuple):
    kind: str
    integers: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()
    texts: tuple[str, ...] = ()
    items: "tuple[Literal, ...]" = ()


class Attribute(NamedTuple):
    name: str
    value: Literal


class Quantization(NamedTuple):
    scale: "Value"
    zero_point: "Value"
    bits: int = 8
    minimum: int | None = None
    maximum: int | None = None


class Value(NamedTuple):
    dtype: str
    sizes: tuple[int, ...] = ()
    expressions: tuple[str, ...] = ()
    weight: int = -1
    quantization: Quantization | None = None


# oplist.fbs


class Op(NamedTuple):
    type: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    attributes: tuple[Attribute, ...] = ()
    origin: str = ""


class OpList(NamedTuple):
    values: tuple[Value, ...] = ()
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    ops: tuple[Op, ...] = ()


# program.fbs


class Extent(NamedTuple):
    offset: int = 0
    size: int = 0
    checksum: int = 0
    narrowed: str = ""


class Tree(NamedTuple):
    kind: str
    children: "tuple[Tree, ...]" = ()
    keys: tuple[Literal, ...] = ()
    name: str = ""
    literal: Literal | None = None


class Symbol(NamedTuple):
    name: str
    minimum: int = 0
    maximum: int = -1
    example: int = -1


class Integer(NamedTuple):
    symbol: str
    position: int = 0


class Layout(NamedTuple):
    kind: str
    position: int = 0
    strides: tuple[str, ...] = ()
    offset: int = 0
    reason: str = ""


class Repeat(NamedTuple):
    first: int = 0
    second: int = 0


class Signature(NamedTuple):
    arguments: Tree
    results: Tree
    positional: tuple[str, ...] = ()
    mutated: tuple[int, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    guards: tuple[str, ...] = ()
    integers: tuple[Integer, ...] = ()
    reasons: tuple[str, ...] = ()
    layouts: tuple[Layout, ...] = ()
    repeats: tuple[Repeat, ...] = ()


class Masks(NamedTuple):
    positions: tuple[int, ...] = ()


class Delegate(NamedTuple):
    backend: str
    package: str = ""
    options: tuple[Attribute, ...] = ()
    payload: int = 0
    payload_version: int = 0
    partition: int = 0
    compiled: int = -1
    compiled_info: tuple[Attribute, ...] = ()
    masks: Masks | None = None


class Control(NamedTuple):
    kind: str
    bodies: "tuple[Block, ...]" = ()
    mapped: int = 0
    carried: int = 0


class Step(NamedTuple):
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    delegate: Delegate | None = None
    control: Control | None = None


class Block(NamedTuple):
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()


class State(NamedTuple):
    name: str
    value: int = 0


class PlanNode(NamedTuple):
    name: str = ""
    op: str = ""
    module: str = ""
    source: str = ""
    flops: int = 0
    package: str = ""


class Crossing(NamedTuple):
    id: int = 0
    type: str = ""
    nbytes: int = 0


class Partition(NamedTuple):
    backend: str
    nodes: tuple[int, ...] = ()
    inputs: tuple[Crossing, ...] = ()
    outputs: tuple[Crossing, ...] = ()
    notes: tuple[str, ...] = ()


class Refusal(NamedTuple):
    node: int = 0
    backend: str = ""
    reason: str = ""
    kind: str = ""


class Activation(NamedTuple):
    node: str
    scale: float = 0.0
    zero_point: int = 0


class QuantizationReport(NamedTuple):
    scheme: str
    layers: int = 0
    float_layers: tuple[str, ...] = ()
    error: float | None = None
    max_error: float | None = None
    activations: tuple[Activation, ...] = ()
    score: float | None = None
    float_score: float | None = None
    max_drop: float | None = None
    adjustments: str = ""


class Candidate(NamedTuple):
    backend: str
    status: str
    options: str = ""
    scheme: str = ""
    exact: int = 0
    reason: str = ""
    seconds: float | None = None
    error: float | None = None
    score: float | None = None
    nbytes: int | None = None
    float_layers: int = 0


class TuningReport(NamedTuple):
    candidates: tuple[Candidate, ...] = ()
    cpu: str = ""
    threads: int = 0
    max_error: float | None = None
    max_drop: float | None = None
    float_score: float | None = None


class Summary(NamedTuple):
    nodes: tuple[PlanNode, ...] = ()
    partitions: tuple[Partition, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    quantization: QuantizationReport | None = None
    tuning: TuningReport | None = None


class FixedSize(NamedTuple):
    name: str
    size: int = 0


class Variant(NamedTuple):
    method: str
    signature: Signature
    main: Block
    summary: Summary
    state: tuple[State, ...] = ()
    sizes: tuple[FixedSize, ...] = ()


class Header(NamedTuple):
    """What `Program` starts with in every version of the format."""

    version: int


class Program(NamedTuple):
    version: int
    signature: Signature
    main: Block
    summary: Summary
    values: tuple[Value, ...] = ()
    state: tuple[State, ...] = ()
    weights: tuple[Extent, ...] = ()
    blobs: tuple[Extent, ...] = ()
    method: str = ""
    sizes: tuple[FixedSize, ...] = ()
    variants: tuple[Variant, ...] = ()
    metadata: str = ""
