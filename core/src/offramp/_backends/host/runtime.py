"""Runs a host partition. The payload is not trusted: each result is held to its declared type."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from offramp._backends.host.kernels import ALIASING, KERNELS, Result
from offramp._ir.values import NUMPY_DTYPES, SCALAR_DTYPES
from offramp._runtime.clock import clocked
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

# A broadcast takes no memory, so without a limit a tiny file could ask for years of work.
MAX_ELEMENTS = 1 << 33
_KEPT_SIZES = 8
_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in NUMPY_DTYPES},
    **{name: np.dtype(kind) for name, kind in SCALAR_DTYPES.items()},
}
_NONSENSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Step(NamedTuple):
    """An operation at known sizes. `dead` are the values that nothing reads after it."""

    op: Op
    kernel: Callable[..., Any]
    result: Result
    dead: tuple[Value, ...]


class HostRuntime(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        self._graph = graph = delegate.graph()
        for op in graph.ops:
            known = all(value.dtype in _DTYPES for value in (*op.inputs, *op.outputs))
            if op.type not in KERNELS or len(op.outputs) != 1 or not known:
                raise _damaged(op, "it is not an operation of the host")
        self._constants = {v: v.data for op in graph.ops for v in op.inputs if v.is_constant}
        self._aliases = {op.outputs[0] for op in graph.ops if op.type in ALIASING}

        self._dead: dict[Op, tuple[Value, ...]] = {}
        needed = set(graph.outputs)
        for op in reversed(graph.ops):
            self._dead[op] = tuple({*op.inputs, *op.outputs} - needed)
            needed.update(op.inputs)
        self._fixed = {op: self._step(op, {}) for op in graph.ops if not op.is_dynamic}
        self._steps: dict[tuple[tuple[str, int], ...], list[_Step]] = {}

    def _step(self, op: Op, sizes: Mapping[str, int]) -> _Step:
        try:
            result = Result(evaluate(op.outputs[0].shape, sizes), _DTYPES[op.outputs[0].dtype])
            attributes = {name: evaluate(item, sizes) for name, item in op.attributes.items()}
        except _NONSENSE as error:
            raise _damaged(op, f"a size has no value ({error})") from error
        if math.prod(result.shape) > MAX_ELEMENTS:
            raise EngineError(
                f"node {op.origin} makes a tensor of shape {list(result.shape)}, and the host "
                f"backend's limit is {MAX_ELEMENTS} elements; use smaller inputs"
            )
        kernel = functools.partial(KERNELS[op.type], result, **attributes)
        return _Step(op, kernel, result, self._dead[op])

    def _steps_at(self, sizes: Mapping[str, int]) -> list[_Step]:
        key = tuple(sizes.items())
        if key not in self._steps:
            if len(self._steps) == _KEPT_SIZES:
                del self._steps[next(iter(self._steps))]
            ops = self._graph.ops
            self._steps[key] = [self._fixed.get(op) or self._step(op, sizes) for op in ops]
        return self._steps[key]

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        return self._run(self._steps_at(sizes), inputs)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        seconds: list[float] = []
        self._run(clocked(self._steps_at(sizes), seconds), inputs)
        timed = zip(self._graph.ops, seconds, strict=True)
        return [OpTime(type=op.type, origin=op.origin, seconds=took) for op, took in timed]

    @np.errstate(all="ignore")
    def _run(self, steps: Iterable[_Step], inputs: Sequence[Array]) -> Sequence[Array]:
        arrays = self._constants.copy()
        arrays.update(zip(self._graph.inputs, map(np.asarray, inputs), strict=True))
        for op, kernel, result, dead in steps:
            try:
                array = np.asarray(kernel(*[arrays[value] for value in op.inputs]))
            except InputError as error:
                raise InputError(f"node {op.origin}: {error}") from None
            except MemoryError as error:
                raise EngineError(f"node {op.origin} ran out of memory: {error}") from error
            except _NONSENSE as error:
                raise _damaged(op, f"{type(error).__name__}: {error}") from error
            if (array.shape, array.dtype) != result:
                raise _damaged(op, f"it gives {array.dtype}{list(array.shape)}")
            arrays[op.outputs[0]] = array
            for value in dead:
                del arrays[value]
        return [self._owned(value, arrays[value]) for value in self._graph.outputs]

    def _owned(self, value: Value, array: Array) -> Any:
        if value.dtype in SCALAR_DTYPES:
            return array.flat[0].item()
        return array.copy() if value in self._aliases else np.asarray(array, order="C")


def _damaged(op: Op, why: str) -> FormatError:
    return FormatError(
        f"the host operation {op.type[:40]!r} of node {op.origin[:80]} makes no sense: {why}. "
        "The file is damaged; lower the model again"
    )
