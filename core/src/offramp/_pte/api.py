"""`to_pte`."""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._api import Backends, make_plan, plan_arguments
from offramp._errors import OfframpError
from offramp._format.container import PathLike, replacing
from offramp._report.plan import Plan


def to_pte(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: PathLike,
    backends: Backends = None,
    dynamic_shapes: Any = None,
    exclude_ops: Iterable[Any] = (),
    exclude_modules: Iterable[Any] = (),
    fallback: bool = True,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
    verify: bool | None = None,
) -> Plan:
    """Write a `.pte` file that ExecuTorch's runtime loads, and return its plan.

    The backends' partitions become its delegates, and all other nodes run on ExecuTorch's own
    kernels. The other arguments are `partition`'s.

    Args:
        path: The file to write. It appears only once it is complete and has passed its trial.
        verify: As for `Plan.lower`. If False, the trial loads the file but does not run it.
    """
    if importlib.util.find_spec("executorch") is None:
        raise OfframpError(
            "writing a .pte file needs the executorch package: install Offramp's extra `pte`, "
            "as in pip install '.[pte]'"
        )
    if not isinstance(path, str | os.PathLike):
        raise OfframpError(f"path must be the name of the .pte file, not {path!r:.80}")
    name = os.fspath(path)
    try:
        with replacing(name) as draft:
            plan = make_plan(**plan_arguments(locals()), pte=True)
            from offramp._pte.writing import write

            assert plan._job is not None
            return Plan(write(plan._job, draft, verify))
    except OSError as error:
        raise OfframpError(f"cannot write {name}: {error.strerror or error}") from error
