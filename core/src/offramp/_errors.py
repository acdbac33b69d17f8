"""The exceptions that Offramp raises."""


class OfframpError(Exception):
    """The base of every error that Offramp raises."""


class InputError(OfframpError):
    """A call's arguments do not fit the program."""


class FormatError(OfframpError):
    """A file or a payload is damaged, is not Offramp's, or is newer than this release."""


class PluginError(OfframpError):
    """A plugin is missing, broken or incompatible, or has a bug."""


class EngineError(OfframpError):
    """A vendor's library is missing, rejected its work, crashed or ran out of time."""


class Refused(OfframpError):
    """A visitor cannot express its node exactly. The message is the reason that the plan shows."""
