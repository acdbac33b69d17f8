"""The built-in `torch` backend, which runs in PyTorch whatever no other backend takes."""

from offramp._errors import OfframpError
from offramp._extras import require_torch
from offramp._plugin.backend import Availability, Backend
from offramp._plugin.delegate import RuntimeAdapter
from offramp._plugin.hookspecs import hookimpl


def _availability() -> Availability:
    try:
        require_torch("it")
    except OfframpError as error:
        return Availability(native=False, compiles=False, reason=str(error))
    return Availability()


@hookimpl
def offramp_backend() -> Backend:
    description = "PyTorch itself, for whatever is left"
    return Backend(
        "torch", description=description, dynamic_shapes=True, availability=_availability
    )


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp._backends.torch.runtime import TorchAdapter

    return TorchAdapter
