"""Raises where an engine would turn NaN, or a number beyond its range, into another number."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from offramp._errors import EngineError
from offramp._ir.executable import Step
from offramp._ir.values import Array, Value, is_float
from offramp._plugin import discovery
from offramp._plugin.delegate import DeviceBuffer, RuntimeAdapter

_checking = ContextVar("checking", default=True)


@contextmanager
def unchecked() -> Iterator[None]:
    """Turn the range check off, for a caller that compares the results itself."""
    token = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(token)


def _floats(value: Value, array: Array) -> Array:
    if value.dtype == "bfloat16":
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array


def _extremes(value: Value, buffer: DeviceBuffer) -> Array:
    """Elements of the buffer that are in range only if all of them are."""
    extremes = buffer.extremes()
    if extremes is not None and all(map(math.isfinite, extremes)):
        return np.array(extremes)
    return _floats(value, buffer.read())


class RangeCheck:
    """Checks a step's inputs and results against `max_magnitude` and `propagates_nan`."""

    def __init__(self, step: Step, adapter: RuntimeAdapter, limit: float | None, ieee: bool):
        self._step, self._adapter, self._limit, self._ieee = step, adapter, limit, ieee
        values = (*step.inputs, *step.outputs)
        masks = range(len(values)) if step.masks is None else step.masks
        self._floats = [
            (position, value, position in masks)
            for position, value in enumerate(values)
            # A float16 result is infinite where it overflows, as in PyTorch.
            if is_float(value.dtype) and (value.dtype != "float16" or position < len(step.inputs))
        ]

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
        if not _checking.get():
            return self._adapter.run(inputs, sizes)
        finite = self._check(inputs, 0, allow_special=self._ieee)
        outputs = self._adapter.run(inputs, sizes)
        if self._limit is not None and isinstance(outputs, list | tuple):
            self._check(outputs, len(inputs), self._ieee and not finite, inputs)
        return outputs

    def _check(
        self, arrays: Sequence[Any], start: int, allow_special: bool, inputs: Sequence[Any] = ()
    ) -> bool:
        """Raises `EngineError` if out of range. Returns whether all unmasked ones are finite."""
        finite = True
        for position, value, is_mask in self._floats:
            array = arrays[position - start] if 0 <= position - start < len(arrays) else None
            if isinstance(array, np.ndarray | np.generic) and array.size:
                array = _floats(value, np.asarray(array))
            elif isinstance(array, DeviceBuffer):
                array = _extremes(value, array)
            else:
                continue
            if is_mask and not value.rank and position >= len(self._step.inputs):
                is_mask = not self._saturated_infinity(array, inputs)
            high = float(array.max())
            low = 0.0 if is_mask or self._limit is None else float(array.min())
            worst = low if -low > high else max(high, 0.0)
            if allow_special and not math.isfinite(worst):
                finite, array = False, array[np.isfinite(array)]
                worst = float((array if is_mask else np.abs(array)).max(initial=0))
            is_result = position >= len(self._step.inputs)
            at_limit = is_result and abs(worst) == self._limit
            if math.isnan(worst) or abs(worst) > (self._limit or math.inf) or at_limit:
                raise EngineError(self._message(value, worst, is_result))
        return finite

    def _saturated_infinity(self, result: Array, inputs: Sequence[Any]) -> bool:
        """Whether a scalar mask, the probe of a softmax's rows, may stand for an input's -inf."""
        if self._ieee or result.min() > -(self._limit or math.inf):
            return False
        given = (
            _extremes(value, x) if isinstance(x, DeviceBuffer) else _floats(value, np.asarray(x))
            for value, x in zip(self._step.inputs, inputs, strict=True)
            if is_float(value.dtype)
        )
        return any(np.isneginf(x).any() for x in given)

    def _message(self, value: Value, worst: float, is_result: bool) -> str:
        where = f"({value}) of partition {self._step.partition} on {self._step.backend}"
        limit = f"the engine holds magnitudes up to {self._limit or math.inf:g}"
        if is_result:
            problem = (
                f"a result {where} overflowed or is undefined: it reads {worst:g}, and {limit}"
            )
            if not value.rank:
                problem += ". That may be a value inside it, or a softmax row that is all -inf"
        elif math.isnan(worst):
            problem = f"an input {where} holds NaN, which the engine would turn into a number"
        else:
            problem = f"an input {where} holds {worst:g}, and {limit}"
        return (
            f"{problem}. Keep the values finite and in range, or move the nodes that meet them to "
            "another backend with exclude_modules or exclude_ops"
        )


def checked(step: Step, adapter: RuntimeAdapter) -> RuntimeAdapter | RangeCheck:
    """What to call `run` on: the adapter itself, unless its backend declares a limit."""
    plugin = discovery.plugin(step.backend)
    limit, ieee = plugin.backend.max_magnitude, plugin.backend.propagates_nan
    if callable(limit):
        limit = limit(plugin.options(step.options))
    if (limit is None and ieee) or adapter.has_full_range:
        return adapter
    return RangeCheck(step, adapter, limit, ieee)
