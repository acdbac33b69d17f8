"""What the user asked for, as one object that every stage reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offramp._compiler.exclusions import Excluded, ModuleSelector, nothing_excluded
from offramp._compiler.targets import Target
from offramp._errors import OfframpError, Refused
from offramp._ir.graph import Node


@dataclass(frozen=True, kw_only=True)
class Options:
    """`offramp.partition` describes the fields that it has arguments for."""

    # The vendors' backends, in the user's order. `host` and `torch` follow them.
    vendors: Sequence[Target]
    excluded: Excluded = nothing_excluded
    # The user listed `host` or `torch`, and so accepts a variant that no vendor's backend takes.
    builtins_requested: bool = False
    # Modules that must run on one backend. The last entry that selects a node counts.
    place: Sequence[tuple[ModuleSelector, Target]] = ()
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fallback: bool = True
    quantize: str | None = None
    calibration: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None
    keep_float: ModuleSelector | None = None
    max_error: float | None = None
    metric: Callable[[Any], float] | None = None
    max_drop: float | None = None
    # Nodes that a backend failed to compile or got wrong, by the node's name and the backend's.
    vetoes: Mapping[tuple[str, str], Refused] = field(default_factory=dict)

    def placed_on(self, node: Node) -> Target | None:
        return next((target for selects, target in reversed(self.place) if selects(node)), None)

    def placement_groups(self) -> list[Callable[[Node], bool]]:
        """For each backend that `place` may give a node, whether it does. Empty without `place`."""
        first = self.vendors[0].name if self.vendors else None

        def group(name: str | None) -> Callable[[Node], bool]:
            return lambda node: getattr(self.placed_on(node), "name", first) == name

        names = dict.fromkeys([first, *(target.name for _, target in self.place)])
        return list(map(group, names)) if self.place else []

    def check_budget(self) -> None:
        if (self.metric is None) != (self.max_drop is None) or not callable(self.metric or abs):
            raise OfframpError(
                "metric and max_drop go together: metric(run) scores something that is called "
                "like the model, and max_drop is how much lower the score may get"
            )
        if self.max_drop is not None and not (
            isinstance(self.max_drop, int | float) and self.max_drop >= 0
        ):
            raise OfframpError(f"max_drop must be a number from 0 up, not {self.max_drop!r}")
        budget = self.max_error
        if budget is not None and (type(budget) not in (int, float) or not budget > 0):
            raise OfframpError(f"max_error must be a positive number, such as 0.02, not {budget!r}")

    def check_quantization(self) -> None:
        self.check_budget()
        if self.quantize is None:
            for name in ("calibration", "max_error", "keep_float", "metric"):
                if getattr(self, name) is not None:
                    raise OfframpError(f'{name} needs a scheme: add quantize="int8"')
            return
        if not self.vendors:
            raise OfframpError(
                f"quantize={self.quantize!r} needs a vendor's backend; install one and list it"
            )
        first = self.vendors[0]
        schemes = first.plugin.backend.schemes
        if not isinstance(self.quantize, str) or self.quantize not in schemes:
            offer = f"it takes {', '.join(map(repr, schemes))}" if schemes else "it takes none"
            raise OfframpError(
                f"backend {first.name!r} has no quantization scheme {self.quantize!r}; {offer}"
            )
