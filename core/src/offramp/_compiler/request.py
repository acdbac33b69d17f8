"""The user's arguments to `partition`, `lower`, `tune` and `to_pte`, checked and made a plan."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.exclusions import Exclusions, ModuleSelector
from offramp._compiler.importer.methods import import_methods
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.training import warn_of_training
from offramp._compiler.importer.weights import WeightChecksums
from offramp._compiler.options import Options
from offramp._compiler.pipeline import Planned, plan_program
from offramp._compiler.targets import (
    HOST_TARGET,
    TORCH_TARGET,
    Backends,
    Target,
    names_a_builtin,
    vendor_targets,
)
from offramp._compiler.variants import checked_sizes
from offramp._errors import OfframpError
from offramp._example import Example
from offramp._warn import warn


def forward_example(args: Any, kwargs: Any, dynamic_shapes: Any) -> Example | None:
    if args is None and kwargs is None and dynamic_shapes is None:
        return None
    return Example(args, kwargs, dynamic_shapes=dynamic_shapes)


@dataclass(frozen=True, kw_only=True)
class Request:
    """`offramp.partition` describes the fields. They are as the user gave them."""

    model: Any
    forward: Example | None = None
    methods: Mapping[str, Example] | None = None
    backends: Backends = None
    sizes: Any = None
    exclude_ops: Iterable[Any] = ()
    exclude_modules: Iterable[Any] = ()
    place: Any = None
    fallback: bool = True
    quantize: str | None = None
    calibration: Iterable[Any] | None = None
    keep_float: Iterable[Any] | None = None
    max_error: float | None = None
    metric: Callable[[Any], float] | None = None
    max_drop: float | None = None

    def plan(
        self, vendors: Sequence[Target] | None = None, watch_weights: bool = False
    ) -> tuple[Planned, WeightChecksums]:
        """Import and partition the model. `vendors` replace the targets that `backends` names.

        With `watch_weights`, the checksums notice a later write to the model.
        """
        targets = vendor_targets(self.backends) if vendors is None else vendors
        models, options = self.imported(targets, Options.check_quantization)
        weights = {value: name for model in models for name, value in model.weights.items()}
        return plan_program(models, options), WeightChecksums(weights if watch_weights else {})

    def imported(
        self, vendors: Sequence[Target], check: Callable[[Options], None]
    ) -> tuple[list[Model], Options]:
        """`check` sees the options before the export, which is slow."""
        excluded = Exclusions(self.exclude_ops, self.exclude_modules, self.model)
        options = self._options(vendors, excluded)
        check(options)
        models = import_methods(self.model, self.forward, self.methods)
        nodes = [node for model in models for node in model.graph.walk()]
        for message in excluded.unmatched(nodes):
            warn(message)
        for selector in (options.keep_float, *(selector for selector, _ in options.place)):
            for message in selector.unmatched(nodes) if selector else ():
                raise OfframpError(message)
        self._warn_of_training()
        if self.sizes is not None:
            options = dataclasses.replace(options, sizes=checked_sizes(self.sizes, models))
        return models, options

    def _options(self, vendors: Sequence[Target], excluded: Exclusions) -> Options:
        keep_float = None
        if self.keep_float is not None:
            keep_float = ModuleSelector("keep_float", self.keep_float, self.model)
        return Options(
            vendors=vendors,
            excluded=excluded,
            builtins_requested=not vendors or names_a_builtin(self.backends),
            place=self._placements(vendors),
            fallback=self.fallback,
            quantize=self.quantize,
            calibration=self.calibration,
            keep_float=keep_float,
            max_error=self.max_error,
            metric=self.metric,
            max_drop=self.max_drop,
        )

    def _placements(self, vendors: Sequence[Target]) -> list[tuple[ModuleSelector, Target]]:
        if not isinstance(self.place, Mapping | None):
            raise OfframpError('place takes a dict from modules to backends: {"head": "torch"}')
        targets = {target.name: target for target in (*vendors, HOST_TARGET, TORCH_TARGET)}
        placements = []
        for key, backend in (self.place or {}).items():
            name = getattr(backend, "name", backend)
            if not isinstance(name, str) or name not in targets:
                raise OfframpError(
                    f"place: {name!r} is not among the backends, which are {', '.join(targets)}. "
                    "List it in backends= too"
                )
            keys = list(key) if isinstance(key, tuple) else [key]
            placements.append((ModuleSelector("place", keys, self.model), targets[name]))
        return placements

    def _warn_of_training(self) -> None:
        """`export` warns of other modules by their mode."""
        for source in self.model.values() if isinstance(self.model, Mapping) else [self.model]:
            if isinstance(source, ExportedProgram):
                warn_of_training(source.graph_module)
            elif isinstance(source, torch.fx.GraphModule):
                warn_of_training(source)
