"""Finds installed plugins, and loads each on first use so that a broken one stops no other."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import typing
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType
from typing import Any

import pluggy
from importlib_metadata import EntryPoint

from offramp._errors import OfframpError, PluginError
from offramp._plugin import hookspecs, metadata, run_options
from offramp._plugin.backend import Availability, Backend, NoOptions, Setting
from offramp._plugin.delegate import RuntimeAdapter, Serializer
from offramp._plugin.run_options import RunOptions
from offramp._plugin.visitor import NodeVisitor, VisitorTarget, pattern_target

BACKENDS = "offramp.backends.v1"
EXTENSIONS = "offramp.extensions.v1"
HOST, TORCH = "host", "torch"
_BUILT_IN = {HOST: "offramp._backends.host", TORCH: "offramp._backends.torch"}


@functools.cache
def _entry_points() -> list[EntryPoint]:
    built_in = [EntryPoint(name, module, BACKENDS) for name, module in _BUILT_IN.items()]
    return built_in + metadata.entry_points()


def _entries(kind: str, name: str) -> list[EntryPoint]:
    """The "backends" or "extensions" of that name, for any version of the API."""
    return [e for e in _entry_points() if e.name == name and e.group.startswith(f"offramp.{kind}.")]


def names() -> list[str]:
    """Every backend that is installed, whether or not it works."""
    entries = _entry_points()
    return sorted({entry.name for entry in entries if entry.group.startswith("offramp.backends.")})


@contextmanager
def blame(package: str, doing: str) -> Iterator[None]:
    """Report an exception that is not one of ours as a bug of the plugin that raised it."""
    try:
        yield
    except (OfframpError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"{package} failed while {doing}: {type(error).__name__}: {error}. "
            "This is a fault of that plugin: update it, or report it to its authors"
        ) from error


class Plugin:
    """One loaded backend. `hook` calls its hooks."""

    def __init__(self, entry: EntryPoint) -> None:
        self.name = entry.name
        self.is_vendor = entry.name not in _BUILT_IN
        self.package = metadata.package(entry)
        self.version = metadata.version(entry)
        with blame(self.package, "loading"):
            self.hook = _manager(entry).hook
            self.backend: Backend = self.hook.offramp_backend()
        if not isinstance(self.backend, Backend) or self.backend.name != self.name:
            raise PluginError(
                f"{self.package}: its hook offramp_backend must return a Backend named "
                f"{self.name!r}, like its entry point"
            )

    @functools.cached_property
    def visitors(self) -> dict[VisitorTarget, list[tuple[NodeVisitor, str]]]:
        """Each target's visitors, with their packages. Those of extensions come first."""
        table: dict[VisitorTarget, list[tuple[NodeVisitor, str]]] = {}

        def take(hook: Any, package: str) -> None:
            for visitors in hook.offramp_node_visitors():
                for visitor in visitors:
                    targets = visitor.target
                    if visitor.pattern:  # It may not have come through `register_node_visitor`.
                        targets = pattern_target(visitor, type(visitor).__name__)
                    for target in targets if isinstance(targets, tuple | list) else (targets,):
                        table.setdefault(target, []).append((visitor, package))

        for entry in _entries("extensions", self.name):
            try:
                _require_group(entry, EXTENSIONS)
                with blame(metadata.package(entry), "loading"):
                    take(_manager(entry).hook, metadata.package(entry))
            except OfframpError as error:
                warnings.warn(f"skipping an extension of {self.name}: {error}", stacklevel=2)
        with blame(self.package, "loading its visitors"):
            take(self.hook, self.package)
        return table

    def availability(self) -> Availability:
        """What works here, with the run options in effect."""
        with blame(self.package, "checking what this machine has"):
            ask: Any = self.backend.availability
            takes_options = self.backend.run_options is not NoOptions and _takes_argument(ask)
            here = ask(self.run_options()) if takes_options else ask()
            if not isinstance(here, Availability):
                raise TypeError(f"availability must return an Availability, not {here!r}")
        return here

    def settings(self) -> list[Setting] | None:
        """What it declares for `tune`, with the run options in effect."""
        ask = self.backend.settings
        if ask is None:
            return None
        with blame(self.package, "listing its settings"):
            settings = list(ask(self.run_options()) if _takes_argument(ask) else ask())
            for each in settings:
                if not isinstance(each, Setting):
                    raise TypeError(f"settings must give Setting objects, not {each!r}")
                if each.scheme is not None and (
                    each.exact or each.scheme not in self.backend.schemes
                ):
                    raise ValueError(f"{each} must name one of its schemes, and cannot be exact")
        return settings

    def serializer(self, options: Any, **attributes: Any) -> Serializer:
        with blame(self.package, "loading its serializer"):
            kind: type[Serializer] = self.hook.offramp_serializer() or Serializer
            # They are class attributes, since a plugin's `__init__` takes only the options.
            serializer: Serializer = type(kind.__name__, (kind,), attributes)(options)
            return serializer

    def adapter(self) -> type[RuntimeAdapter]:
        with blame(self.package, "loading its runtime adapter"):
            adapter: type[RuntimeAdapter] | None = self.hook.offramp_runtime_adapter()
        if adapter is None:
            raise PluginError(f"{self.package} lacks the hook offramp_runtime_adapter")
        return adapter

    def options(self, given: Mapping[str, Any]) -> Any:
        """The backend's options dataclass, filled from `given` and checked."""
        options = self._filled(self.backend.options, given, "option")
        for name in _fields(self.backend.options):
            if not isinstance(value := getattr(options, name), int | float | str | None):
                raise OfframpError(
                    f"option {name!r} of backend {self.name!r} is {value!r}, but only a bool, a "
                    "number, a string or None can be saved with a program"
                )
        return options

    def run_options(self, given: Mapping[str, Any] | None = None) -> Any:
        """The backend's run options dataclass, filled from `given` or from those in effect."""
        if given is None:
            given = run_options.current().get(self.name, {})
        if not given and self.backend.run_options is NoOptions:
            return NoOptions()
        return self._filled(self.backend.run_options, given, "run option")

    def _filled(self, kind: type, given: Mapping[str, Any], noun: str) -> Any:
        with blame(self.package, f"reading its {noun}s"):
            known, hints = _fields(kind), typing.get_type_hints(kind)
        for name, value in given.items():
            if name not in known:
                offer = f"its {noun}s are {', '.join(known)}" if known else "it takes none"
                raise OfframpError(
                    f"backend {self.name!r} has no {noun} {name!r}; {offer}{self._where(name)}"
                )
            if not _fits(value, hints[name]):
                wanted = (
                    getattr(hints[name], "__name__", "")
                    if isinstance(hints[name], type)
                    else hints[name]
                )
                raise OfframpError(
                    f"{noun} {name!r} of backend {self.name!r} must be {wanted}, not {value!r}"
                )
        with blame(self.package, f"making its {noun}s"):
            try:
                return kind(**given)
            except (TypeError, ValueError) as error:
                raise OfframpError(f"backend {self.name!r}: {error}") from error

    def _where(self, name: str) -> str:
        """Advice for a run option that was given as a saved one, or the other way round."""
        with blame(self.package, "reading its options"):
            if name in _fields(self.backend.options):
                return f". {name!r} is saved with the program: set it in `backends` when you lower"
            if name in _fields(self.backend.run_options):
                return (
                    f". {name!r} is a run option: pass options={{{self.name!r}: {{...}}}} "
                    "to load or lower, or --run-option on the command line"
                )
        return ""


def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _takes_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _fits(value: Any, hint: Any) -> bool:
    if typing.get_origin(hint) is typing.Literal:
        return value in typing.get_args(hint)
    if typing.get_args(hint):
        return any(_fits(value, choice) for choice in typing.get_args(hint))
    if hint in (bool, int, float, str, NoneType):
        return type(value) is hint or (hint is float and type(value) is int)
    return True


def _manager(entry: EntryPoint) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("offramp")
    manager.add_hookspecs(hookspecs)
    module = entry.load()
    manager.register(module)
    manager.check_pending()
    for name, hook in vars(manager.hook).items():
        if hasattr(module, name) and not hook.get_hookimpls():
            raise PluginError(
                f"{metadata.package(entry)}: its function {name} must be marked @hookimpl"
            )
    return manager


def _require_group(entry: EntryPoint, group: str) -> None:
    if entry.group != group:
        raise PluginError(
            f"{metadata.package(entry)} is written for {entry.group}, but this Offramp offers "
            f"{group}; install matching releases of the two"
        )


@functools.cache
def plugin(name: str) -> Plugin:
    """The installed backend of that name. Raises `PluginError` if it is missing or broken."""
    entries = _entries("backends", name)
    if not entries:
        raise PluginError(
            f"no backend is named {name!r}; the installed ones are {', '.join(names())}"
        )
    entries = [entry for entry in entries if entry.group == BACKENDS] or entries[:1]
    if name in _BUILT_IN:
        for entry in entries[1:]:
            package = metadata.package(entry)
            warnings.warn(f"ignoring {package}: the name {name!r} is built in", stacklevel=2)
    elif len(entries) > 1:
        packages = " and ".join(map(metadata.package, entries))
        raise PluginError(
            f"{packages} each provide a backend named {name!r}; uninstall all but one"
        )
    _require_group(entries[0], BACKENDS)
    return Plugin(entries[0])


@dataclass(frozen=True)
class ConfiguredBackend:
    """A backend with checked options, for `backends=[...]`."""

    name: str
    options: Any


def backend(name: str, /, **options: Any) -> ConfiguredBackend:
    """An installed backend with its options, which are checked now."""
    if not isinstance(name, str):
        raise OfframpError(f'backend() takes one name, such as "host", not {name!r}')
    return ConfiguredBackend(name, plugin(name).options(options))


def checked_run_options(given: RunOptions | None) -> RunOptions:
    """A checked copy of a user's `options=`, with paths as strings. None means those in effect."""
    if given is None:
        return run_options.current()
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(own, Mapping) for name, own in given.items()
    ):
        raise OfframpError(
            'options must be a dict for each backend, as in {"BACKEND": {"OPTION": value}}, '
            f"not {given!r}"
        )
    options = {
        name: {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in own.items()}
        for name, own in given.items()
    }
    for name, own in options.items():
        plugin(name).run_options(own)
    return options


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """An installed backend, and what it can do on this machine.

    `can_run` is about the real engine; `stand_in` is "simulator", "emulator" or None. `reason` says
    what is missing, or why the plugin does not load. `options` and `run_options` are the
    defaults, and `extensions` the packages that add visitors to it.
    """

    name: str
    package: str = ""
    version: str = ""
    description: str = ""
    can_compile: bool = False
    can_run: bool = False
    stand_in: str | None = None
    reason: str = ""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    run_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extensions: tuple[str, ...] = ()


def backends() -> list[BackendInfo]:
    """What is installed. A broken plugin is listed with the reason."""
    return [_describe(name) for name in names()]


def _describe(name: str) -> BackendInfo:
    try:
        found = plugin(name)
        here = found.availability()
        options = dataclasses.asdict(found.options({}))
        defaults = dataclasses.asdict(found.run_options({}))
    except OfframpError as error:
        package = metadata.package(_entries("backends", name)[0])
        return BackendInfo(name=name, package=package, reason=str(error))
    return BackendInfo(
        name=name,
        package=found.package,
        version=found.version,
        description=found.backend.description,
        can_compile=here.compiles,
        can_run=here.native,
        stand_in=here.stand_in,
        reason=here.reason,
        options=options,
        run_options=defaults,
        extensions=tuple(map(metadata.package, _entries("extensions", name))),
    )
