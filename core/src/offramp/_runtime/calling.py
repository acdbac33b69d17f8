"""The calling convention: checks and converts arguments, and builds results of the same kind."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp._errors import InputError
from offramp._ir.executable import Executable
from offramp._ir.values import BIT_DTYPES, SCALAR_DTYPES, Array, storage_dtype
from offramp._runtime import tensors, trees
from offramp._runtime.arrays import dense
from offramp._runtime.layouts import check_inputs
from offramp._runtime.sizes import bind_sizes

_MAX_CACHED_SHAPES = 256
_OVERLAP_WORK = 10_000


class Convention:
    """Checks and converts the arguments of one program's calls, and builds their results."""

    def __init__(self, executable: Executable) -> None:
        self._signature = signature = executable.signature
        self._inputs = executable.arguments
        self._results = [value.dtype for value in executable.results]
        # So many positional arguments are their own leaves.
        self.plain_arity = trees.plain_arity(signature)
        # None for the inputs that always take the slow path.
        self._dtypes = [
            None if v.dtype in SCALAR_DTYPES or v.dtype in BIT_DTYPES else np.dtype(v.dtype)
            for v in self._inputs
        ]
        self._takes_tensors = any(value.dtype not in SCALAR_DTYPES for value in self._inputs)
        self._checks_inputs = bool(signature.layouts or signature.repeats)
        self._sizes: dict[tuple[Any, ...], Mapping[str, int]] = {}

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if len(args) == self.plain_arity and not kwargs:
            return args
        return trees.flatten(self._signature, args, kwargs)

    def arrays(self, leaves: Sequence[Any]) -> tuple[list[Any], Mapping[str, int], bool]:
        """The dense inputs, the value of each symbol, and whether results are torch tensors."""
        torch = sys.modules.get("torch")
        as_torch = not self._takes_tensors and torch is not None
        arrays, shapes = [], []
        for position, leaf in enumerate(leaves):
            array = leaf
            if type(leaf) is not np.ndarray and torch and isinstance(leaf, torch.Tensor):
                as_torch = True
                try:
                    array = leaf.numpy()
                except (RuntimeError, TypeError):
                    array = None
            if not (
                type(array) is np.ndarray
                and array.dtype is self._dtypes[position]
                and array.flags.carray
            ):
                array = self._convert(position, leaf)
            arrays.append(array)
            shapes.append(array.shape if type(array) is np.ndarray else array)
        key = tuple(shapes)
        sizes = self._sizes.get(key)
        if sizes is None:
            if len(self._sizes) >= _MAX_CACHED_SHAPES:
                self._sizes.clear()
            sizes = self._sizes[key] = bind_sizes(self._signature, self._inputs, arrays)
        if self._checks_inputs:
            check_inputs(self._signature, leaves, arrays, sizes)
        return arrays, sizes, as_torch

    def results(self, arrays: list[Any], as_torch: bool) -> Any:
        if as_torch:
            from_numpy = sys.modules["torch"].from_numpy
            for position, dtype in enumerate(self._results):
                if dtype in BIT_DTYPES:
                    arrays[position] = tensors.to_tensor(arrays[position], dtype)
                elif dtype not in SCALAR_DTYPES:
                    arrays[position] = from_numpy(arrays[position])
        tree = self._signature.results
        return arrays[0] if tree.kind == "leaf" else trees.unflatten(tree, iter(arrays))

    def targets(self, leaves: Sequence[Any]) -> list[Array]:
        """The caller's memory for each input that the model mutates."""
        views = {
            position: self._view(position, leaf)
            for position, leaf in enumerate(leaves)
            if self._inputs[position].dtype not in SCALAR_DTYPES
        }
        for position in self._signature.mutated:
            view, problem = views[position], None
            if not view.flags.writeable or not _is_in_place(leaves[position]):
                problem = "it cannot be written to"
            elif view.size and _repeats_elements(view):
                problem = "its elements share memory"
            for other, array in views.items():
                if other != position and _overlap(view, array):
                    name = trees.input_name(self._signature, other)
                    problem = f"it shares memory with input {name}"
            if problem:
                raise self._error(position, f"is changed by the model, but {problem}; pass a copy")
        return [views[position] for position in self._signature.mutated]

    def write_back(
        self, leaves: Sequence[Any], targets: Sequence[Array], contents: Sequence[Array]
    ) -> None:
        for position, target, new in zip(self._signature.mutated, targets, contents, strict=True):
            target[...] = new
            if tensors.is_tensor(leaves[position]):
                # Autograd must learn of the change, as it would from an in-place operator.
                sys.modules["torch"].autograd.graph.increment_version(leaves[position])

    def _error(self, position: int, problem: str) -> InputError:
        return InputError(f"input {trees.input_name(self._signature, position)} {problem}")

    def _convert(self, position: int, leaf: Any) -> Any:
        dtype = self._inputs[position].dtype
        if dtype not in SCALAR_DTYPES:
            return dense(self._view(position, leaf), storage_dtype(dtype))
        number = leaf.item() if isinstance(leaf, np.generic) else leaf
        if type(number) is not SCALAR_DTYPES[dtype]:
            wanted = SCALAR_DTYPES[dtype].__name__
            raise self._error(position, f"must be a Python {wanted}, not a {type(leaf).__name__}")
        return number

    def _view(self, position: int, leaf: Any) -> Array:
        """The argument's elements, with its own strides and byte order."""
        value = self._inputs[position]
        if tensors.is_tensor(leaf):
            found = tensors.dtype_name(leaf.dtype)
            try:
                array: Array = tensors.to_array(leaf)
            except (RuntimeError, TypeError) as error:
                raise self._error(position, f"is not a dense tensor with data: {error}") from None
        elif isinstance(leaf, np.ndarray | np.generic):
            array, stored = np.asarray(leaf), storage_dtype(value.dtype)
            found = value.dtype if array.dtype.name == stored.name else array.dtype.name
            if found == value.dtype and array.dtype.name != stored.name:
                array = array.view(stored)  # A bfloat16 or float8 of the ml_dtypes package.
        else:
            kind = type(leaf).__name__
            raise self._error(position, f"must be a tensor or a NumPy array, {value}, not a {kind}")
        if found != value.dtype:
            raise self._error(
                position,
                f"has dtype {found}, but the model was exported for {value.dtype}; convert it",
            )
        return array


def _is_in_place(leaf: Any) -> bool:
    """Whether `leaf` converts to a NumPy view, and not to a copy."""
    if tensors.is_tensor(leaf):
        return leaf.is_cpu and not leaf.is_conj() and not leaf.is_neg()
    return isinstance(leaf, np.ndarray)


def _repeats_elements(array: Array) -> bool:
    """True of expanded tensors and sliding windows."""
    axes = [(abs(step), size) for step, size in zip(array.strides, array.shape, strict=True)]
    reach = 0
    for step, size in sorted(axes):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def _overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
