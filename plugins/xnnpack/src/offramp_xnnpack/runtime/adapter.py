"""The runtime adapter. It builds a network for each set of sizes, and keeps the recent ones."""

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from offramp.sdk import Array, Delegate, OpTime, RunSettings, RuntimeAdapter, Subgraph
from offramp_xnnpack.rewrites.patches import copy_patches
from offramp_xnnpack.rewrites.streaming import stream_weights
from offramp_xnnpack.rewrites.sums import stage_sums
from offramp_xnnpack.rewrites.winograd import expand_winograd
from offramp_xnnpack.runtime.common import Common
from offramp_xnnpack.runtime.engine import Engine
from offramp_xnnpack.runtime.hazards import Hazards
from offramp_xnnpack.runtime.network import Network
from offramp_xnnpack.runtime.packing import WeightsCache
from offramp_xnnpack.selftest import has_fp16_kernels, tested_library
from offramp_xnnpack.sizing import check_types, with_sizes

if TYPE_CHECKING:
    from offramp_xnnpack.rewrites.fp16 import RangeChecks

KEPT_NETWORKS = 64
KEPT_BYTES = 128 << 20


class _Partition:
    """A decoded payload. Replicas share it, since packed weights are found by their address."""

    def __init__(self, delegate: Delegate, weights: WeightsCache, widen: bool) -> None:
        self.payload = delegate.graph()
        self.fp16_checks: RangeChecks | None = None
        if delegate.options.fp16:
            from offramp_xnnpack.rewrites import fp16

            self.payload, self.fp16_checks = fp16.take_checks(self.payload)
        self.graph = expand_winograd(self.payload)
        check_types(self.graph)
        # XNNPACK's own fallback converts weights into temporaries, whose addresses would
        # collide in the weights cache.
        if delegate.options.fp16 and (widen or not has_fp16_kernels()):
            self.payload = fp16.to_float32(self.payload, weights.widened)
            self.graph, self.fp16_checks = expand_winograd(self.payload), None

    @functools.cached_property
    def hazards(self) -> Hazards:
        """Lazy, because `with_sizes` must validate the operations first."""
        return Hazards(self.payload, self.fp16_checks)


class XnnpackAdapter(RuntimeAdapter):
    # A call that leaves the range of fp16 runs again in float32.
    has_full_range = True
    concurrent = True

    def __init__(self, delegate: Delegate, settings: RunSettings, *, widen: bool = False) -> None:
        """With `widen`, an fp16 payload runs in float32."""
        super().__init__(delegate, settings)
        if "xnnpack" not in settings.common:
            settings.common["xnnpack"] = Common(tested_library(), settings.threads)
        common: Common = settings.common["xnnpack"]
        with common.lock:
            if (delegate, widen) not in settings.common:
                settings.common[delegate, widen] = _Partition(delegate, common.weights, widen)
        self._partition: _Partition = settings.common[delegate, widen]
        self._graph = self._partition.graph
        self._output_count = len(self._graph.outputs)
        self._dynamic = any(op.is_dynamic for op in self._graph.ops)
        self._networks: OrderedDict[Hashable, Network] = OrderedDict()
        self._in_float32: XnnpackAdapter | None = None
        if "engine" not in settings.shared:
            settings.shared["engine"] = Engine(tested_library(), settings.threads, common)
        self._engine: Engine = settings.shared["engine"]
        try:
            self._engine.users.add(self)
            if not self._dynamic:
                self._only = self._build((), {})
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        if self._dynamic:
            key = tuple(sizes.items())
            network = self._networks.get(key) or self._build(key, sizes)
            self._networks.move_to_end(key)
        else:
            network = self._only
        if not self._partition.hazards.in_inputs(inputs):
            results = network.run(inputs)
            if len(results) == self._output_count or math.isfinite(results.pop().item()):
                return results
        if self._partition.fp16_checks is None:
            return self._run_reference(inputs, sizes)
        if self._in_float32 is None:
            self._in_float32 = XnnpackAdapter(self.delegate, self.settings, widen=True)
        return self._in_float32.run(inputs, sizes)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        network = self._network(sizes, timed=True)
        with closing(network):
            network.run(inputs)  # The first run of a network fills its indirection buffers.
            network.run(inputs)
            return network.times()

    def close(self) -> None:
        if self._in_float32:
            self._in_float32.close()
        while self._networks:
            self._networks.popitem()[1].close()
        self._engine.users.discard(self)
        if not self._engine.users:
            self.settings.shared.pop("engine", None)
            self._engine.close()

    def _run_reference(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        from offramp_xnnpack.runtime.reference import run_reference

        def native(graph: Subgraph, arrays: list[Array]) -> list[Array]:
            with closing(Network(self._engine, graph, with_sizes(graph, sizes))) as network:
                return network.run(arrays)

        return run_reference(self._partition.payload, inputs, sizes, native)

    def _network(self, sizes: Mapping[str, int], *, timed: bool = False) -> Network:
        checked = with_sizes(self._graph, sizes)
        graph = stage_sums(self._graph, sizes)
        if not timed:
            graph = self._partition.hazards.with_alarm(graph, sizes) or graph
        graph = copy_patches(stream_weights(graph, sizes), sizes)
        sized = checked if graph is self._graph else with_sizes(graph, sizes, checked)
        return Network(self._engine, graph, sized, timed=timed)

    def _build(self, key: Hashable, sizes: Mapping[str, int]) -> Network:
        networks = self._networks
        networks[key] = self._network(sizes)
        while len(networks) > KEPT_NETWORKS or (
            len(networks) > 2 and sum(kept.overhead for kept in networks.values()) > KEPT_BYTES
        ):
            networks.popitem(last=False)[1].close()
        return networks[key]
