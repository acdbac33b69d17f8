"""`offramp new-backend`."""

import dataclasses
import os
import shlex
from pathlib import Path

import click

from offramp._tools.cli.options import echo_json, json_option
from offramp._tools.scaffold.names import names_for
from offramp._tools.scaffold.writing import render, write


@click.command("new-backend")
@click.argument("name")
@click.option(
    "--dir",
    "directory",
    type=click.Path(readable=False),
    metavar="DIR",
    help="A new or empty folder for the package. The default is ./offramp-NAME.",
)
@json_option
def new_backend(name: str, directory: str | None, as_json: bool) -> None:
    """Write an installable package for a new backend.

    It works as it is: it takes a few operators, runs them in NumPy, and has tests. NAME is in
    lower case, such as acme or acme-npu. Nothing is ever overwritten.
    """
    names = names_for(name)
    folder = Path(os.path.realpath(os.path.expanduser(directory or names.distribution)))
    files = render(names)
    write(files, folder)
    paths = [path.as_posix() for path in files]
    steps = [
        shlex.join(["cd", str(folder)]),
        shlex.join(["pip", "install", "-e", ".[test]"]),
        "pytest",
        f"offramp conform {name}",
    ]
    if as_json:
        written = {"directory": str(folder), "files": paths, "next_steps": steps}
        echo_json(dataclasses.asdict(names) | written)
        return
    click.echo("\n  ".join([f"Wrote {names.distribution} in {folder}:", *paths]))
    click.echo("\n  ".join(["\nNext, in the environment that has Offramp:", *steps]))
