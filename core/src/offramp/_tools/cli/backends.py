"""`offramp backends`."""

import dataclasses

import click

from offramp._plugin import discovery
from offramp._tools.cli.options import echo_json, json_option, run_option
from offramp._tools.cli.streams import stdout_to_stderr


@click.command()
@run_option
@json_option
def backends(as_json: bool) -> None:
    """List the installed backends and what each can do here.

    Each comes with its options, its run options, and their defaults. A plugin that does not load
    is listed with the reason, and stops no other.
    """
    with stdout_to_stderr():  # A plugin may print as it is imported.
        found = discovery.backends()
    if as_json:
        echo_json([dataclasses.asdict(backend) for backend in found])
        return
    width = max(len(backend.name) for backend in found) + 2
    for backend in found:
        lines = [f"{_status(backend)} ({backend.package} {backend.version}".rstrip() + ")"]
        lines += filter(None, [backend.description, backend.reason])
        for title, defaults in ("options", backend.options), ("run options", backend.run_options):
            if defaults:
                settings = (f"{name}={value}" for name, value in defaults.items())
                lines.append(f"{title}: {', '.join(settings)}")
        if backend.extensions:
            lines.append(f"extended by: {', '.join(backend.extensions)}")
        name = click.style(backend.name.ljust(width), bold=True)
        click.echo(name + "\n".join(lines).replace("\n", "\n" + " " * width))


def _status(backend: discovery.BackendInfo) -> str:
    if not backend.version:
        return "does not load"
    if backend.can_run:
        runs = "runs here"
    elif backend.stand_in:
        runs = f"runs here only on its {backend.stand_in}, with --simulate"
    else:
        runs = "does not run here"
    return runs if backend.can_compile else f"{runs}; does not compile here"
