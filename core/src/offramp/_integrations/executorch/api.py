"""`to_pte`, which lowers a model to a file for ExecuTorch's runtime."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from offramp._compiler.request import Request, forward_example
from offramp._compiler.targets import Backends, Target, vendor_targets
from offramp._errors import OfframpError
from offramp._example import Example
from offramp._format.container import PathLike
from offramp._format.kinds import PTE, check_output
from offramp._integrations.executorch.methods import constant_methods
from offramp._plugin.discovery import blame
from offramp._program import Plan
from offramp._tools.report.files import writing
from offramp._torch_internals import pytree


def to_pte(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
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
    methods: Mapping[str, Example] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    place: Mapping[Any, str] | None = None,
    keep_float: Iterable[Any] | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    verify: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Plan:
    """Write a `.pte` file that ExecuTorch's runtime loads, and return its plan.

    The backends' partitions become its delegates, and all other nodes run on ExecuTorch's own
    kernels. The other arguments are `partition`'s. The example inputs must be contiguous, as
    the file's inputs must.

    Each method becomes one of ExecuTorch's, and they share weights and state. A variant with fixed
    sizes is a method of its own, such as "forward_length_32".

    Args:
        path: The file to write. It appears only once it is complete and has passed its trial.
            Another format's suffix is an error, and so is replacing another kind of file.
        verify: As for `Plan.lower`. If False, the trial loads the file but does not run it.
        metadata: Numbers, bools, strings and lists of numbers, by name. Each becomes a constant
            method, such as the `get_max_seq_len` that ExecuTorch's LLM runner reads.
    """
    if importlib.util.find_spec("executorch") is None:
        raise OfframpError(
            "writing a .pte file needs the executorch package: install Offramp's extra `pte`, "
            "as in pip install '.[pte]'"
        )
    if not isinstance(path, str | os.PathLike):
        raise OfframpError(f"path must be the name of the .pte file, not {path!r:.80}")
    check_output(path, PTE)
    constants = constant_methods(metadata)
    _require_contiguous(_examples(model, args, kwargs))
    for group in model, methods:
        for name, item in group.items() if isinstance(group, Mapping) else ():
            given = _examples(item, getattr(item, "args", None), getattr(item, "kwargs", None))
            _require_contiguous({f"{place} of {name!r}": x for place, x in given.items()})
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
    with writing(path) as draft:
        plan, _ = request.plan(_with_delegates(vendor_targets(backends), backends is not None))
        from offramp._integrations.executorch.writing import write

        return write(plan, draft, verify, constants)


def _with_delegates(targets: Sequence[Target], named: bool) -> list[Target]:
    """The backends that have a delegate in ExecuTorch. One that the user named must have it."""
    chosen = []
    for target in targets:
        with blame(target.plugin.package, "describing its ExecuTorch delegate"):
            if writer := target.plugin.hook.offramp_pte_writer():
                chosen.append(dataclasses.replace(target, pte=writer(target.options)))
            elif named:
                raise OfframpError(
                    f"backend {target.name!r} has no delegate for ExecuTorch's runtime: leave it "
                    "out of backends, or write an .offramp file"
                )
    return chosen


def _examples(model: object, args: object, kwargs: object) -> dict[str, Any]:
    """The example inputs as the user gave them, by their place in the call."""
    if isinstance(model, ExportedProgram):
        if model.example_inputs is None:
            names = model.graph_signature.user_inputs
            inputs = model.graph.find_nodes(op="placeholder")
            return {node.name: node.meta.get("val") for node in inputs if node.name in names}
        args, kwargs = model.example_inputs
    examples: dict[str, Any] = {}
    for group, given in ("args", args), ("kwargs", kwargs):
        # Not every registered class gives its fields' names.
        try:
            named = [(pytree.keystr(p), x) for p, x in pytree.tree_flatten_with_path(given)[0]]
        except ValueError:
            named = [(f", leaf {i}", x) for i, x in enumerate(pytree.tree_leaves(given))]
        examples |= {group + place: leaf for place, leaf in named}
    return examples


def _require_contiguous(examples: Mapping[str, Any]) -> None:
    """The runtime copies an input's bytes and ignores its strides, which a .pte cannot check."""
    for name, x in examples.items():
        if isinstance(x, np.ndarray):
            problem = "" if x.flags.c_contiguous else "is not contiguous"
            remedy = "numpy.ascontiguousarray(x)"
        elif not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
            continue
        elif x.is_neg() or x.is_conj():
            problem, remedy = "is a negated or conjugated view", "x.clone()"
        else:
            problem = "" if x.is_contiguous() else f"is not contiguous (strides {x.stride()})"
            remedy = "x.contiguous()"
        if problem:
            raise OfframpError(
                f"the example input {name} {problem}. ExecuTorch's runtime reads every input as "
                f"plain contiguous memory, so a .pte would be wrong on it or reject it. Pass "
                f"{remedy}, both as the example and in each call of the .pte"
            )
