"""Copies a parameter just before an op writes to it, so that the others need no copy."""

from collections.abc import Callable
from typing import Any

import torch

from offramp._torch_internals import pytree, schema_of
from offramp._torch_internals.fake_tracing import TorchDispatchMode
from offramp._torch_internals.importing import storage_of


class BeforeWrites(TorchDispatchMode):
    """Calls `notify` with the storage of each tensor that an op is about to write."""

    def __init__(self, notify: Callable[[int | None], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notify = notify

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(func), kwargs or {}
        for position, argument in enumerate(schema.arguments if schema.is_mutable else ()):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                for tensor in filter(torch.is_tensor, pytree.tree_leaves(given)):
                    self._notify(storage_of(tensor))
        return func(*args, **kwargs)
