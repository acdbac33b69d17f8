"""The `offramp` command. Each subcommand is the function of its name, in the module of its name."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import click

from offramp._errors import OfframpError

COMMANDS = [
    "backends",
    "lower",
    "tune",
    "run",
    "generate",
    "explain",
    "check",
    "bench",
    "conform",
    "new-backend",
]
# The library's errors name Python arguments. These are the flags for them.
_FLAGS = {
    "simulate=True": "--simulate",
    "fallback=False": "--no-fallback",
    'quantize="int8"': "--quantize int8",
    "with method=": "with --method",
    "List it in backends= too": "List it with --backend too",
    "max_error ": "--max-error ",
    "verify=False": "--no-verify",
    "exclude_ops or exclude_modules": "--exclude-op or --exclude-module",
    "import the module that registers it before the call": "name the module that registers it "
    "with --import",
    "an iterable of argument tuples, such as calibration=[(x1,), (x2,)], made of": "--calibration "
    "with files of",
}


class _Commands(click.Group):
    """Imports only the subcommand that is asked for, and keeps errors to a line or two."""

    def main(self, *args: Any, standalone_mode: bool = True, **settings: Any) -> Any:
        settings["obj"] = SimpleNamespace(exits=standalone_mode)
        return super().main(*args, standalone_mode=standalone_mode, **settings)  # type: ignore[call-overload]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _short_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _short_errors(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.UsageError as error:
        hint = f"\nSee '{error.ctx.command_path} --help'." if error.ctx else ""
        raise click.UsageError(error.format_message() + hint) from error
    except OfframpError as error:
        message = str(error)
        for argument, flag in _FLAGS.items():
            message = message.replace(argument, flag)
        raise click.ClickException(message) from error
    except OSError as error:
        raise click.ClickException(str(error)) from error
    except MemoryError as error:
        raise click.ClickException(f"out of memory. {error}") from error
    except KeyboardInterrupt:
        # click would exit with 1, which `check` and `conform` use for a mismatch.
        click.echo("\nInterrupted.", err=True)
        raise click.exceptions.Exit(130) from None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="offramp")
def main() -> None:
    """Split an exported PyTorch model between a vendor's engine and PyTorch, and run it.

    \b
      offramp lower model.pt2 -o model.offramp --backend NAME
      offramp explain model.offramp
      offramp run model.offramp input.npy -o output.npy
    """
