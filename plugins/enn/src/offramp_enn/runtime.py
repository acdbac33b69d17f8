"""Runs a partition on the NPU, or in the simulator."""

from collections.abc import Mapping, Sequence

from offramp.sdk import Array, Delegate, EngineError, OfframpError, RunSettings, RuntimeAdapter
from offramp_enn import installation
from offramp_enn.binding import device
from offramp_enn.indices import IndexGuard
from offramp_enn.legalize import engine_graph
from offramp_enn.options import CHIPSETS
from offramp_enn.simulator import Simulator


class EnnRuntime(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        graph = engine_graph(delegate)
        self._guard = IndexGuard(graph)
        self._engine: Simulator | device.Model
        if settings.simulate:
            self._engine = Simulator(graph, fp16=delegate.options.simulate_fp16)
            self.has_full_range = not delegate.options.simulate_fp16
        elif delegate.compiled is None:
            raise EngineError(
                "this ENN partition is not compiled yet: lower the model again "
                f"with {installation.ROOT_VARIABLE} set to Samsung's SDK"
            )
        else:
            # A model that was compiled from version 1 has buffers for int64 indices.
            inputs = delegate.inputs if delegate.payload_version == 1 else graph.inputs
            try:
                self._engine = device.Model(delegate.compiled.data, inputs, graph.outputs)
            except EngineError as error:
                _require_chipset(delegate.options.chipset, error)
                raise

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        self._guard.check(inputs)
        return self._engine.run(inputs)

    def close(self) -> None:
        self._engine.close()


def _require_chipset(chipset: str, error: EngineError) -> None:
    """Explains a model that does not open, if it was compiled for another chip."""
    from offramp_enn.machine import android_property

    chip = android_property("ro.soc.model").upper().removeprefix("S5")
    if chip in CHIPSETS and chip != chipset:
        raise OfframpError(
            f"{error}. The model is compiled for {chipset}, and this phone has an {chip}: "
            f"lower it again with the option chipset={chip!r}"
        ) from None
