"""The built-in `torch` backend, which runs in PyTorch whatever no other backend takes."""

from offramp._plugin.backend import Backend
from offramp._plugin.delegate import RuntimeAdapter
from offramp._plugin.hookspecs import hookimpl


@hookimpl
def offramp_backend() -> Backend:
    return Backend("torch", description="PyTorch itself, for whatever is left", dynamic_shapes=True)


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp._backends.torch.runtime import TorchAdapter

    return TorchAdapter
