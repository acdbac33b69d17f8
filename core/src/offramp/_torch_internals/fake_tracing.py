"""Fake tensors, symbolic sizes and PyTorch's decompositions, for the decomposer's tracer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher as python_kernels
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as untraced
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_mode

__all__ = [
    "FakeTensor",
    "ShapeEnv",
    "TorchDispatchMode",
    "current_mode",
    "python_kernels",
    "untraced",
]


def pytorch_rules(op: Any) -> list[Callable[..., Any]]:
    """PyTorch's decompositions of an op, starting with the one that eager mode uses."""
    composite = op.decompose if op._can_decompose() else None
    rules = composite, decomposition_table.get(op), getattr(op, "impl_aten", None)
    return [rule for rule in rules if rule is not None]


@contextmanager
def fake_tensors(shapes: ShapeEnv | None) -> Iterator[None]:
    """New tensors are fake, and a kernel that raises does not log its traceback as well."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True):
            yield
    finally:
        log.disabled = was_disabled


def new_size(shapes: ShapeEnv, name: str, hint: int) -> tuple[Any, Any]:
    """A new dynamic size, as a sympy symbol and as a `SymInt`."""
    symbol = shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    return symbol, shapes.create_symintnode(symbol, hint=hint)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
