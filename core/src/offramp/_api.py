"""`partition` and `lower`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.exclusions import Exclusions
from offramp._compiler.importer.entry import import_model
from offramp._compiler.importer.training import warn_of_training
from offramp._compiler.importer.weights import WeightChecksums
from offramp._compiler.options import Options
from offramp._compiler.pipeline import Partitioned, build_program, plan_model
from offramp._compiler.targets import Backends, vendor_targets
from offramp._program import Plan, Program
from offramp._runtime.steps import check_threads


def partition(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Backends = None,
    dynamic_shapes: Any = None,
    exclude_ops: Iterable[Any] = (),
    exclude_modules: Iterable[Any] = (),
    fallback: bool = True,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
) -> Plan:
    """Decide what runs where. This needs no engine and no vendor's SDK.

    Args:
        model: A module in eval mode, or an exported program, which needs no example inputs.
        args: Example positional inputs.
        kwargs: Example keyword inputs.
        backends: Names, or results of `backend()`, tried in order for each node. None means all
            that run natively here. `host` and `torch` always follow.
        dynamic_shapes: As for `torch.export.export`.
        exclude_ops: Ops to run in PyTorch, such as "aten.gelu" or `torch.ops.aten.add.Tensor`.
        exclude_modules: Modules to run in PyTorch: paths (`*` is a wildcard), classes or objects.
        fallback: If False, any `torch` partition is an error.
        quantize: One of the first backend's schemes, such as "int8", "int8-dynamic" or "int4".
        calibration: Argument tuples of real inputs. Static schemes and `max_error` need them.
        max_error: A budget for the outputs' relative L2 error against float, on the calibration
            data. The most sensitive layers stay in float until it holds.
    """
    options = Options(
        vendors=vendor_targets(backends),
        excluded=Exclusions(exclude_ops, exclude_modules, model),
        fallback=fallback,
        quantize=quantize,
        calibration=calibration,
        max_error=max_error,
    )
    plan = plan_for(model, args, kwargs, dynamic_shapes, options)
    return Plan(plan.summary(), plan, WeightChecksums(plan.model.weights))


def lower(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Backends = None,
    dynamic_shapes: Any = None,
    exclude_ops: Iterable[Any] = (),
    exclude_modules: Iterable[Any] = (),
    fallback: bool = True,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
    threads: int | None = None,
    simulate: bool = False,
    verify: bool | None = None,
) -> Program:
    """Turn a model into a program that is called like it.

    This is `partition` and then `Plan.lower`, which describe the arguments.
    """
    check_threads(threads)
    options = Options(
        vendors=vendor_targets(backends),
        excluded=Exclusions(exclude_ops, exclude_modules, model),
        fallback=fallback,
        quantize=quantize,
        calibration=calibration,
        max_error=max_error,
    )
    _, executable = build_program(plan_for(model, args, kwargs, dynamic_shapes, options), verify)
    return Program(executable, threads=threads, simulate=simulate)


def plan_for(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    options: Options,
) -> Partitioned:
    """Import and partition a user's model, and warn of likely mistakes."""
    imported = import_model(model, args, kwargs, dynamic_shapes)
    if isinstance(options.excluded, Exclusions):
        options.excluded.warn_of_unused(imported.graph)
    # `export` warns of other modules by their mode.
    if isinstance(model, ExportedProgram | torch.fx.GraphModule):
        warn_of_training(model.graph_module if isinstance(model, ExportedProgram) else model)
    return plan_model(imported, options)
