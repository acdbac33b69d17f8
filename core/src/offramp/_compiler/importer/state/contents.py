"""Saves, compares and restores what is inside a tensor, an array, a set or a random generator."""

import copy
import random
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

from offramp._compiler.importer.fx_nodes import (
    attribute_of,
    written_by,
)
from offramp._torch_internals.importing import unset_fake_temporarily, version_of

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout is torch.strided and not special


def is_traced(tensor: Any, saved: Any) -> bool:
    """Whether the graph has a write to the tensor. It has in-place ops, but none through NumPy."""
    mode = get_proxy_mode()
    if not isinstance(tensor, torch.Tensor):
        return False
    if tensor.is_inference() and mode:  # It has no version.
        tracer: Any = mode.tracer
        written = [x for node in tracer.graph.nodes for x in written_by(node) if x.op == "get_attr"]
        return any(attribute_of(x, tracer.root) is tensor for x in written)
    return bool(version_of(tensor) != saved[0])


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from the tensor's first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, count = int(tensor.storage_offset()), last + 1 if tensor.numel() else 0
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return whole[start * tensor.itemsize : (start + count) * tensor.itemsize]


def save(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        with disable_proxy_modes_tracing(), unset_fake_temporarily():
            return version_of(item), np.from_dlpack(_memory(item)).tobytes()
    if isinstance(item, np.ndarray):
        return item.tobytes(), item.copy() if item.dtype.hasobject else None
    if isinstance(item, GENERATORS):
        state: Any = item.bit_generator.state if isinstance(item, np.random.Generator) else None
        state = state or item.__getstate__()
        return repr(state), state
    return copy.copy(item)


def differs(item: Any, saved: Any) -> bool:
    now = save(item)
    if isinstance(item, torch.Tensor):
        return bool(now[1] != saved[1])
    return bool(now[0] != saved[0] if isinstance(now, tuple) else now != saved)


def put_back(item: Any, saved: Any) -> None:
    if isinstance(item, torch.Tensor):
        _memory(item).copy_(torch.frombuffer(bytearray(saved[1]), dtype=torch.uint8))
    elif isinstance(item, np.ndarray):
        old = np.frombuffer(saved[0], item.dtype) if saved[1] is None else saved[1]
        item[...] = old.reshape(item.shape)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = saved[1]
    elif isinstance(item, GENERATORS):
        item.__setstate__(saved[1])  # type: ignore[union-attr]
    else:
        item.clear()
        (item.update if isinstance(item, set) else item.extend)(saved)
