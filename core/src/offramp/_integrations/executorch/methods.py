"""The methods of a `.pte`: one for each variant, and a constant one for each metadata entry."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp._compiler.importer.model import Model
from offramp._errors import OfframpError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def method_names(models: Sequence[Model], constants: Mapping[str, Any]) -> list[str]:
    """Each variant's name in the file, such as "decode" or "decode_length_32"."""
    owners: dict[str, str] = {}
    for model in models:
        stem = "_".join([model.method, *(f"{n}_{size}" for n, size in model.fixed_sizes.items())])
        # Variants for two Python branches may fix the same sizes.
        choices = itertools.chain([stem], (f"{stem}_branch{n}" for n in itertools.count(1)))
        name = next(choice for choice in choices if owners.get(choice) != model.method)
        if name in owners or name in constants:
            other = f"the method {owners[name]!r}" if name in owners else "a metadata entry"
            raise OfframpError(
                f"the method {model.method!r} and {other} would both be {name!r} in the .pte; "
                "rename one of them"
            )
        owners[name] = model.method
    return list(owners)


def constant_methods(metadata: object) -> dict[str, Any]:
    """The user's metadata in the types that ExecuTorch's constant methods return."""
    if not isinstance(metadata, Mapping | None):
        raise OfframpError('metadata takes a dict, such as {"get_max_seq_len": 2048}')
    constants: dict[str, Any] = {}
    for name, item in (metadata or {}).items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise OfframpError(f"a metadata key names a method of the .pte, and {name!r} cannot")
        if isinstance(item, str) and not _NOT_TEXT.search(item):
            constants[name] = str.__str__(item)
        elif isinstance(item, list | tuple):
            constants[name] = [_number(name, entry) for entry in item]
        else:
            constants[name] = _number(name, item)
    return constants


def _number(name: str, item: object) -> bool | int | float:
    if isinstance(item, bool | np.bool_):
        return bool(item)
    if isinstance(item, int | np.integer) and -(2**63) <= int(item) < 2**63:
        return int(item)
    if isinstance(item, float | np.floating) and not math.isnan(item):
        return float(item)
    raise OfframpError(
        f"metadata[{name!r}] holds {item!r:.40}. A .pte takes bools, 64-bit ints, floats other "
        "than NaN, lists of those, and strings without NUL; store other data as a JSON string"
    )
