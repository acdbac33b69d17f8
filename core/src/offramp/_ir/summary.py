"""What runs where, and why: the data of a plan, which is saved with its program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class PlanNode:
    """One operator call of the model.

    Attributes:
        name: Its name in the exported graph, which the pieces of a decomposed node share.
        op: Such as "aten.conv2d.default".
        module: The path of the module that calls it, such as "encoder.layer.0".
        source: The file and line of the call, such as "net.py:12".
        flops: An estimate of its work at the example sizes.
        package: The distribution whose visitor claimed it.
    """

    name: str
    op: str
    module: str
    source: str
    flops: int
    package: str


@dataclass(frozen=True)
class Crossing:
    """A tensor that enters or leaves a partition.

    Attributes:
        id: The same wherever the plan names this tensor.
        type: Its dtype and shape, as text for people.
        nbytes: Its size in the example call.
    """

    id: int
    type: str
    nbytes: int


@dataclass(frozen=True)
class Partition:
    """Nodes that run as one piece on one backend.

    Attributes:
        backend: The backend's name.
        nodes: In the order of execution.
        inputs: The tensors that it reads, weights apart.
        outputs: The tensors that it gives.
        method: The method that it belongs to.
        sizes: The dynamic sizes that its variant of the method has fixed, such as {"length": 32}.
        notes: Sentences about its compilation and accuracy.
    """

    backend: str
    nodes: tuple[PlanNode, ...]
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    notes: tuple[str, ...] = ()
    method: str = "forward"
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Refusal:
    """Why `backend` did not take `node`. The wording of `reason` is for people, and may change.

    Programs should test `kind`. Later releases may add kinds.

    | kind | meaning |
    |---|---|
    | no_visitor | the backend has no visitor for the op, or for one that it decomposes into |
    | unsupported | an argument, dtype, rank or size is outside the backend's limits |
    | excluded | the user sent the node to PyTorch |
    | placed | `place=` sent the node to a later backend |
    | data_dependent | a shape or a Python number is known only at run time |
    | not_worthwhile | the node is faster elsewhere |
    | ran_in_float | the backend runs this quantized node, but without an integer kernel |
    | engine_error | the vendor's compiler or engine failed on it |
    | wrong_result | `verify` found its result wrong |
    """

    node: PlanNode
    backend: str
    reason: str
    kind: str = "unsupported"


@dataclass(frozen=True)
class QuantizationReport:
    """What `quantize=` did.

    Attributes:
        scheme: The value of `quantize=`.
        layers: How many layers are quantized.
        float_layers: The nodes left in float: by a budget, the most sensitive first, and then
            by `keep_float` or `place`.
        error: The relative L2 error on the calibration data, if there was any.
        max_error: The budget, if there was one.
        score: What `metric` gave for the quantized model, if there was one.
        float_score: What `metric` gave for the float model.
        max_drop: How far `score` may be below `float_score`.
    """

    scheme: str
    layers: int
    float_layers: tuple[str, ...]
    error: float | None
    max_error: float | None
    # Each calibrated activation's node, scale and zero point, so that `check` can redo the work.
    _ranges: tuple[tuple[str, float, int], ...] = field(default=(), repr=False)
    score: float | None = None
    float_score: float | None = None
    max_drop: float | None = None
    # What else `check` needs to redo the work: named arrays in NumPy's .npz format, as base85.
    _adjustments: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One setting that `tune` considered. A figure that was not measured is None.

    | status | meaning |
    |---|---|
    | chosen | the program that `tune` returned |
    | tied | it holds the budget and is as fast, but is no more exact |
    | slower | a faster candidate holds the budget |
    | over_budget | its error or score misses the budget, or its results are not finite |
    | failed | it raised an error, or crashed its engine |
    | skipped | the time limit came first, or it does not apply to this model or machine |

    Attributes:
        backend: The first backend of its program.
        options: That backend's options, where they differ from the defaults.
        scheme: Its quantization scheme, if it has one.
        exact: Whether it computes in float32 throughout.
        status: One of the above. Later releases may add more.
        reason: More on the status, for people.
        seconds: The time of one call, or the sum for one call of each method and listed size.
        error: The relative L2 error against PyTorch, on the engine.
        score: What `metric` gave on the engine.
        nbytes: The size of its weights and payloads, which is nearly that of its file.
        float_layers: How many weights the budget kept in float, with a scheme.
    """

    backend: str
    options: Mapping[str, bool | int | float | str | None] = field(default_factory=dict, hash=False)
    scheme: str | None = None
    exact: bool = False
    status: str = "skipped"
    reason: str = ""
    seconds: float | None = None
    error: float | None = None
    score: float | None = None
    nbytes: int | None = None
    float_layers: int = 0

    @property
    def label(self) -> str:
        """Such as "acme:precision=bf16 int8". The part before the scheme is a `--backend`."""
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return self.backend + f":{options}" * bool(options) + f" {self.scheme}" * bool(self.scheme)


@dataclass(frozen=True, kw_only=True)
class TuningReport:
    """What `tune` measured.

    Attributes:
        candidates: In the order in which they were tried.
        cpu: The processor that the times are from.
        threads: How many threads the engines had.
        max_error: The budget, if there was one.
        max_drop: How far a score may be below `float_score`.
        float_score: What `metric` gave for the model in PyTorch.
    """

    candidates: tuple[Candidate, ...]
    cpu: str
    threads: int
    max_error: float | None = None
    max_drop: float | None = None
    float_score: float | None = None


@dataclass(frozen=True)
class ControlFlow:
    """A "cond", "while_loop", "map" or "scan". Its bodies are in the order of `Control.bodies`."""

    kind: str
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    bodies: tuple[Body, ...]


@dataclass(frozen=True)
class Body:
    """Steps that run in order. An int is a position in the plan's partitions."""

    steps: tuple[int | ControlFlow, ...]
    outputs: tuple[Crossing, ...]


@dataclass(frozen=True)
class Summary:
    """The data of a `Plan`."""

    partitions: tuple[Partition, ...]
    refusals: tuple[Refusal, ...]
    quantization: QuantizationReport | None = None
    # How the partitions nest, if there is control flow. It is derived from the blocks, not saved.
    flow: Body | None = field(default=None, repr=False, compare=False)
    # The variant that it is the plan of. The executable saves these.
    method: str = "forward"
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)
    # The summaries that this one joins, if it is of several variants. Their partitions are this
    # one's in order, and their flow has this one's numbers.
    parts: tuple[Summary, ...] = field(default=(), repr=False, compare=False)
    # It is about the whole program, and each variant has it.
    tuning: TuningReport | None = None

    @property
    def label(self) -> str:
        return variant_label(self.method, self.sizes)

    def variants(self) -> Iterator[tuple[range, Summary]]:
        """Each variant's summary, with the positions of its partitions."""
        start = 0
        for part in self.parts or (self,):
            yield range(start, start := start + len(part.partitions)), part

    def of_variant(self, method: str, sizes: Mapping[str, int]) -> Summary:
        """The summary with each partition marked as that variant's."""
        if method == "forward" and not sizes:
            return self
        marked = (replace(part, method=method, sizes=dict(sizes)) for part in self.partitions)
        return replace(self, partitions=tuple(marked), method=method, sizes=dict(sizes))


def size_label(sizes: Mapping[str, int]) -> str:
    """Such as "batch=1, length=32"."""
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def variant_label(method: str, sizes: Mapping[str, int]) -> str:
    """Such as "decode[length=32]"."""
    return f"{method}[{size_label(sizes)}]" if sizes else method
