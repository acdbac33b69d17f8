"""Finds which tensors of a program's methods are one piece of state, and names it."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
from torch.export import ExportedProgram

from offramp._compiler.importer.model import Model
from offramp._compiler.importer.weights import storage_key
from offramp._errors import OfframpError
from offramp._ir.values import Value


def is_from_file(source: object) -> bool:
    """Whether `torch.export.load` made it. Its tensors then share memory with no model."""
    if not isinstance(source, ExportedProgram):
        return False
    return not any("tensor_meta" in node.meta for node in source.graph.nodes)


def state_names(models: Sequence[Model], from_files: Collection[str]) -> dict[Hashable, str]:
    """The name of each tensor that some method writes, by its memory.

    The methods `from_files` share no memory, so for them equal names are one buffer.
    """
    names: dict[Hashable, str] = {}
    # For each name in the program: the first method that writes it, and the tensor.
    written: dict[str, tuple[Model, Value]] = {}
    for model in models:
        for name, value in model.state.items():
            if storage_key(value) in names:
                continue
            while name in written and not {model.method, written[name][0].method} & {*from_files}:
                name = f"{model.method}.{name}"  # Another model has a buffer of this name.
            names[storage_key(value)] = name
            written.setdefault(name, (model, value))
    for model in models:
        for name, value in (model.weights | model.state).items():
            writer = written[name][0] if name in written else model
            if writer.method != model.method and {model.method, writer.method} & {*from_files}:
                _require_one_model(name, writer, model)
                names.setdefault(storage_key(value), name)
            for other, (writer, first) in written.items() if len(models) > 1 else ():
                _require_apart(writer, other, first, model, name, value)
    return names


def _require_one_model(buffer: str, writer: Model, other: Model) -> None:
    ours, theirs = writer.weights | writer.state, other.weights | other.state
    # Export numbers the tensors that a method makes itself from 0 in each method.
    common = [name for name in ours if name in theirs and "lifted_tensor" not in name]
    for name in (buffer, *common):
        if name in ours and not _equal(ours[name], theirs[name]):
            raise OfframpError(
                f"methods {writer.method!r} and {other.method!r} both have a buffer {buffer!r}, "
                f"but their values of {name!r} differ, so it is unclear whether they share it. "
                "Export them from one model in one state, or rename one of the buffers"
            )


def _require_apart(
    writer: Model, buffer: str, written: Value, reader: Model, name: str, value: Value
) -> None:
    if value is not written and np.shares_memory(written.data, value.data):
        raise OfframpError(
            f"method {writer.method!r} writes to {buffer!r}, which shares memory with {name!r} in "
            f"method {reader.method!r}. Keep one buffer, and take the views of it in the methods"
        )


def _equal(a: Value, b: Value) -> bool:
    if a is b:
        return True
    return a.dtype == b.dtype and np.array_equal(a.data, b.data, equal_nan=a.data.dtype.kind == "f")
