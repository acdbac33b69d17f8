"""Checks input strides where results depend on them, and inputs that must be equal."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp._errors import InputError
from offramp._ir.dims import evaluate
from offramp._ir.executable import Layout, Signature
from offramp._runtime.trees import input_name


def check_inputs(
    signature: Signature, leaves: Sequence[Any], arrays: Sequence[Any], sizes: Mapping[str, int]
) -> None:
    """`leaves` are the caller's tensors or arrays, and `arrays` their dense forms."""
    for layout in signature.layouts:
        if problem := _mismatch(layout, leaves[layout.position], sizes):
            name = input_name(signature, layout.position)
            raise InputError(
                f"input {name} {problem}. Pass a copy that is laid out like the example input, or "
                f"lower the model with an example like this one. It matters since {layout.reason}"
            )
    for first, second in signature.repeats:
        a, b = arrays[first], arrays[second]
        if a.shape != b.shape or (a.ctypes.data != b.ctypes.data and a.tobytes() != b.tobytes()):
            raise InputError(
                f"inputs {input_name(signature, first)} and {input_name(signature, second)} "
                "differ, but the model was exported with one tensor as both, and reads only one "
                "of them. Export it with distinct tensors"
            )


def _mismatch(layout: Layout, leaf: Any, sizes: Mapping[str, int]) -> str | None:
    if isinstance(leaf, np.ndarray | np.generic):
        # As `torch.from_numpy` gives them.
        strides, offset = [step // leaf.itemsize for step in leaf.strides], 0
    else:
        strides, offset = list(leaf.stride()), leaf.storage_offset()
    if 0 in leaf.shape:
        return None
    try:
        wanted = evaluate(layout.strides, sizes)
    except ZeroDivisionError:
        return "has sizes at which its strides are undefined"
    pairs = [(w, s) for w, s, size in zip(wanted, strides, leaf.shape, strict=True) if size > 1]
    if layout.kind == "order":
        ranked = sorted(pairs)
        if any(
            (w < x) != (s < t) or (w and not s) for (w, s), (x, t) in itertools.pairwise(ranked)
        ):
            return f"has the strides {strides}, but they must be ordered like {list(wanted)}"
    elif any(w != s for w, s in pairs):
        return f"has the strides {strides}, but they must be {list(wanted)}"
    if layout.kind == "offset" and offset != layout.offset:
        return f"has the storage offset {offset}, but it must be {layout.offset}"
    return None
