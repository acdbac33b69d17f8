"""Which method of a program, and which of its variants, a tool works on."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.executable import FORWARD, Executable
from offramp._program import Method


def method_name(wanted: object, names: Collection[str]) -> str:
    """None means "forward", or else the only method."""
    if wanted is None and (FORWARD in names or len(names) == 1):
        return FORWARD if FORWARD in names else next(iter(names))
    if isinstance(wanted, str) and wanted in names:
        return wanted
    raise OfframpError(
        f"the program has no method {FORWARD if wanted is None else wanted!r}; it has "
        f"{', '.join(names)}. Choose one with method="
    )


def variants_of(method: Method) -> list[Executable]:
    return [variant.executable for variant in method._dispatcher.variants]


def variant_for(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Executable:
    """The variant that this call runs."""
    dispatcher = method._dispatcher
    return dispatcher.choose(dispatcher.general.convention.leaves(args, kwargs)).executable
