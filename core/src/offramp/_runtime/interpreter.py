"""Runs one node in PyTorch. It serves the `torch` backend, constant folding and verification."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offramp._errors import FormatError, OfframpError
from offramp._ir.dims import Sym, evaluate
from offramp._ir.graph import Named, Node, leaves
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._runtime.quantized import QUANTIZED_OPS
from offramp._runtime.tensors import to_array, to_tensor


def _bounded(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def call(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int) and max(b, a.bit_length()) > 1024:
            raise OverflowError("the integer is too large")
        return function(a, b)

    return call


def _named(module: object, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


# What an exported graph may do to Python numbers, as "python.NAME".
PYTHON_OPS: dict[str, Callable[..., Any]] = {
    **_named(operator, "add sub mul truediv floordiv mod neg pos abs eq ne lt le gt ge"),
    **_named(operator, "and_ or_ xor not_ rshift"),
    **_named(math, "ceil floor trunc"),
    **_named(torch, "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum"),
    **{
        f"_sym_{name}": getattr(math, name)
        for name in ("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "pow": _bounded(operator.pow),
    "lshift": _bounded(operator.lshift),
    "round": round,
    "value": lambda value: value,
}
# PyTorch's wrappers that make a custom op with mutated arguments functional.
WRAPPERS = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")

# A file names its ops, so none of these may reach the file system, the network or raw memory.
_DENIED_NAMESPACES = (
    *("c10d", "_c10d", "_dtensor", "symm_mem", "fsdp", "prim", "debugprims", "profiler", "export"),
    *("inductor", "_inductor", "static_runtime", "streams", "triton", "_test", "mkldnn", "onednn"),
)
_DENIED_OPS = ("aten.from_file.", "aten.save.", "aten._reshape_alias", "aten.set.", "aten.resize.")
# These address their operand's memory, which the graph defines as contiguous and all its own.
STRIDED_OPS = tuple(f"aten.as_strided{kind}.default" for kind in ("", "_copy", "_scatter"))
_NEED_CONTIGUOUS = (*STRIDED_OPS, "aten.view.dtype", "aten.view_as_complex.default")


def find_op(name: str) -> Any:
    """The registered operator of that name."""
    namespace, packet, overload = [*name.split(".", 2), "", ""][:3]
    denied = namespace.startswith(_DENIED_NAMESPACES) and namespace != "prims"
    if denied or name.startswith(_DENIED_OPS):
        raise OfframpError(f"a program may not call {name}: take it out of the model")
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, RuntimeError, ValueError):
        op = None
    if not isinstance(op, torch._ops.OpOverload):
        raise OfframpError(
            f"PyTorch {torch.__version__} has no operator {name}. If it is a custom op, import "
            "the module that registers it before the call"
        )
    return op


@functools.cache
def _function(name: str) -> Callable[[dict[str, Any]], Any]:
    if name.startswith("python.") and name[7:] in PYTHON_OPS:
        return lambda args: PYTHON_OPS[name[7:]](*args.values())
    if name in QUANTIZED_OPS:
        return lambda args: QUANTIZED_OPS[name](**args)
    if name in WRAPPERS:
        wrapper = getattr(torch.ops.higher_order, name.partition(".")[2])
        return lambda args: wrapper(args.pop("_op"), **args)
    op = find_op(name)
    if op._schema.is_mutable:
        raise FormatError(f"{name} writes to its operands, which no step of a program may do")
    positional = [argument.name for argument in op._schema.arguments if not argument.kwarg_only]

    def call(args: dict[str, Any]) -> Any:
        if name in _NEED_CONTIGUOUS:
            args["self"] = args["self"].clone(memory_format=torch.contiguous_format)
        for statistic in ("running_mean", "running_var"):
            # Norms in training mode write to these, although their schemas do not say so.
            if args.get(statistic) is not None:
                args[statistic] = args[statistic].clone()
        return op(*[args.pop(key) for key in positional if key in args], **args)

    return call


def named_object(named: Named) -> Any:
    if named.kind == "op":
        return find_op(named.name)
    if named.kind == "device":
        return torch.device("cpu")
    found = vars(torch).get(named.name)
    if not isinstance(found, torch.dtype | torch.layout | torch.memory_format):
        raise FormatError(f"PyTorch has no {named.kind} named {named.name!r}")
    return found


def materialize(argument: Any, tensor: Callable[[Value], Any], size: Callable[[Sym], Any]) -> Any:
    """A node's argument as PyTorch takes it."""
    if isinstance(argument, tuple):
        return [materialize(item, tensor, size) for item in argument]
    if isinstance(argument, Value):
        return tensor(argument)
    if isinstance(argument, Sym):
        return size(argument)
    return named_object(argument) if isinstance(argument, Named) else argument


def flatten(result: Any) -> list[Any]:
    """An op's results in one list."""
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in flatten(item)]
    return [result]


def to_torch(value: Value, item: Any) -> Any:
    """What the runtime holds for `value`, as a tensor or a Python number."""
    return item if value.dtype in SCALAR_DTYPES else to_tensor(item, value.dtype)


def from_torch(value: Value, item: Any) -> Any:
    if value.dtype in SCALAR_DTYPES:
        return SCALAR_DTYPES[value.dtype](item)
    return to_array(item.to_dense().contiguous())


def run_node(node: Node, known: Mapping[Value, Any], sizes: Mapping[str, int]) -> list[Any]:
    """The node's flat results, given a tensor or a number for each operand that is no constant."""

    def tensor(value: Value) -> Any:
        return known[value] if value in known else to_tensor(value.data, value.dtype)

    function = _function(node.op)
    try:
        args = {
            name: materialize(argument, tensor, lambda dim: evaluate(dim, sizes))
            for name, argument in node.args.items()
        }
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return flatten(function(args))
    except OfframpError:
        raise
    except Exception as error:
        where = node.origin.source or f"node {node.origin.name}"
        raise OfframpError(f"{node.op} failed in PyTorch ({where}): {error}") from error


def sizes_in(node: Node) -> list[Sym]:
    """The dynamic sizes among the node's arguments."""
    return [leaf for leaf in leaves(tuple(node.args.values())) if isinstance(leaf, Sym)]
