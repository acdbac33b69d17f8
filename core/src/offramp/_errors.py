"""The exceptions that Offramp raises."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

RefusalKind: TypeAlias = Literal[
    "no_visitor",
    "unsupported",
    "excluded",
    "placed",
    "data_dependent",
    "not_worthwhile",
    "ran_in_float",
    "engine_error",
    "wrong_result",
]


class OfframpError(Exception):
    """The base of every error that Offramp raises."""


class InputError(OfframpError):
    """A call's arguments do not fit the program."""


class FormatError(OfframpError):
    """A file or a payload is damaged, is not Offramp's, or is newer than this release."""


class PluginError(OfframpError):
    """A plugin is missing, broken or incompatible, or has a bug."""


class EngineError(OfframpError):
    """A vendor's library is missing, rejected its work, crashed or ran out of time.

    `origins` names the nodes at fault, by the `origin` of their operations. While lowering, just
    those move to the next backend. Without it, the core searches the partition for them.
    """

    origins: tuple[str, ...] = ()

    def __init__(self, *args: object, origins: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.origins = (origins,) if isinstance(origins, str) else tuple(origins)


class Refused(OfframpError):
    """A backend cannot compute a node exactly. The message is the reason that the plan shows.

    `kind` is the `Refusal.kind` that the plan shows. A visitor needs only the default.
    """

    def __init__(self, *args: object, kind: RefusalKind = "unsupported") -> None:
        super().__init__(*args)
        self.kind: RefusalKind = kind
