"""`check`: one call of the model and of the program, with neither changed by it."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from offramp._check.diagnosis import Diagnosis, targets_of
from offramp._check.report import CheckReport
from offramp._compare import QUANTIZED_TOLERANCE, relative_error
from offramp._errors import OfframpError
from offramp._frontend.export import own_tensor
from offramp._quantize.calibration import relative_l2
from offramp._runtime.program import Program

_EXACT = 1e-4
# With `quantize=`, other inputs may fare this much worse than the calibration data did.
_UNSEEN = 1.5
_UNMEASURED = 0.05


def check(
    model: torch.nn.Module | ExportedProgram,
    program: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    reproducer: str | os.PathLike[str] | None = None,
) -> CheckReport:
    """Compare a program with PyTorch eager on one call. On a mismatch, find the first wrong node.

    Args:
        model: What the program was lowered from.
        program: From `lower` or `load`. The call starts from its current state, which is kept.
        args: Positional inputs.
        kwargs: Keyword inputs.
        tolerance: By default, the largest that the program's backends declare. With `quantize=`,
            1.5 times `max_error` or the calibration error, and at least 0.05 without a budget.
        reproducer: The `.pt2` file for a wrong node. By default it goes in a temporary folder.
    """
    if not isinstance(program, Program) or not isinstance(model, torch.nn.Module | ExportedProgram):
        raise OfframpError("check takes the model, then its Program: check(model, program, (x,))")
    if not isinstance(args, tuple | list):
        raise OfframpError(f"args must be a tuple of inputs, not {type(args).__name__}: write (x,)")
    if not isinstance(kwargs, Mapping | None):
        raise OfframpError(f"kwargs must be a dict of inputs, not {type(kwargs).__name__}")
    if not isinstance(tolerance, Real | None):
        raise OfframpError(f"tolerance must be a number, such as 1e-3, not {tolerance!r}")
    if not isinstance(reproducer, str | os.PathLike | None):
        raise OfframpError(f"reproducer must be the path of a .pt2 file, not {reproducer!r}")
    call = tuple(args), dict(kwargs or {})
    actual = _outcome(copy.copy(program), call)
    expected = _eager(_module_of(model), call)

    quantized = program.plan.quantization is not None
    error = _error(actual, expected, quantized)
    engines = set(program.plan._engines().values()) - {"native"}
    report = CheckReport(
        error=error,
        tolerance=_tolerance(program) if tolerance is None else tolerance,
        engine=min(engines, default="native"),
    )
    if error <= report.tolerance and not quantized:
        return report
    return Diagnosis(model, program, *pytree.tree_map(own_tensor, call)).explain(report, reproducer)


def _module_of(model: torch.nn.Module | ExportedProgram) -> torch.nn.Module:
    try:
        return model.module() if isinstance(model, ExportedProgram) else model
    except Exception as error:
        raise OfframpError(
            f"PyTorch cannot run this exported program ({error}); check against the module instead"
        ) from error


def _outcome(function: Any, call: tuple[Any, Any]) -> list[Any]:
    """The flat results, then the inputs as the call leaves them."""
    args, kwargs = pytree.tree_map(own_tensor, call)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        results = function(*args, **kwargs)
        return [own_tensor(leaf) for leaf in pytree.tree_leaves((results, args, kwargs))]


def _eager(module: torch.nn.Module, call: tuple[Any, Any]) -> list[Any]:
    buffers = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        return _outcome(module, call)
    except Exception as error:
        raise OfframpError(
            f"the model itself fails on these inputs: {type(error).__name__}: {error}"
        ) from error
    finally:
        with torch.no_grad():
            for owner, name, buffer, before in buffers:
                setattr(
                    owner, name, buffer if torch.equal(buffer, before) else buffer.copy_(before)
                )


def _error(actual: list[Any], expected: list[Any], quantized: bool) -> float:
    if len(actual) != len(expected):
        return math.inf
    pairs = zip(actual, expected, strict=True)
    return max((_leaf_error(got, wanted, quantized) for got, wanted in pairs), default=0.0)


def _leaf_error(got: Any, wanted: Any, quantized: bool) -> float:
    if isinstance(got, float) and isinstance(wanted, float):
        got, wanted = (torch.tensor(x, dtype=torch.float64) for x in (got, wanted))
    if not isinstance(got, torch.Tensor) or not isinstance(wanted, torch.Tensor):
        return 0.0 if type(got) is type(wanted) and got == wanted else math.inf
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    pair = (x.double() if x.is_floating_point() else x for x in (got, wanted))
    error = relative_error(*(x.numpy(force=True) for x in pair))
    # The L2 error leaves out NaN and infinities, so those must agree first.
    if quantized and wanted.is_floating_point() and error < math.inf:
        return relative_l2([[got]], [[wanted]])
    return error


def _tolerance(program: Program) -> float:
    report = program.plan.quantization
    if report is not None:
        return (
            _UNSEEN * report.max_error
            if report.max_error
            else max(_UNSEEN * (report.error or 0), _UNMEASURED)
        )
    declared = [float(target.setting("tolerance")) for target in targets_of(program)]
    nodes = (node for partition in program.plan.partitions for node in partition.nodes)
    rounds = any(node.op.startswith("quant.") for node in nodes)
    return max(QUANTIZED_TOLERANCE if rounds else _EXACT, *declared, 0)
