"""Runs a partition on the NPU, or in the simulator."""

from collections.abc import Mapping, Sequence

from offramp.sdk import Array, Delegate, EngineError, RunSettings, RuntimeAdapter
from offramp_enn import installation
from offramp_enn.binding import device
from offramp_enn.indices import IndexGuard
from offramp_enn.simulator import Simulator
from offramp_enn.validation.payload import checked


class EnnRuntime(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        graph = checked(delegate.graph())
        self._guard = IndexGuard(graph)
        self._engine: Simulator | device.Model
        if settings.simulate:
            self._engine = Simulator(graph, fp16=delegate.options.simulate_fp16)
            self.has_full_range = not delegate.options.simulate_fp16
        elif delegate.compiled is None:
            raise EngineError(
                "this ENN partition is not compiled yet: lower the model again on x86-64 Linux, "
                f"with {installation.ROOT_VARIABLE} set to Samsung's SDK"
            )
        else:
            self._engine = device.Model(delegate.compiled.data, graph.inputs, graph.outputs)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        self._guard.check(inputs)
        return self._engine.run(inputs)

    def close(self) -> None:
        self._engine.close()
