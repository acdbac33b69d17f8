"""What the importer needs of the internals of `torch.export`, tensors and modules."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from offramp._torch_internals import pytree

DATA_DEPENDENT_ERRORS = (GuardOnDataDependentSymNode, DataDependentOutputException)
TENSOR_DATA: Any = vars(torch._C.TensorBase)["data"]
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Recurrent layers refresh these attributes from their parameters.
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
# The attribute through which `intercept_call` takes over a module's call.
CALL_OVERRIDE = "_compiled_call_impl"
# The path prefix of PyTorch's private modules, where its fake kernels are.
KERNEL_CODE = os.path.join(os.path.dirname(torch.__file__), "_")


def storage_of(tensor: Any) -> int | None:
    """The identity of a real or fake tensor's storage. None for anything without one."""
    stored = isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if stored else None


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a tensor subclass that PyTorch can unwrap into plain tensors."""
    return is_traceable_wrapper_subclass(tensor)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def unsimplified(number: Any) -> Any:
    """A symbolic number's expression, before the replacements that tracing has learnt."""
    return number.node._expr


def guard_code(exported: ExportedProgram) -> list[str]:
    return exported._guards_code


def composite_kernel(op: Any) -> Callable[..., Any]:
    return functools.partial(op._op_dk, torch.DispatchKey.CompositeImplicitAutograd)


def in_pieces(op: Any) -> Callable[..., Any]:
    """A target for an fx node, which is traced as the ops that the composite `op` calls."""

    def pieces(*args: Any, **kwargs: Any) -> Any:
        # The tracer's function mode would call the whole op again.
        with torch._C.DisableTorchFunction():
            return composite_kernel(op)(*args, **kwargs)

    return pieces


def replace_in_program(exported: ExportedProgram, **fields: Any) -> ExportedProgram:
    """A shallow copy with other values for properties such as `graph_module`."""
    result = copy.copy(exported)
    vars(result).update({f"_{name}": value for name, value in fields.items()})
    return result


def set_context(spec: Any, context: Any) -> None:
    object.__setattr__(spec, "_context", context)


def flatten_as_dict(kind: type) -> None:
    """Have pytree flatten a dict subclass as a dict, and unflatten it to a plain one."""
    node = pytree.SUPPORTED_NODES[dict]
    pytree._private_register_pytree_node(
        kind, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )


def remove_buffer_assignment_hook() -> None:
    """Stop the running export from recording assignments to buffers."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy":
            del hooks[key]


def rewrite_calls(rewrite: Callable[[Any, Any, Any], tuple[Any, Any]]) -> Any:
    """A context in which export traces the function and args that `rewrite` gives for each call."""
    original: Any = _NonStrictTorchFunctionHandler._override

    def override(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
        return original(handler, *rewrite(function, args, kwargs), kwargs)

    return mock.patch.object(_NonStrictTorchFunctionHandler, "_override", override)


@contextlib.contextmanager
def watch_mode_queries(note: Callable[[FrameType], None]) -> Iterator[None]:
    """Give `note` the frame that calls `is_compiling` or `is_exporting`.

    This replaces their code, since a model may have imported the functions by name.
    """

    def read(flag: str) -> Any:
        note(sys._getframe(2))
        return getattr(torch.compiler, flag)

    vars(torch.compiler)["_offramp_read"], earlier = read, vars(torch.compiler).get("_offramp_read")
    functions = torch.compiler.is_compiling, torch.compiler.is_exporting
    originals = [function.__code__ for function in functions]
    try:
        for function in functions:
            source = f"_offramp_read('_{function.__name__}_flag')"
            function.__code__ = compile(source, __file__, "eval")
        yield
    finally:
        vars(torch.compiler)["_offramp_read"] = earlier or read
        for function, code in zip(functions, originals, strict=True):
            function.__code__ = code


@contextlib.contextmanager
def intercept_call(model: torch.nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Replace the model's next call, hooks included, with `function(call, args, kwargs)`."""
    kind, entered = type(model), False
    own = kind.__call__ if kind.__call__ is not torch.nn.Module.__call__ else None
    original = own or kind._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal entered
        if entered or module is not model:
            return original(module, *args, **kwargs)
        entered = True
        return function(functools.partial(original, model), args, kwargs)

    if own:
        with mock.patch.object(kind, "__call__", call):
            yield
    else:
        vars(model)[CALL_OVERRIDE] = functools.partial(call, model)  # The caller restores it.
        yield
