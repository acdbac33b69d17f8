"""`partition` and `lower`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from offramp._errors import OfframpError
from offramp._frontend.batch_norm import fold_batch_norms
from offramp._frontend.export import export, positional_names, require_no_lost_data
from offramp._frontend.fusions import fuse_layers
from offramp._frontend.model import Model, import_program
from offramp._frontend.observe import observing
from offramp._frontend.training import warn_of_training
from offramp._frontend.warn import warn
from offramp._ir.graph import Node
from offramp._ir.values import Value
from offramp._lowering.branches import refuse_other_branches
from offramp._lowering.claims import Policy
from offramp._lowering.exclusions import Exclusions, inherit_modules
from offramp._lowering.job import Job
from offramp._lowering.recording import Target
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH, ConfiguredBackend
from offramp._quantize.adopt import adopt_pt2e
from offramp._quantize.groups import fold_clamps
from offramp._quantize.quantizer import Quantizer, check_request
from offramp._report.plan import Plan
from offramp._runtime.program import Program
from offramp._runtime.steps import check_threads

Backends: TypeAlias = Sequence[str | ConfiguredBackend] | None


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
    return make_plan(**plan_arguments(locals()))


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
    plan = make_plan(**plan_arguments(locals()))
    return plan.lower(threads=threads, simulate=simulate, verify=verify)


def plan_arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """`partition`'s arguments, picked from the `locals()` of a function that takes them all."""
    return {name: variables[name] for name in _PLAN_PARAMETERS}


_PLAN_PARAMETERS = tuple(inspect.signature(partition).parameters)


def make_plan(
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
    keep_all: bool = False,
    pte: bool = False,
) -> Plan:
    """`partition`. With `keep_all`, even masks and lone shape ops stay on the backend.

    With `pte`, backends take only what they can run in ExecuTorch's runtime.
    """
    *targets, host = _targets(backends)
    if pte:
        targets = _for_pte(targets, named=backends is not None)
    if quantize is not None:
        check_request(targets, quantize, max_error)
    elif calibration is not None or max_error is not None:
        raise OfframpError('calibration and max_error need a scheme: add quantize="int8"')
    excluded = Exclusions(exclude_ops, exclude_modules, model)
    imported = prepare(model, args, kwargs, dynamic_shapes, excluded)
    # `export` warns of other modules by their mode. The conformance kit means its training ops.
    if isinstance(model, ExportedProgram | torch.fx.GraphModule) and not keep_all:
        warn_of_training(model.graph_module if isinstance(model, ExportedProgram) else model)
    quantizer = None
    if quantize is not None:
        quantizer = Quantizer(imported, targets, excluded, quantize, calibration, max_error)
    job = Job(imported, Policy(targets, host, excluded, keep_all), fallback, quantizer)
    return Plan(job.summary, job)


def prepare(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    excluded: Callable[[Node], object],
) -> Model:
    """The model's graph, with all folded that may be, ready for claims."""
    if not isinstance(model, ExportedProgram):
        with observing() as observed:
            exported = export(model, args, kwargs, dynamic_shapes)
        imported = import_program(exported, positional_names(model))
        refuse_other_branches(model, exported, imported, observed)
    elif args is None and kwargs is None and dynamic_shapes is None:
        require_no_lost_data(model)
        imported = import_program(model)
    else:
        raise OfframpError(
            "an ExportedProgram already has its inputs and shapes: leave out args, kwargs and "
            "dynamic_shapes, or pass the module"
        )
    # The user may call the model before its plan is lowered.
    imported.state = {n: Value(v.dtype, v.shape, v.data.copy()) for n, v in imported.state.items()}
    inherit_modules(imported.graph)
    if isinstance(excluded, Exclusions):
        excluded.warn_of_unused(imported.graph)
    adopt_pt2e(imported.graph)
    fold_clamps(imported.graph)
    for rewrite in (fold_batch_norms, fuse_layers):
        rewrite(imported.graph, lambda node: bool(excluded(node)))
    return imported


def _for_pte(targets: Sequence[Target], named: bool) -> list[Target]:
    """The backends that have a delegate in ExecuTorch. One that the user named must have it."""
    chosen = []
    for target in targets:
        with discovery.blame(target.plugin.package, "describing its ExecuTorch delegate"):
            if writer := target.plugin.hook.offramp_pte_writer():
                chosen.append(Target(target.plugin, target.options, writer(target.options)))
            elif named:
                raise OfframpError(
                    f"backend {target.name!r} has no delegate for ExecuTorch's runtime: leave it "
                    "out of backends, or write an .offramp file"
                )
    return chosen


def _native_backends() -> list[str]:
    """Those that run here, by priority and then name. A broken one is left out with a warning."""
    priorities = {}
    for name in discovery.names():
        try:
            plugin = discovery.plugin(name)
            if plugin.availability().native and plugin.visitors:
                discovery.backend(name)
                priorities[name] = plugin.backend.priority
        except OfframpError as error:
            warn(f"leaving out the backend {name!r}: {error}")
    return sorted(priorities, key=lambda name: -priorities[name])


def _targets(backends: Backends) -> list[Target]:
    """The user's backends in order, and then `host`."""
    if backends is None:
        backends = [name for name in _native_backends() if name not in (HOST, TORCH)]
    chosen: dict[str, Target] = {}
    for item in backends if isinstance(backends, list | tuple) else [backends]:
        configured = discovery.backend(item) if isinstance(item, str) else item
        if not isinstance(configured, ConfiguredBackend):
            raise OfframpError(
                f"backends takes names or results of offramp.backend(), not {item!r}"
            )
        if configured.name in chosen:
            raise OfframpError(f"backend {configured.name!r} is listed twice; keep one")
        if configured.name not in (HOST, TORCH) and chosen.keys() & {HOST, TORCH}:
            raise OfframpError(
                f"host and torch always come last, so list {configured.name!r} before them; "
                "exclude_ops and exclude_modules send nodes to PyTorch"
            )
        chosen[configured.name] = Target(discovery.plugin(configured.name), configured.options)
    vendors = [target for name, target in chosen.items() if name not in (HOST, TORCH)]
    return [*vendors, Target(discovery.plugin(HOST), discovery.backend(HOST).options)]
