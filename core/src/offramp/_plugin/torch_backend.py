"""The entry point of the built-in `torch` backend, which `_runtime/fallback.py` implements."""

from offramp._plugin.backend import Backend
from offramp._plugin.delegate import RuntimeAdapter
from offramp._plugin.hookspecs import hookimpl


@hookimpl
def offramp_backend() -> Backend:
    return Backend("torch", description="PyTorch itself, for whatever is left", dynamic_shapes=True)


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp._runtime.fallback import TorchAdapter

    return TorchAdapter
