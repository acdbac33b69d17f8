"""`Example`, which describes one method to `lower`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Example:
    """The example inputs of one method, for `lower(model, methods={...})`.

    Attributes:
        args: Positional inputs.
        kwargs: Keyword inputs.
        dynamic_shapes: As for `torch.export.export`.
    """

    args: Sequence[Any] | None = ()
    kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    dynamic_shapes: Any = None
