"""Inputs for a program that is to be timed and was given none."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from offramp._errors import InputError
from offramp._ir import dims
from offramp._ir.executable import Signature
from offramp._ir.values import BIT_DTYPES, SCALAR_DTYPES, Array, Value, storage_dtype

# Tried in turn for all the dynamic sizes, each within its range, until the export's guards hold.
_SIZES = (16, 32, 64, 128, 224, 256, *range(2, 16), *range(17, 32))
_MAX_ELEMENTS = 1 << 30


def made_up_inputs(signature: Signature, takes: Mapping[str, Value]) -> list[Any]:
    """The flat inputs. An integer is 1, which suits a token, an index, a mask and a divisor."""
    sizes, integers = _sizes(signature), dict(signature.integers)
    shapes = [[dims.evaluate(size, sizes) for size in value.shape] for value in takes.values()]
    if sum(map(math.prod, shapes)) > _MAX_ELEMENTS:
        raise InputError(
            f"inputs of more than {_MAX_ELEMENTS:,} elements are not made up; give them"
        )
    return [
        SCALAR_DTYPES[value.dtype](sizes[integers[position]] if position in integers else 1)
        if value.dtype in SCALAR_DTYPES
        else _array(value.dtype, shape, seed=position)
        for position, (value, shape) in enumerate(zip(takes.values(), shapes, strict=True))
    ]


def _sizes(signature: Signature) -> dict[str, int]:
    for wanted in _SIZES:
        sizes = {
            symbol.name: max(symbol.minimum, min(wanted, symbol.maximum or wanted))
            for symbol in signature.symbols
        }
        try:
            if all(dims.evaluate(guard, sizes) for guard in signature.guards):
                return sizes
        except (KeyError, ZeroDivisionError):
            continue
    raise InputError("found no sizes that meet the export's conditions; give real inputs")


def _array(dtype: str, shape: list[int], seed: int) -> Array:
    stored = storage_dtype(dtype)
    if dtype not in BIT_DTYPES and stored.kind in "biu":
        return np.ones(shape, stored)
    values = np.asarray(np.random.default_rng(seed).random(shape, np.float32))
    if dtype == "bfloat16":
        return np.asarray(values.view(np.uint32) >> 16, stored)
    return np.zeros(shape, stored) if dtype in BIT_DTYPES else values.astype(stored, copy=False)
