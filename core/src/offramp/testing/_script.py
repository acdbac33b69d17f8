"""The parts of a reproducer that need no torch."""

from offramp._plugin.discovery import ConfiguredBackend
from offramp._plugin.run_options import RunOptions
from offramp._tools.report.data import changed_options


def kit_call(function: str, backend: ConfiguredBackend, options: RunOptions, rest: str) -> str:
    """A call of the kit on `backend`, under the run options. `rest` follows the first argument."""
    given = "".join(f", {key}={item!r}" for key, item in changed_options(backend).items())
    call = f"offramp.testing.{function}(offramp.backend({backend.name!r}{given}), {rest}"
    if own := options.get(backend.name):
        return f"with offramp.testing.run_options({ {backend.name: dict(own)}!r}):\n    {call}"
    return call


def rerun_script(backend: ConfiguredBackend, options: RunOptions, operator: str) -> str:
    """A script that runs the whole operator again."""
    call = kit_call("conform", backend, options, f"[{operator!r}]).assert_ok()")
    return f"import offramp.testing\n\n{call}\n"
