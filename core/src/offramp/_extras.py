"""Checks for the optional dependencies that the package's extras install."""

import importlib.util
import sys

from offramp._errors import OfframpError


def has_torch() -> bool:
    """Tell whether torch can be imported, without importing it."""
    if "torch" in sys.modules:
        return sys.modules["torch"] is not None
    try:
        spec = importlib.util.find_spec("torch")
    except ImportError:
        return False
    # A bare folder named torch, which an uninstall can leave behind, has no origin.
    return spec is not None and spec.origin is not None


def require_torch(what: str) -> None:
    """Raise an error that says what to install if `what` cannot run because torch is absent."""
    if not has_torch():
        raise OfframpError(
            f"{what} needs PyTorch, which is not installed: "
            "run pip install '.[torch]' in a clone of Offramp"
        )
