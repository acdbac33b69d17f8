"""`partition` and `lower`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.pipeline import build_program
from offramp._compiler.request import Request, forward_example
from offramp._compiler.targets import Backends
from offramp._example import Example
from offramp._format.program import metadata_text
from offramp._plugin import run_options
from offramp._plugin.discovery import checked_run_options
from offramp._program import Plan, Program
from offramp._runtime.steps import check_threads


def partition(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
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
    methods: Mapping[str, Example] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    place: Mapping[Any, str] | None = None,
    keep_float: Iterable[Any] | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
) -> Plan:
    """Decide what runs where. This needs no engine and no vendor's SDK.

    Args:
        model: A module in eval mode, or an exported program, which needs no example inputs.
            A dict of exported programs gives a program with those methods.
        args: Example positional inputs.
        kwargs: Example keyword inputs.
        backends: Names, or results of `backend()`, tried in order for each node. None means all
            that run natively here. `host` and `torch` always follow.
        dynamic_shapes: As for `torch.export.export`.
        exclude_ops: Ops to run in PyTorch, such as "aten.gelu" or `torch.ops.aten.add.Tensor`.
        exclude_modules: Modules to run in PyTorch: paths (`*` is a wildcard), classes or objects.
        fallback: If False, any `torch` partition is an error.
        quantize: One of the first backend's schemes, such as "int8", "int8-dynamic" or "int4".
        calibration: Argument tuples of real inputs. Static schemes and `max_error` need them. With
            several methods, a dict of those by method.
        max_error: A budget for the outputs' relative L2 error against float, on the calibration
            data. The most sensitive layers stay in float until it holds.
        methods: Methods or submodules of the model to lower, each with its `Example`. They share
            weights and state. With `args` or `kwargs` too, "forward" is one more.
        sizes: For each named `Dim`, the sizes to build static variants for, such as
            `{"length": (32, 64)}`. Other sizes run on the backends that take dynamic shapes.
        place: Sends modules to one of the backends, such as `{"head": "torch"}`. Keys are as for
            `exclude_modules`. It is an error if the backend refuses a node.
        keep_float: Modules that are not quantized, and stay on the backend.
        metric: Scores something that is called like the model. Higher is better.
        max_drop: How far the score may fall below the float model's. The most sensitive layers
            stay in float until that holds.
    """
    request = Request(
        model=model,
        forward=forward_example(args, kwargs, dynamic_shapes),
        methods=methods,
        backends=backends,
        sizes=sizes,
        exclude_ops=exclude_ops,
        exclude_modules=exclude_modules,
        place=place,
        fallback=fallback,
        quantize=quantize,
        calibration=calibration,
        keep_float=keep_float,
        max_error=max_error,
        metric=metric,
        max_drop=max_drop,
    )
    plan, checksums = request.plan(watch_weights=True)
    return Plan._of(plan, checksums)


def lower(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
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
    methods: Mapping[str, Example] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    place: Mapping[Any, str] | None = None,
    keep_float: Iterable[Any] | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    threads: int | None = None,
    simulate: bool = False,
    verify: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Program:
    """Turn a model into a program that is called like it.

    This is `partition` and then `Plan.lower`, which describe the arguments.
    """
    check_threads(threads)
    metadata_text(metadata or {})
    options = checked_run_options(options)
    request = Request(
        model=model,
        forward=forward_example(args, kwargs, dynamic_shapes),
        methods=methods,
        backends=backends,
        sizes=sizes,
        exclude_ops=exclude_ops,
        exclude_modules=exclude_modules,
        place=place,
        fallback=fallback,
        quantize=quantize,
        calibration=calibration,
        keep_float=keep_float,
        max_error=max_error,
        metric=metric,
        max_drop=max_drop,
    )
    with run_options.using(options):
        _, executables = build_program(request.plan()[0], verify)
        return Program(*executables, threads=threads, simulate=simulate, metadata=metadata)
