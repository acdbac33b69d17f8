"""What runs where, and why: the data of a plan, which is saved with its program."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PlanNode:
    """One operator call of the model.

    `op` is like "aten.conv2d.default", `module` like "encoder.layer.0", and `source` is a file, a
    line number and that line. `flops` estimates its work at the example sizes. `package` is the
    distribution whose visitor claimed it.
    """

    name: str
    op: str
    module: str
    source: str
    flops: int
    package: str


@dataclass(frozen=True)
class Crossing:
    """A tensor that enters or leaves a partition. `nbytes` is its size in the example call."""

    id: int
    type: str
    nbytes: int


@dataclass(frozen=True)
class Partition:
    """Nodes that run as one piece on one backend. `notes` tell of compilation and accuracy."""

    backend: str
    nodes: tuple[PlanNode, ...]
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refusal:
    """Why a backend did not take a node."""

    node: PlanNode
    backend: str
    reason: str


@dataclass(frozen=True)
class QuantizationReport:
    """What `quantize=` did.

    `layers` counts the quantized ones. `float_layers` names the nodes that `max_error` kept in
    float, the most sensitive first. `error` is the relative L2 error on the calibration data.
    """

    scheme: str
    layers: int
    float_layers: tuple[str, ...]
    error: float | None
    max_error: float | None
    # Each calibrated activation's node, scale and zero point, so that `check` can redo the work.
    _ranges: tuple[tuple[str, float, int], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Summary:
    partitions: tuple[Partition, ...]
    refusals: tuple[Refusal, ...]
    quantization: QuantizationReport | None = None
