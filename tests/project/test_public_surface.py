"""Holds the public surface to its record, `public_surface.txt`, which has one promise a line.

Run this file with Python to record additions. Signatures are read from the source, since their
`repr` differs between releases of Python.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
import tomllib
import typing
from pathlib import Path

import click
import pytest

import offramp
from offramp._plugin import discovery
from offramp._tools import cli as _cli
from offramp.sdk import ops

RECORD = Path(__file__).with_name("public_surface.txt")
PROJECT = Path(__file__).parents[2] / "pyproject.toml"
MODULES = [
    "offramp",
    "offramp.sdk",
    "offramp.sdk.hookspecs",
    "offramp.sdk.kernels",
    "offramp.sdk.ops",
    "offramp.testing",
    "offramp.transformers",
]
BUNDLED = ["enn", "host", "mps", "openvino", "qnn", "torch", "xnnpack"]
# Only Offramp makes these, so their constructors may change.
RECEIVED = re.compile(
    r"offramp\.(testing\.)?\w+|offramp\.sdk\.(Builder|Sym|ops\.(Call|Named|View))"
)
PROTOCOLS = {"__call__", "__getitem__", "__bool__"}

BROKEN = """\
Released code, plugins and scripts rely on these, and they are gone or have changed:

{}

Bring them back, and add the new thing beside the old. A new argument or field needs a default, and
a new `function` or `mode` needs a new view. If a type has only grown wider, edit its line by hand.
"""
UNRECORDED = """\
These are new in the public surface, and will be promised for good once they are released:

{}

Make private whatever users need not call. Then record the rest:

    python tests/project/test_public_surface.py
"""


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def definition(item):
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def is_ours(item):
    return inspect.isclass(item) and item.__module__.startswith("offramp.")


def spelled(name, annotation=None, default=None):
    typed = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"{typed} = {ast.unparse(default)}" if default else typed


def function_lines(path, function):
    """The first line has the required arguments, so that a new one is not a mere addition."""
    args, is_hook = function.args, ".hookspecs." in path
    positional = [arg for arg in args.posonlyargs + args.args if arg.arg not in ("self", "cls")]
    defaults = dict(zip(positional[::-1], args.defaults[::-1], strict=False))
    defaults |= dict(zip(args.kwonlyargs, args.kw_defaults, strict=True))
    required = [arg.arg for arg in positional + args.kwonlyargs if not defaults.get(arg)]
    yield f"{path}({'...' if is_hook else ', '.join(required)}) -> {ast.unparse(function.returns)}"
    for position, arg in enumerate(positional, 1):
        if arg in args.posonlyargs:
            yield f"{path} takes {spelled(position, arg.annotation, defaults.get(arg))}"
        else:
            place = "" if is_hook else f"{position} or "
            yield f"{path} takes {place}{spelled(arg.arg, arg.annotation, defaults.get(arg))}"
    for stars, arg in ("*", args.vararg), *(("", a) for a in args.kwonlyargs), ("**", args.kwarg):
        if arg:
            yield f"{path} takes {stars}{spelled(arg.arg, arg.annotation, defaults.get(arg))}"


def members(cls):
    """The definitions in a class and its bases by name, with the attributes of `__init__`."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for node in definition(base).body:
            if isinstance(node, ast.FunctionDef):
                found[node.name] = node
            elif isinstance(node, ast.AnnAssign):
                found[node.target.id] = node
    for node in ast.walk(found.get("__init__", ast.Pass())):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.setdefault(node.attr, node)
    return found


def constructor_lines(path, cls, own):
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        required = [field.name for field in fields if own[field.name].value is None]
        yield f"{path}({', '.join(sorted(required))})"
        for position, field in enumerate([field for field in fields if not field.kw_only], 1):
            yield f"{path} takes {position} or {field.name}"
    elif "__init__" in own:
        yield from function_lines(path, own["__init__"])


def class_lines(path, cls):
    public = [item for _, item in public_objects() if inspect.isclass(item)]
    bases = [base.__name__ for base in cls.__mro__[1:] if base in public or base is Exception]
    yield f"{path} is a class" + "".join(f" under {base}" for base in bases)
    own, is_made = members(cls), not RECEIVED.fullmatch(path)
    if is_made:
        yield from constructor_lines(path, cls, own)
    for name, node in own.items():
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        if isinstance(node, ast.Attribute):
            yield f"{path}.{name}"
        elif isinstance(node, ast.AnnAssign):
            yield spelled(f"{path}.{name}", node.annotation, node.value if is_made else None)
        elif any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
            yield spelled(f"{path}.{name}", node.returns)
        else:
            yield from function_lines(f"{path}.{name}", node)
    for name, choices in getattr(cls, "_choices", {}).items():
        yield f"{path}.{name} is one of {' '.join(choices)}"


def python_lines():
    for path, item in public_objects():
        if is_ours(item):
            yield from class_lines(path, item)
        elif inspect.isfunction(item):
            yield from function_lines(path, definition(item))
        else:
            yield path


def command_lines():
    context = click.Context(_cli.main)
    commands = {
        name: _cli.main.get_command(context, name) for name in _cli.main.list_commands(context)
    }
    for name, command in {"": _cli.main, **commands}.items():
        path = f"$ offramp {name}".strip()
        words = [p for p in command.params if p.required or isinstance(p, click.Argument)]
        yield path + "".join(
            f" {max(p.opts, key=len) if isinstance(p, click.Option) else p.name.upper()}"
            + "?" * (not p.required)
            + "..." * (p.nargs == -1)
            for p in words
        )
        for option in (p for p in command.params if isinstance(p, click.Option)):
            for flag in option.opts + option.secondary_opts:
                line = (
                    f"{path} has {flag}{' VALUE' * (not option.is_flag)}{'...' * option.multiple}"
                )
                has_default = type(option.default) in (int, float, str)
                yield f"{line} = {option.default}" if has_default else line
                yield from (f"{path} has {flag} {x}" for x in getattr(option.type, "choices", ()))


def entry_point_lines():
    project = tomllib.loads(PROJECT.read_text())["project"]
    yield from (
        f"entry-point group {group}" for group in (discovery.BACKENDS, discovery.EXTENSIONS)
    )
    for group, entries in {
        "console_scripts": project["scripts"],
        **project["entry-points"],
    }.items():
        yield from (f"entry point {name} in {group}" for name in entries)
    yield from (f"extra offramp[{name}]" for name in project["optional-dependencies"])


def backend_lines(name):
    backend = discovery.plugin(name).backend
    yield f"backend {name}"
    yield from (f"backend {name} has the scheme {scheme}" for scheme in backend.schemes)
    hints = typing.get_type_hints(backend.options)
    for field in dataclasses.fields(backend.options):
        yield f"backend {name} has the option {field.name} = {field.default!r}"
        if typing.get_origin(hints[field.name]) is typing.Literal:
            for choice in typing.get_args(hints[field.name]):
                yield f"backend {name} has the option {field.name}, which may be {choice!r}"


def surface():
    lines = {*python_lines(), *command_lines(), *entry_point_lines()}
    return lines.union(*(backend_lines(name) for name in BUNDLED if name in discovery.names()))


def recorded():
    return set(RECORD.read_text().splitlines())


@pytest.fixture(scope="module")
def current():
    return surface()


def test_every_promise_is_kept(current):
    absent = tuple(f"backend {name}" for name in BUNDLED if name not in discovery.names())
    if broken := [line for line in sorted(recorded() - current) if not line.startswith(absent)]:
        pytest.fail(BROKEN.format("\n".join(broken)), pytrace=False)


def test_every_public_name_is_recorded(current):
    if added := sorted(current - recorded()):
        pytest.fail(UNRECORDED.format("\n".join(added)), pytrace=False)


def test_every_public_class_function_and_method_has_a_docstring():
    nodes = {}
    for path, item in public_objects():
        if is_ours(item) or inspect.isfunction(item):
            nodes[path] = definition(item)
        for name, node in members(item).items() if is_ours(item) else ():
            if isinstance(node, ast.FunctionDef) and not name.startswith("_"):
                nodes[f"{path}.{name}"] = node
    assert [path for path, node in nodes.items() if not ast.get_docstring(node)] == []


def test_the_reference_of_a_view_lists_all_its_choices():
    for view in (getattr(ops, name) for name in ops.__all__):
        for choices in getattr(view, "_choices", {}).values():
            assert set(choices) <= set(re.findall(r"\w+", view.__doc__)), view


@pytest.mark.parametrize("function", ["lower", "to_pte"])
def test_the_options_of_partition_are_the_same_elsewhere(function):
    parameters = inspect.signature(getattr(offramp, function)).parameters
    for name, parameter in inspect.signature(offramp.partition).parameters.items():
        assert (parameters[name].kind, parameters[name].default) == (
            parameter.kind,
            parameter.default,
        )


if __name__ == "__main__":
    RECORD.touch()
    promises = sorted(recorded() | surface(), key=lambda line: line.replace("(", " (", 1))
    RECORD.write_text("".join(f"{line}\n" for line in promises))
