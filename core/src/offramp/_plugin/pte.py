"""How a backend's partitions become the delegates of an ExecuTorch program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from offramp._ir.subgraph import Op
from offramp._plugin.delegate import Delegate


@dataclass(frozen=True, kw_only=True)
class PteDelegate:
    """One call in a `.pte` file. It takes the partition's inputs and gives its outputs, in order.

    Attributes:
        backend_id: The name that the backend has in ExecuTorch's runtime.
        payload: The bytes that it loads.
        compile_specs: The settings that it is given with them.
        named_data: Blobs stored beside the payload. The keys are shared by the whole file, and by
            the runtime's caches: derive each from its content.
        id_offset: For a runtime that caches delegates by an id in their payload, the position of
            that id's 8 bytes. The core fills them with a positive little-endian number that depends
            on the whole file and on the delegate's place in it.
    """

    backend_id: str
    payload: bytes = field(repr=False)
    compile_specs: Mapping[str, bytes] = field(default_factory=dict)
    named_data: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    id_offset: int | None = None


class PteWriter:
    """Writes partitions for ExecuTorch's runtime.

    Attributes:
        options: The backend's options.
        runs_on_host: Set this if the `executorch` package runs these delegates on any machine, so
            that each file can be tried.
        method: During `write`, the name in the file of the method that calls the delegate.
    """

    runs_on_host: bool = False
    method: str = "forward"

    def __init__(self, options: Any) -> None:
        self.options = options

    def validate(self, op: Op) -> str | None:
        """A reason if that runtime cannot run a recorded operation. It refuses the node."""
        return None

    def write(self, delegate: Delegate, sizes: Mapping[str, int]) -> PteDelegate:
        """Translate a serialized and compiled partition. `sizes` are those of the example call."""
        raise NotImplementedError
