"""The options that several commands share."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import typing
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from offramp._errors import OfframpError
from offramp._format.kinds import Kind, check_output
from offramp._tools.cli.streams import stdout_to_stderr

if TYPE_CHECKING:
    from offramp._plugin.discovery import ConfiguredBackend
    from offramp._tools.cli.inputs import Source


class _NewFile(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # As a `Path`, "results/" would lose its slash and become a file.
        if os.fspath(value) == "-" or not os.path.basename(value):
            self.fail(f"{value!r} is not the name of a file.", param, ctx)
        return super().convert(value, param, ctx)


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = _NewFile(dir_okay=False, path_type=Path)

_WORDS = {"true": True, "false": False, "none": None}
_STDOUT = "offramp.stdout"


def parse_backend(text: str) -> ConfiguredBackend:
    """A backend with checked options, from "NAME" or "NAME:OPTION=VALUE,OPTION=VALUE"."""
    from offramp._plugin.discovery import backend

    name, options = _parse_settings(text, "options")
    return backend(name, **options)


def _parse_settings(text: str, field: str) -> tuple[str, dict[str, Any]]:
    """A backend's name, and values for the dataclass in that field of its `Backend`."""
    from offramp._plugin.discovery import plugin

    name, _, settings = text.partition(":")
    with stdout_to_stderr():  # A plugin may print as it is imported.
        hints = typing.get_type_hints(getattr(plugin(name).backend, field))
    options = {}
    for setting in filter(None, settings.split(",")):
        option, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise OfframpError(f"{setting!r} has no value; write {name}:{option}=VALUE")
        if option in options:
            raise OfframpError(f"the option {option!r} is given twice in {text}")
        options[option] = _parse_value(value, hints.get(option))
    return name, options


def _use_run_options(context: click.Context, _o: click.Parameter, texts: Sequence[str]) -> None:
    """Put the run options into effect for the whole command."""
    if not texts:
        return
    from offramp._plugin import discovery, run_options

    given: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, options = _parse_settings(text, "run_options")
        if not options:
            raise click.BadParameter(f"{text!r} is not of the form BACKEND:OPTION=VALUE.")
        if repeated := options.keys() & given.setdefault(name, {}).keys():
            raise click.BadParameter(f"{name}:{min(repeated)} is given twice.")
        given[name] |= options
    # The root context is closed even if a later argument is invalid.
    context.find_root().with_resource(run_options.using(discovery.checked_run_options(given)))


def _parse_value(text: str, hint: Any) -> Any:
    """Parse an option's value. It stays a string if the option takes one, as in "chip=9955"."""
    choices = (hint, *typing.get_args(hint))
    if text.lower() == "none" and type(None) in choices:
        return None
    if str in choices or text in choices:
        return text
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


def _parse_backends(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> list[ConfiguredBackend] | None:
    return [parse_backend(text) for text in texts] or None


def _pairs(texts: Sequence[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{text!r} is not of the form {form}.")
        if key in pairs:
            raise click.BadParameter(f"{key!r} is given twice.")
        pairs[key] = value
    return pairs


def _parse_sizes(_c: click.Context, _o: click.Parameter, texts: Sequence[str]) -> Any:
    try:
        pairs = _pairs(texts, "INPUT:AXIS=32,64").items()
        return {key: [int(size) for size in sizes.split(",")] for key, sizes in pairs} or None
    except ValueError:
        raise click.BadParameter("sizes are whole numbers with commas between, as 32,64.") from None


def _parse_metadata(_c: click.Context, _o: click.Parameter, texts: Sequence[str]) -> Any:
    metadata = {}
    for text in texts:
        if "=" in text and not os.path.isfile(text):
            ((key, value),) = _pairs([text], "KEY=VALUE").items()
            metadata[key] = value
            with contextlib.suppress(ValueError):
                metadata[key] = json.loads(value, parse_constant=str)
            continue
        try:
            entries = json.loads(Path(text).read_bytes())
        except (OSError, ValueError) as error:
            raise click.BadParameter(f"{text} is not KEY=VALUE or a JSON file: {error}") from None
        if not isinstance(entries, dict):
            raise click.BadParameter(f"{text} must hold a JSON object.")
        metadata |= entries
    return metadata or None


def named_files(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[Source]:
    """Parses PATH or METHOD=PATH. The path must exist."""
    from offramp._tools.cli.inputs import source_of  # It imports NumPy.

    existing = click.Path(exists=True, dir_okay=option.name == "calibration", path_type=Path)
    sources = map(source_of, texts)
    return [(name, existing(path, option, context)) for name, path in sources]


def calibration_paths(settings: Mapping[str, Any]) -> list[Path]:
    return [path for _, path in settings["calibration"]]


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that adds all the options, in this order."""
    return lambda command: functools.reduce(lambda c, add: add(c), reversed(options), command)


# These reach a command under the names that `offramp.partition` takes. `calls.resolved` gives
# them its values.
partitioning = _together(
    click.option(
        "-b",
        "--backend",
        "backends",
        metavar="NAME[:OPTION=VALUE,...]",
        multiple=True,
        callback=_parse_backends,
        help="A backend to try; repeat it for several, in order. The default is those that "
        "run on this machine.",
    ),
    click.option(
        "--exclude-op",
        "exclude_ops",
        metavar="OP",
        multiple=True,
        help="Leave an operator, such as aten.gelu, to PyTorch. Repeatable.",
    ),
    click.option(
        "--exclude-module",
        "exclude_modules",
        metavar="PATH",
        multiple=True,
        help="Leave a submodule, such as encoder.layer.0, to PyTorch. Repeatable.",
    ),
    click.option(
        "--place",
        metavar="MODULE=BACKEND",
        multiple=True,
        callback=lambda _context, _option, texts: _pairs(texts, "MODULE=BACKEND") or None,
        help="Run a submodule on that backend. It is an error if the backend refuses. Repeatable.",
    ),
    click.option(
        "--size",
        "sizes",
        metavar="INPUT:AXIS=N,...",
        multiple=True,
        callback=_parse_sizes,
        help="Build a static variant for each of these sizes of a dynamic axis, as in "
        "input_ids:1=32,64. The size's own name will do for INPUT:AXIS. Repeatable.",
    ),
    click.option(
        "--fallback/--no-fallback",
        default=True,
        help="Whether PyTorch may run what no backend takes. If not, that is an error.",
    ),
)
calibrating = _together(
    click.option(
        "--calibration",
        metavar="[METHOD=]PATH",
        multiple=True,
        callback=named_files,
        help="Real inputs: an .npy or .npz file of one call, or of calls stacked on a new "
        "first axis, or a folder of such files. Repeatable.",
    ),
    click.option(
        "--keep-float",
        metavar="PATH",
        multiple=True,
        callback=lambda _context, _option, paths: paths or None,
        help="Do not quantize this submodule, but keep it on the backend. Repeatable.",
    ),
    click.option(
        "--max-error",
        type=float,
        metavar="ERROR",
        help="Keep layers in float until the relative L2 error on the calibration data is "
        "within this, such as 0.02.",
    ),
)
quantizing = _together(
    click.option(
        "--quantize",
        metavar="SCHEME",
        help="One of the first backend's schemes, such as int8, int8-dynamic or int4.",
    ),
    calibrating,
)


def any_given(settings: Mapping[str, Any]) -> bool:
    """Whether the command line has any of these options."""
    source = click.get_current_context().get_parameter_source
    return any(source(name) is not click.core.ParameterSource.DEFAULT for name in settings)


def _reserve_stdout(context: click.Context, _option: click.Parameter, as_json: bool) -> bool:
    """Keep what a plugin or a model prints out of the JSON."""
    if as_json:
        # A library may also print as the process exits.
        diverted = stdout_to_stderr(until_exit=bool(context.obj and context.obj.exits))
        context.meta[_STDOUT] = context.with_resource(diverted)
    return as_json


import_option = click.option(
    "--import",
    "modules",
    metavar="MODULE",
    multiple=True,
    help="Import a module that registers the model's custom operators or classes, such as "
    "transformers.modeling_outputs or one in the current folder. Repeatable.",
)
method_option = click.option(
    "--method", metavar="NAME", help="One of the program's methods, if it has several."
)
metadata_option = click.option(
    "--metadata",
    metavar="KEY=VALUE|FILE.json",
    multiple=True,
    callback=_parse_metadata,
    help="Data to save with the program. A VALUE that is not JSON is a string. Repeatable.",
)
pickle_option = click.option(
    "--allow-pickle",
    is_flag=True,
    help="Trust the .pt2: let PyTorch run its pickles, and any other code in it. Only a file "
    "that holds Python objects, such as tensor subclasses, needs this.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print the result as JSON."
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="The threads that an engine may use. The default is one for each CPU, up to 8.",
)
run_option = click.option(
    "--run-option",
    metavar="BACKEND:OPTION=VALUE,...",
    multiple=True,
    expose_value=False,
    callback=_use_run_options,
    help="A backend's setting for this machine, such as a device or a cache folder. It is never "
    "saved. `offramp backends` lists them. Repeatable.",
)
verify_option = click.option(
    "--verify/--no-verify",
    default=None,
    help="Compare each partition with PyTorch on the example inputs, and move wrong nodes to the "
    "next backend. Each backend has its own default.",
)
simulate_option = click.option(
    "--simulate", is_flag=True, help="Allow a simulator or emulator where the engine is absent."
)


def echo_json(data: Any) -> None:
    """JSON has no NaN or infinity, so those become null."""
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    click.echo(json.dumps(finite, indent=2), click.get_current_context().meta[_STDOUT])


def check_outputs(outputs: Iterable[tuple[Path | None, Kind]], sources: Sequence[Path]) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would destroy a file."""
    wanted = [(output, kind) for output, kind in outputs if output]
    # Many file systems ignore letter case, and how an accent is encoded.
    places = {unicodedata.normalize("NFC", os.path.realpath(path)).casefold() for path, _ in wanted}
    if len(places) < len(wanted):
        raise click.UsageError(f"Two options would write {wanted[0][0]}.")
    for output, kind in wanted:
        if not output.parent.is_dir():
            raise OfframpError(f"cannot write {output}: there is no folder {output.parent}")
        if output.exists() and not output.is_file():
            raise OfframpError(f"cannot write {output}: it is not a regular file")
        for source in sources:
            if output.exists() and source.exists() and output.samefile(source):
                raise OfframpError(f"writing {output} would replace {source}; choose another name")
        check_output(output, kind)
