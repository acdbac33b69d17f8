"""`check`: compares one call of the model and of the program, and changes neither."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.compare import QUANTIZED_TOLERANCE
from offramp._errors import OfframpError
from offramp._format.kinds import REPRODUCER, check_output
from offramp._ir.executable import FORWARD, Executable
from offramp._ir.sources import without_folders
from offramp._plugin import run_options
from offramp._program import Program
from offramp._tools.check.diagnosis import Diagnosis, Finding, targets_of
from offramp._tools.check.outcome import (
    Arguments,
    eager_outcome,
    error_of,
    program_outcome,
    state_of,
    tensors_named,
)
from offramp._tools.check.report import CheckReport
from offramp._tools.methods import method_name, variant_for
from offramp._tools.report.data import engines_here

_MIN_TOLERANCE = 1e-4
# Eager mode rounds every intermediate to 16 bits, and a program does not.
_HALF_TOLERANCES = {"bfloat16": 0.05, "float16": 0.01}
# With `quantize=`, other inputs may have this many times the calibration data's error.
_UNSEEN_DATA_MARGIN = 1.5
_MIN_QUANTIZED_TOLERANCE = 0.05
_MAX_NAMES = 3


def check(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    program: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    tolerance: float | None = None,
    reproducer: str | os.PathLike[str] | None = None,
) -> CheckReport:
    """Compare a program with PyTorch eager on one call. On a mismatch, find the first wrong node.

    Results, mutated inputs and the new state all count.

    Args:
        model: What the program was lowered from. For a dict of exports, the method's own will do.
        program: From `lower` or `load`. The call starts from its current state, which is kept.
        args: Positional inputs.
        kwargs: Keyword inputs.
        method: By default "forward", or the only one. The call takes its variant as any call does.
        tolerance: By default, the largest that the program's backends declare. With `quantize=`,
            1.5 times `max_error` or the calibration error, and at least 0.05 without a budget.
        reproducer: The `.pt2` file for a wrong node. By default it goes in a temporary folder.
            It may replace an earlier reproducer, but no other file.
    """
    name = method_name(method, program.methods) if isinstance(program, Program) else FORWARD
    if isinstance(model, Mapping):
        if name not in model:
            raise OfframpError(f"the dict of exported programs has no method {name!r}")
        model = model[name]
    if not isinstance(program, Program) or not isinstance(model, torch.nn.Module | ExportedProgram):
        raise OfframpError("check takes the model, then its Program: check(model, program, (x,))")
    if not isinstance(args, tuple | list):
        raise OfframpError(f"args must be a tuple of inputs, not {type(args).__name__}: write (x,)")
    if not isinstance(kwargs, Mapping | None):
        raise OfframpError(f"kwargs must be a dict of inputs, not {type(kwargs).__name__}")
    if not (tolerance is None or (isinstance(tolerance, int | float | Real) and tolerance >= 0)):
        raise OfframpError(f"tolerance must be a number from 0 up, such as 1e-3, not {tolerance!r}")
    if not isinstance(reproducer, str | os.PathLike | None):
        raise OfframpError(f"reproducer must be the path of a .pt2 file, not {reproducer!r}")
    if reproducer is not None:
        check_output(reproducer, REPRODUCER)
    call = tuple(args), dict(kwargs or {})
    variant = variant_for(program.methods[name], *call)
    allowed = _tolerance(variant) if tolerance is None else float(tolerance)
    with run_options.using(program._options):
        engines = set(engines_here(variant.summary).values()) - {"native"}
        finding = _compare(model, program, variant, call, allowed, reproducer)
    finding["detail"] = without_folders(finding.get("detail", ""))
    return CheckReport(tolerance=allowed, engine=min(engines, default="native"), **finding)


def _compare(
    model: torch.nn.Module | ExportedProgram,
    program: Program,
    variant: Executable,
    call: Arguments,
    tolerance: float,
    reproducer: str | os.PathLike[str] | None,
) -> Finding:
    quantized = variant.summary.quantization is not None
    module, own = _module_of(model), state_of(program)
    start = tensors_named(module, own)
    diverged = [
        name for name in start if error_of([own[name]], [start[name]], quantized) > tolerance
    ]
    actual = program_outcome(program, variant.method, call)
    expected = eager_outcome(module, variant.method if module is model else FORWARD, call, own)
    # State that had diverged before the call is not compared.
    kept = {name: tensor for name, tensor in actual.state.items() if name not in diverged}
    error = dataclasses.replace(actual, state=kept).error_against(expected, quantized)
    finding: Finding = {"error": error}
    if error <= tolerance and not quantized:
        return finding
    if error > tolerance and start:
        actual = program_outcome(program, variant.method, call, start)
        if actual.error_against(expected, quantized) <= tolerance:
            named = ", ".join((diverged or list(start))[:_MAX_NAMES])
            detail = (
                f"the program is right from the model's state, but has its own ({named}); make "
                "the same calls of both, or reset both"
            )
            return finding | {"cause": "state", "detail": detail}
    try:
        diagnosis = Diagnosis(model, program.methods[variant.method], variant, call)
    except OfframpError as failure:
        detail = f"it cannot be lowered again to look inside: {failure}"
        return finding | {"cause": "unknown" if error > tolerance else None, "detail": detail}
    finding["layers"] = diagnosis.layers
    return finding | (diagnosis.explain(actual, expected, reproducer) if error > tolerance else {})


def _module_of(model: torch.nn.Module | ExportedProgram) -> torch.nn.Module:
    try:
        return model.module() if isinstance(model, ExportedProgram) else model
    except Exception as error:
        raise OfframpError(
            f"PyTorch cannot run this exported program ({error}); check against the module instead"
        ) from error


def _tolerance(variant: Executable) -> float:
    report = variant.summary.quantization
    if report is not None:
        return (
            _UNSEEN_DATA_MARGIN * report.max_error
            if report.max_error
            else max(_UNSEEN_DATA_MARGIN * (report.error or 0), _MIN_QUANTIZED_TOLERANCE)
        )
    declared = [target.tolerance for target in targets_of(variant)]
    nodes = (node for partition in variant.summary.partitions for node in partition.nodes)
    rounds = any(node.op.startswith("quant.") for node in nodes)
    crossing = (value for step in variant.main.steps for value in (*step.inputs, *step.outputs))
    dtypes = {*(value.dtype for value in crossing), *variant.weights._narrowed.values()}
    declared += [_HALF_TOLERANCES.get(dtype, 0) for dtype in dtypes]
    return max(QUANTIZED_TOLERANCE if rounds else _MIN_TOLERANCE, *declared, 0)
