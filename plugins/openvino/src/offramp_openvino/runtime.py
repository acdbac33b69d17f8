"""Runs a partition in an infer request."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offramp.sdk import (
    Array,
    Delegate,
    DeviceBuffer,
    EngineError,
    FormatError,
    InputError,
    OpTime,
    RunSettings,
    RuntimeAdapter,
    Value,
    evaluate,
)
from offramp_openvino import binding
from offramp_openvino.compiler import EMPTY, OVERFLOW, dynamic_depth
from offramp_openvino.engine import Build, Engine
from offramp_openvino.hazards import MODERATE, is_moderate

_NOT_WORK = ("Constant", "Input", "Output", "Parameter", "Result")


class _State(DeviceBuffer):
    """Memory that the CPU device reads without a copy. Only what is written is checked for NaN."""

    in_place = True

    def __init__(self, value: Value) -> None:
        self.array = np.empty(value.fixed_shape, value.dtype)
        self.tensor = binding.tensor(self.array)
        self.is_moderate = False

    def read(self) -> Array:
        return self.array

    def write(self, array: Array) -> None:
        self.array[...] = array
        self.is_moderate = is_moderate(array)


def _array(item: Any) -> Any:
    return item.array if isinstance(item, _State) else item


class OpenVinoAdapter(RuntimeAdapter):
    concurrent = True

    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        if delegate not in settings.common:
            settings.common[delegate] = Engine(delegate, settings)
        self._engine: Engine = settings.common[delegate]
        graph = self._engine.graph
        self._positions = {value: n for n, value in enumerate(graph.inputs)}
        self._floats = {n for n, value in enumerate(graph.inputs) if value.dtype == "float32"}
        self._results = {value: n for n, value in enumerate(self._engine.results)}
        self._indices = [op for op in graph.ops if op.type == "Indices"]
        self._depths = {n for n in map(dynamic_depth, graph.ops) if n is not None}
        self._build: Build | None = None
        self._request: Any = None
        self._profiled: tuple[Build, Any, dict[str, Any], Iterator[int]] | None = None
        self._was_profiled = False
        binding.owners.add(self)

    def allocate_state(self, name: str, value: Value) -> DeviceBuffer | None:
        return _State(value) if value.dtype == "float32" else None

    def run_into(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        engine, states = self._engine, [y for y in outputs if isinstance(y, _State)]
        for state in states:
            state.intact = True
        self._profiled, self._was_profiled = self._profiled if self._was_profiled else None, False
        engine.calls.add(self)
        try:
            # A new state goes to an array first, since the engine may still be reading the old one.
            direct = [outputs[n] for n in engine.direct]
            arrays = [np.empty_like(y.array) if isinstance(y, _State) else y for y in direct]
            unbounded = self._unbounded(inputs, sizes)
            while True:
                build = engine.build_for(unbounded, len(engine.calls))
                if build is not self._build:
                    self._request, self._build = build.model.create_infer_request(), build
                if self._infer(self._request, build, inputs, arrays, sizes):
                    break
                unbounded |= {OVERFLOW}
        finally:
            engine.calls.discard(self)
        for state in states:
            state.intact = False
        self._update(inputs, outputs, arrays)
        for target, array in zip(direct, arrays, strict=True):
            if target is not array:
                target.write(array)

    def _unbounded(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> frozenset[int]:
        known = self._build.unbounded if self._build else frozenset()
        if not all(evaluate(depth, sizes) for depth in self._depths):
            known |= {EMPTY}
        return known.union(
            n
            for n in self._floats - known
            if not (x.is_moderate if isinstance(x := inputs[n], _State) else is_moderate(x))
        )

    def _infer(
        self,
        request: Any,
        build: Build,
        inputs: Sequence[Any],
        outputs: Sequence[Array],
        sizes: Mapping[str, int],
    ) -> bool:
        """False if the call needs a build with guards against overflow."""
        self._check_indices(inputs, sizes)
        given = [x.tensor if isinstance(x, _State) else binding.tensor(x) for x in inputs]
        given += [binding.tensor(np.array([evaluate(n, sizes)], np.int64)) for n in build.sizes]
        wanted = [binding.tensor(array) for array in outputs]
        try:
            request.set_input_tensors(dict(enumerate(given)))
            request.set_output_tensors(dict(enumerate(wanted)))
            # Only an asynchronous call goes to whichever stream is free.
            if build.streams > 1:
                try:
                    request.start_async()
                finally:
                    request.wait()
            else:
                request.infer(share_outputs=True)
        except RuntimeError as error:
            self._build = None
            raise EngineError(f"OpenVINO failed: {error}") from error
        if sizes and any(tuple(t.shape) != y.shape for t, y in zip(wanted, outputs, strict=True)):
            raise EngineError("OpenVINO gave a result of another shape than the model's")
        if build.norms or build.checks:
            found = request.get_output_tensor(len(self._results)).data
            if not (found[: build.norms] < MODERATE).all():
                return False
            if not np.isfinite(found).all():
                raise InputError(
                    "NaN or infinity reached a quantized layer, and integers hold neither"
                )
        return True

    def _check_indices(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> None:
        """OpenVINO truncates an index to 32 bits, and reads zeros if it is out of range."""
        limits = {(self._positions[op.inputs[0]], *op.attributes.values()) for op in self._indices}
        for position, size, wraps in limits:
            indices, count = inputs[position], evaluate(size, sizes)
            for index in (int(indices.min()), int(indices.max())) if indices.size else ():
                if not -count * wraps <= index < count:
                    raise InputError(f"index {index} is out of range for an axis of size {count}")

    def _update(self, inputs: Sequence[Any], outputs: Sequence[Any], arrays: list[Array]) -> None:
        """Scatter into the caches, in place where a state is both the input and the output."""

        def result(value: Value) -> Any:
            n = self._results[value]
            return arrays[n] if n < len(arrays) else self._request.get_output_tensor(n).data

        jobs = [
            (op, inputs[self._positions[op.inputs[0]]], outputs[position])
            for position, op in self._engine.updates.items()
        ]
        # Two states may swap, so read every source before any is overwritten.
        copies = [(new, np.array(_array(old))) for _, old, new in jobs if old is not new]
        for new, contents in copies:
            _array(new)[...] = contents
            if isinstance(new, _State):
                new.is_moderate = is_moderate(contents)
        for op, _, new in jobs:
            values, before = result(op.inputs[2]), (slice(None),) * op.inputs[3].data.item()
            try:
                _array(new)[(*before, result(op.inputs[1]))] = values
            except (IndexError, ValueError) as error:
                raise FormatError(
                    f"the OpenVINO payload has an invalid scatter: {error}"
                ) from error
            if isinstance(new, _State):
                new.is_moderate &= is_moderate(values)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        """With a second compiled model, which is kept for as long as each call is profiled."""
        if self._profiled is None:
            build = self._engine.compile(self._unbounded(inputs, sizes), 1, profile=True)
            request = build.model.create_infer_request()
            self._infer(request, build, inputs, (), sizes)
            first = {each.node_name: each.real_time for each in request.profiling_info}
            self._profiled = build, request, first, itertools.count(2)
        build, request, first, counter = self._profiled
        self._infer(request, build, inputs, (), sizes)
        # The counters are means over all runs, and the first also packs weights and makes kernels.
        runs, self._was_profiled = next(counter), True
        origins = {op.origin for op in self._engine.graph.ops}
        return [
            OpTime(
                type=f"{each.node_type} ({each.exec_type})",
                origin=origin if (origin := each.node_name.partition("#")[0]) in origins else "",
                seconds=max(
                    0.0,
                    (runs * each.real_time - first[each.node_name]).total_seconds() / (runs - 1),
                ),
            )
            for each in request.profiling_info
            if each.exec_type != "undef" and each.node_type not in _NOT_WORK
        ]

    def close(self) -> None:
        self._request = self._build = self._profiled = None
