"""Runs a host partition. The payload is untrusted, so each result is checked against its type."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offramp._backends.host import images, kernels, selection
from offramp._backends.host.kernels import ALIASING, Result
from offramp._ir import data_sizes
from offramp._ir.execution import Schedule, execute, schedule
from offramp._ir.values import NUMPY_DTYPES, SCALAR_DTYPES
from offramp.sdk import (
    Array,
    Delegate,
    EngineError,
    FormatError,
    InputError,
    Op,
    OpTime,
    RunSettings,
    RuntimeAdapter,
    Value,
    evaluate,
)

KERNELS = kernels.KERNELS | selection.KERNELS | images.KERNELS
# A broadcast takes no memory, so without a limit a tiny file could ask for years of work.
MAX_ELEMENTS = 1 << 33
_MAX_CACHED_SIZES = 8
_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in NUMPY_DTYPES},
    "bfloat16": np.dtype("uint16"),
    **{name: np.dtype(kind) for name, kind in SCALAR_DTYPES.items()},
}
_BAD_PAYLOAD_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


# An operation with its kernel and result type, at known sizes. A plain tuple unpacks fastest.
_Step: TypeAlias = tuple[Op, Callable[..., Any], Result]


class HostRuntime(RuntimeAdapter):
    """Runs the operations one by one with NumPy kernels."""

    concurrent = True

    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        self._graph = graph = delegate.graph()
        for op in graph.ops:
            known = all(value.dtype in _DTYPES for value in (*op.inputs, *op.outputs))
            if op.type not in KERNELS or len(op.outputs) != 1 or not known:
                raise _damaged(op, "it is not an operation of the host")
        self._constants = {v: v.data for op in graph.ops for v in op.inputs if v.is_constant}
        self._aliases = {op.outputs[0] for op in graph.ops if op.type in ALIASING}
        self._schedule = schedule(graph.ops, graph.outputs)
        self._bindings = {op: list(data_sizes.bindings(op.outputs[0])) for op in graph.ops}
        self._fixed = {op: self._step(op, {}) for op in graph.ops if not op.is_dynamic}
        self._steps: dict[tuple[tuple[str, int], ...], Schedule[_Step]] = {}

    def _step(self, op: Op, sizes: Mapping[str, int]) -> _Step:
        try:
            value = op.outputs[0]
            shape = list(value.shape)
            for name, axis in self._bindings.get(op, ()):
                shape[axis] = sizes.get(name, -1)
            result = Result(evaluate(tuple(shape), sizes), _DTYPES[value.dtype])
            attributes = {name: evaluate(item, sizes) for name, item in op.attributes.items()}
        except _BAD_PAYLOAD_ERRORS as error:
            raise _damaged(op, f"a size has no value ({error})") from error
        if math.prod(result.shape) > MAX_ELEMENTS:
            raise EngineError(
                f"node {op.origin} makes a tensor of shape {list(result.shape)}, and the host "
                f"backend's limit is {MAX_ELEMENTS} elements; use smaller inputs"
            )
        kernel = functools.partial(KERNELS[op.type], result, **attributes)
        return op, kernel, result

    def _steps_at(self, sizes: Mapping[str, int]) -> Schedule[_Step]:
        key = tuple(sizes.items())
        if key not in self._steps:
            if len(self._steps) == _MAX_CACHED_SIZES:
                del self._steps[next(iter(self._steps))]
            self._steps[key] = [
                (self._fixed.get(op) or self._step(op, sizes), dead) for op, dead in self._schedule
            ]
        return self._steps[key]

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        return self._run(self._steps_at(sizes), inputs, None)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        seconds: list[float] = []
        self._run(self._steps_at(sizes), inputs, seconds)
        timed = zip(self._graph.ops, seconds, strict=True)
        return [OpTime(type=op.type, origin=op.origin, seconds=took) for op, took in timed]

    @np.errstate(all="ignore")
    def _run(
        self, steps: Schedule[_Step], inputs: Sequence[Array], seconds: list[float] | None
    ) -> Sequence[Array]:
        arrays = self._constants.copy()
        for position, value in enumerate(self._graph.inputs):
            arrays[value] = np.asarray(inputs[position])
        for op, kernel, result in execute(steps, arrays, seconds):
            try:
                array = np.asarray(kernel(*[arrays[value] for value in op.inputs]))
            except InputError as error:
                raise InputError(f"node {op.origin}: {error}") from None
            except MemoryError as error:
                raise EngineError(f"node {op.origin} ran out of memory: {error}") from error
            except _BAD_PAYLOAD_ERRORS as error:
                raise _failed(op, f"{type(error).__name__}: {error}") from error
            if (array.shape, array.dtype) != result and not _fits(array, result):
                found = f"{array.dtype}{list(array.shape)}"
                raise _failed(op, f"it gives {found} in place of {list(result.shape)}")
            arrays[op.outputs[0]] = array
        return [self._owned(value, arrays[value]) for value in self._graph.outputs]

    def _owned(self, value: Value, array: Array) -> Any:
        if value.dtype in SCALAR_DTYPES:
            return array.flat[0].item()
        return array.copy() if value in self._aliases else np.asarray(array, order="C")


def _fits(array: Array, result: Result) -> bool:
    """Whether the array has the result's type, where a size of -1 is the data's to decide."""
    return (array.dtype, array.ndim) == (result.dtype, len(result.shape)) and all(
        wanted in (size, -1) for size, wanted in zip(array.shape, result.shape, strict=True)
    )


def _failed(op: Op, why: str) -> FormatError | InputError:
    """No check before the call covers a size that depends on data."""
    if op.type in selection.SIZED_BY_DATA or data_sizes.in_shapes((*op.inputs, *op.outputs)):
        return InputError(
            f"node {op.origin[:80]} fails at the sizes that the data gives: {why}. "
            "The inputs may break a torch._check, or another assumption of the export"
        )
    return _damaged(op, why)


def _damaged(op: Op, why: str) -> FormatError:
    return FormatError(
        f"the host operation {op.type[:40]!r} of node {op.origin[:80]} makes no sense: {why}. "
        "The file is damaged; lower the model again"
    )
