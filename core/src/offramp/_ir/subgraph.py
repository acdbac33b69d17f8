"""What visitors record and serializers receive: operations in a vendor's own vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from offramp._ir.values import Value


@dataclass(frozen=True, eq=False)
class Op:
    """One vendor operation.

    An attribute is None, a bool, an int, a float, a string, a `Sym`, or a tuple of those.
    `origin` is the name of the plan's node that the operation came from.
    """

    type: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""


@dataclass(frozen=True, eq=False)
class Subgraph:
    """One partition, with its operations in the order of execution.

    Inputs are distinct, used and not constant. Outputs are distinct and each is written by an
    operation; later operations may read them. Constants appear only as operands.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    ops: tuple[Op, ...]
