"""What the user asked for, as one object that every stage reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offramp._compiler.exclusions import Excluded, nothing_excluded
from offramp._compiler.targets import Target
from offramp._errors import OfframpError, Refused


@dataclass(frozen=True, kw_only=True)
class Options:
    """`offramp.partition` describes the fields that it has arguments for."""

    # The vendors' backends, in the user's order. `host` and `torch` follow them.
    vendors: Sequence[Target]
    excluded: Excluded = nothing_excluded
    fallback: bool = True
    quantize: str | None = None
    calibration: Iterable[Any] | None = None
    max_error: float | None = None
    # Nodes that a backend failed to compile or got wrong, by the node's name and the backend's.
    vetoes: Mapping[tuple[str, str], Refused] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.quantize is None:
            if self.calibration is not None or self.max_error is not None:
                raise OfframpError('calibration and max_error need a scheme: add quantize="int8"')
            return
        if not self.vendors:
            raise OfframpError(
                f"quantize={self.quantize!r} needs a vendor's backend; install one and list it"
            )
        first, budget = self.vendors[0], self.max_error
        schemes = first.plugin.backend.schemes
        if not isinstance(self.quantize, str) or self.quantize not in schemes:
            offer = f"it takes {', '.join(map(repr, schemes))}" if schemes else "it takes none"
            raise OfframpError(
                f"backend {first.name!r} has no quantization scheme {self.quantize!r}; {offer}"
            )
        if budget is not None and (type(budget) not in (int, float) or not budget > 0):
            raise OfframpError(f"max_error must be a positive number, such as 0.02, not {budget!r}")
