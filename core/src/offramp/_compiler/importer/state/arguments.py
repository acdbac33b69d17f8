"""Tracks what `forward` does with the lists and dicts that it is given."""

import dis
import sys
from typing import Any

import torch

from offramp._errors import OfframpError
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import flatten_as_dict

# `f(**batch)` matches the keys by name. Their order shows only if `f` has `**kwargs`.
_UNPACKING = ("DICT_MERGE", "CALL_FUNCTION_EX")


class _Watched(dict[Any, Any]):
    """A dict that notes whether the order of its keys was seen."""

    iterated = unpacked = False


def _noting(name: str) -> Any:
    def method(self: _Watched) -> Any:
        caller = sys._getframe(1)
        unpacks = dis.opname[caller.f_code.co_code[caller.f_lasti]] in _UNPACKING
        self.iterated |= not unpacks
        self.unpacked |= unpacks
        return getattr(dict, name)(self)

    return method


for _name in "__iter__", "__reversed__", "keys", "values", "items", "popitem":
    setattr(_Watched, _name, _noting(_name))
flatten_as_dict(_Watched)


class Arguments:
    """The arguments of one traced call: `args`, `kwargs`, and their `leaves` before the call."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.leaves = pytree.tree_leaves((args, kwargs))
        self._dicts: list[tuple[tuple[Any, ...], _Watched]] = []
        self.args = self._watch(args)
        self.kwargs = {name: self._watch(item) for name, item in kwargs.items()}
        # By its keys, whether `forward` iterated over a dict (True) or only unpacked it (False).
        self.ordered: dict[tuple[Any, ...], bool] = {}

    def _watch(self, item: Any) -> Any:
        if type(item) is dict:
            watched = _Watched({key: self._watch(value) for key, value in item.items()})
            self._dicts.append((tuple(item), watched))
            return watched
        return type(item)(map(self._watch, item)) if type(item) in (tuple, list) else item

    def finish(self, results: Any) -> Any:
        """The results with plain dicts. Raises if a tensor was stored and is not among them."""
        self.ordered = {keys: False for keys, watched in self._dicts if watched.unpacked}
        self.ordered |= {keys: True for keys, watched in self._dicts if watched.iterated}
        arguments = self.args, self.kwargs
        known = set(map(id, [*self.leaves, *pytree.tree_leaves(results)]))
        for position, leaf in enumerate(pytree.tree_leaves(arguments)):
            if torch.is_tensor(leaf) and id(leaf) not in known:
                path: Any = pytree.tree_flatten_with_path(arguments)[0][position][0]
                place = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:])
                raise OfframpError(
                    f"forward stores a tensor in its argument, at {place}, and a program cannot "
                    "change its caller's containers. Return the tensor, write it with copy_(), or "
                    "have forward work on a copy of the container"
                )
        return pytree.tree_map(lambda leaf: leaf, results) if self._dicts else results
