"""Hugging Face models in one call. This needs the extras `transformers` and `torch`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offramp.transformers._api import load, lower, to_pte
    from offramp.transformers._model import LoweredModel

__all__ = ["LoweredModel", "load", "lower", "to_pte"]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:
    # Imported on first use, since `offramp generate` uses this package without torch.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from offramp._extras import require_torch
        from offramp.transformers._folder import require_transformers

        require_torch(f"{__name__}.{name}")
        require_transformers(f"{__name__}.{name}")
        module = "_model" if name == "LoweredModel" else "_api"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
