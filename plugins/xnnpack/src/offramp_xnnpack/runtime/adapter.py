"""The runtime adapter. It builds a network for each set of sizes, and keeps the recent ones."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing

from offramp.sdk import Array, Delegate, OpTime, RunSettings, RuntimeAdapter
from offramp_xnnpack.rewrites.patches import copy_patches
from offramp_xnnpack.rewrites.streaming import stream_weights
from offramp_xnnpack.runtime.engine import Engine
from offramp_xnnpack.runtime.network import Network
from offramp_xnnpack.runtime.sizing import SizedGraph, check_types, with_sizes
from offramp_xnnpack.selftest import tested_library

KEPT_NETWORKS = 64
KEPT_BYTES = 128 << 20


class XnnpackAdapter(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        self._graph = delegate.graph()
        check_types(self._graph)
        self._dynamic = any(op.is_dynamic for op in self._graph.ops)
        self._networks: OrderedDict[Hashable, Network] = OrderedDict()
        if "engine" not in settings.shared:
            settings.shared["engine"] = Engine(tested_library(), settings.threads)
        self._engine: Engine = settings.shared["engine"]
        self._engine.users += 1
        if not self._dynamic:
            try:
                self._only = self._build((), {})
            except BaseException:
                self.close()
                raise

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        if not self._dynamic:
            return self._only.run(inputs)
        key = tuple(sizes.items())
        network = self._networks.get(key) or self._build(key, sizes)
        self._networks.move_to_end(key)
        return network.run(inputs)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        network = Network(self._engine, self._graph, self._sized(sizes), timed=True)
        with closing(network):
            network.run(inputs)  # The first run of a network fills its indirection buffers.
            network.run(inputs)
            return network.times()

    def close(self) -> None:
        while self._networks:
            self._networks.popitem()[1].close()
        self._engine.users -= 1
        if not self._engine.users:
            self.settings.shared.pop("engine").close()

    def _sized(self, sizes: Mapping[str, int]) -> SizedGraph:
        checked = with_sizes(self._graph, sizes)
        graph = self._graph
        for rewrite in (stream_weights, copy_patches):
            graph = rewrite(graph, sizes) or graph
        return checked if graph is self._graph else with_sizes(graph, sizes)

    def _build(self, key: Hashable, sizes: Mapping[str, int]) -> Network:
        networks = self._networks
        networks[key] = Network(self._engine, self._graph, self._sized(sizes))
        while len(networks) > KEPT_NETWORKS or (
            len(networks) > 2 and sum(kept.overhead for kept in networks.values()) > KEPT_BYTES
        ):
            networks.popitem(last=False)[1].close()
        return networks[key]
