"""A loaded program: its state, its open adapters, and the choice of variant for each call."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from offramp._errors import InputError
from offramp._ir.executable import Executable
from offramp._ir.values import Array, storage_dtype
from offramp._runtime import tensors, trees
from offramp._runtime.arrays import constant
from offramp._runtime.session import Session
from offramp._runtime.sizes import SizeError
from offramp._runtime.steps import check_threads, require_installed
from offramp._runtime.variant import Variant

_MAX_CACHED_SHAPES = 256


class Instance:
    """All the methods of a program. They share one state, and the calls that use it take turns."""

    def __init__(
        self, executables: Sequence[Executable], threads: int | None, simulate: bool
    ) -> None:
        check_threads(threads)
        steps = (step for each in executables for step in each.main.partitions())
        by_backend = {step.backend: step for step in steps}
        for step in by_backend.values():
            require_installed(step)
        self.weights = executables[0].weights
        self.session = Session(self.weights, list(by_backend), threads, simulate)
        weakref.finalize(self, self.session.close)
        self.initial = {name: value for each in executables for name, value in each.state.items()}
        self.state = self.session.state
        self.reset()
        variants: dict[str, list[Variant]] = {}
        for each in executables:
            variants.setdefault(each.method, []).append(Variant(each, self.session))
        self.methods = {name: Dispatcher(group) for name, group in variants.items()}

    def reset(self) -> None:
        with self.session.lock:
            self.state.update({name: constant(value) for name, value in self.initial.items()})

    def get_state(self) -> dict[str, Array]:
        with self.session.lock, self.weights._unchanged():
            return {name: self.session.device.array(name).copy() for name in self.state}

    def set_state(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"set_state takes a dict of arrays, not a {type(given).__name__}")
        arrays = {name: self._checked_copy(name, item) for name, item in given.items()}
        with self.session.lock:
            self.state.update(arrays)

    def _checked_copy(self, name: str, item: Any) -> Array:
        if name not in self.initial:
            known = ", ".join(self.initial) or "none"
            raise InputError(f"the program has no state named {name!r}; it has {known[:400]}")
        value, stored = self.initial[name], storage_dtype(self.initial[name].dtype)
        try:
            array = tensors.to_array(item) if tensors.is_tensor(item) else np.asarray(item)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"state {name!r} must be an array or a CPU tensor: {error}") from None
        dtype = tensors.dtype_name(item.dtype) if tensors.is_tensor(item) else array.dtype.name
        if dtype not in (value.dtype, stored.name) or array.shape != value.shape:
            raise InputError(
                f"state {name!r} must be {value.dtype}{list(value.shape)}, not "
                f"{dtype}{list(array.shape)}"
            )
        return np.array(
            array if array.dtype.name == stored.name else array.view(stored), stored, order="C"
        )


class Methods(dict[str, Any]):
    """By name, with a clear error for one that is missing."""

    def __missing__(self, name: str) -> NoReturn:
        raise _NoSuchMethod(
            f"the program has no method {name!r}; it has {', '.join(self)}. "
            f"Call program.methods[{next(iter(self))!r}](...)"
        )


class _NoSuchMethod(InputError, KeyError):
    __str__ = InputError.__str__


class Dispatcher:
    """One method. A call runs the first variant that takes its sizes."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self.variants = variants
        # The variant for any sizes, if there is one. Its errors are the ones to show.
        self.general = next((v for v in variants if not v.executable.sizes), variants[0])
        self._chosen: dict[tuple[Any, ...], Variant] = {}
        is_only = len(variants) == 1 and not self.general.executable.sizes
        self.call = self.general.call if is_only else self._choose_and_call

    def _choose_and_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        leaves = self.general.convention.leaves(args, kwargs)
        return self.choose(leaves).call(args, kwargs, leaves)

    def choose(self, leaves: Sequence[Any]) -> Variant:
        key = tuple(
            [leaf if type(leaf) is int else getattr(leaf, "shape", None) for leaf in leaves]
        )
        variant = self._chosen.get(key)
        if variant is None:
            variant = self._first_that_fits(leaves)
            if len(self._chosen) >= _MAX_CACHED_SHAPES:
                self._chosen.clear()
            # The key does not hold the value of a NumPy integer.
            if not any(isinstance(leaf, np.integer) for leaf in leaves):
                self._chosen[key] = variant
        return variant

    def _first_that_fits(self, leaves: Sequence[Any]) -> Variant:
        errors = {}
        for variant in self.variants:
            try:
                variant.convention.arrays(leaves)
            except SizeError as error:
                errors[variant] = error
            else:
                return variant
        executable = self.general.executable
        if not executable.sizes:
            raise errors[self.general]
        given = ", ".join(
            f"{trees.input_name(executable.signature, position)} {list(getattr(x, 'shape', [x]))}"
            for position, x in enumerate(leaves)
        )
        built = "; ".join(variant.executable.size_label for variant in self.variants)
        raise InputError(
            f"no variant of {executable.method!r} takes the shapes {given}. It was lowered for "
            f"{built}. Pad the inputs to one of those, or lower it with more sizes or with a "
            "backend that takes dynamic shapes"
        )
