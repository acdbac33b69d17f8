"""Runs one node in PyTorch. It serves the `torch` backend, constant folding and verification."""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offramp._backends.torch.operators import find_op, is_custom, kernel_of
from offramp._backends.torch.quantized import QUANTIZED_OPS
from offramp._errors import FormatError, OfframpError
from offramp._ir.dims import Sym, evaluate
from offramp._ir.graph import Named, Node
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._runtime.tensors import to_array, to_tensor
from offramp._torch_internals import schema_of

Arguments = dict[str, Any]

# What an exported graph may do to Python numbers, as "python.NAME".
PYTHON_OPS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in (
            *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
            *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "not_", "lshift", "rshift"),
        )
    },
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{
        f"sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("float", "int", "ite", "max", "min", "not", "sum")
    },
    **{
        f"{prefix}sym_{name}": getattr(math, name)
        for prefix in ("", "_")
        for name in (
            *("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"),
        )
    },
    "round": round,
    "value": lambda value: value,
}
_MAX_BITS = 1024

# PyTorch's wrappers that make a custom op with mutated arguments functional.
WRAPPERS = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")
# These index their operand's storage, which the graph defines as contiguous and unshared.
STRIDED_OPS = tuple(f"aten.as_strided{kind}.default" for kind in ("", "_copy", "_scatter"))
_LAYOUT_DEPENDENT = re.compile(
    r"\w+\.(as_strided|view_as_complex|view(_copy)?\.dtype|view_of_dtype)"
)
# The argument "$order.NAME" gives the dim order of a random op's operand NAME.
DIM_ORDER = "$order."
# Set on `normal_` of a non-dense tensor, for which PyTorch samples by another algorithm.
GAPS = "$gaps"
# Kernels that rely on their public wrapper to check shapes and axes.
_UNCHECKED_SHAPES = re.compile(
    r"aten\.(_fft_|_?native_batch_norm|_batch_norm_|_weight_norm_interf)"
)


@functools.cache
def _function(name: str) -> Callable[[Arguments], Any]:
    namespace, _, rest = name.partition(".")
    if namespace == "python" and rest in PYTHON_OPS:
        return functools.partial(_call_python, rest)
    if name in QUANTIZED_OPS:
        return lambda args: QUANTIZED_OPS[name](**args)
    if name in WRAPPERS:
        return functools.partial(_call_wrapper, getattr(torch.ops.higher_order, rest))
    return _operator_function(find_op(name))


def _call_python(name: str, args: Arguments) -> Any:
    """Runs a Python op on numbers, with limits that keep huge integers from hanging the call."""
    operands = [operand for operand in args.values() if operand is not None]
    for number in flatten(operands):
        if not isinstance(number, int | float):
            raise TypeError(f"{type(number).__name__} is not a number")
        if isinstance(number, int) and number.bit_length() > _MAX_BITS:
            raise OverflowError("the integer is too large")
    if name != "sym_sum" and any(isinstance(operand, list) for operand in operands):
        raise TypeError("a list is not a number")
    grows = name in ("pow", "lshift", "round") and all(isinstance(x, int) for x in operands)
    if grows and any(abs(count) > _MAX_BITS for count in operands[1:]):
        raise OverflowError("the integer is too large")
    return PYTHON_OPS[name](*operands)


def _call_wrapper(wrapper: Any, args: Arguments) -> Any:
    op = args.pop("_op")
    if not is_custom(op) or any(name.startswith("_only_clone") for name in args):
        raise FormatError(f"{op} would write to its operands, which no step of a program may do")
    return wrapper(op, **_map_tensors(_contiguous_copy, args))


def _operator_function(op: Any) -> Callable[[Arguments], Any]:
    if schema_of(op).is_mutable:
        raise FormatError(f"{op} writes to its operands, which no step of a program may do")
    kernel, lay_out = kernel_of(op), _layout_for(op)
    checks_first = _UNCHECKED_SHAPES.match(str(op))
    positional = [argument.name for argument in schema_of(op).arguments if not argument.kwarg_only]

    def call(args: Arguments) -> Any:
        return kernel(*[args.pop(name) for name in positional if name in args], **args)

    def guarded(args: Arguments) -> Any:
        if lay_out:
            args = _map_tensors(lay_out, args)
            for key in [key for key in args if key.startswith(DIM_ORDER)]:
                name, order = key.removeprefix(DIM_ORDER), args.pop(key)
                laid_out = torch.empty_permuted(args[name].shape, order, dtype=args[name].dtype)
                args[name] = laid_out.copy_(args[name])
            if args.pop(GAPS, False) and op is torch.ops.aten.normal_functional.default:
                x = args.pop("self")
                return x.new_empty_strided(x.shape, [2 * s for s in x.stride()]).normal_(**args)
        for statistic in ("running_mean", "running_var"):
            # Norms in training mode write to these, although their schemas do not say so.
            if args.get(statistic) is not None:
                args[statistic] = args[statistic].clone()
        if "unsafe" in args and not is_custom(op):
            args["unsafe"] = args["unsafe"] and _segments_fit(args)
        if checks_first:
            call(_map_tensors(lambda tensor: tensor.to("meta"), args))
        return call(args)

    return guarded


def _segments_fit(args: Arguments) -> bool:
    """Whether `segment_reduce` stays inside its data, which it does not check if `unsafe`."""
    lengths = args.get("lengths")
    if lengths is None or "data" not in args or args.get("offsets") is not None:
        return False
    size = args["data"].shape[args["axis"]]
    return bool(((lengths >= 0) & (lengths <= size)).all() and (lengths.sum(-1) <= size).all())


def _layout_for(op: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """How to make operands contiguous, if the op needs it. The graph has no `.contiguous()` calls.

    Public ops take any strides. Internal and custom kernels may not, and random ops fill a tensor
    in memory order.
    """
    if _LAYOUT_DEPENDENT.match(str(op)):
        return _contiguous_copy
    internal = not str(op).startswith("aten.") or str(op).startswith(("aten._", "aten.native_"))
    random = torch.Tag.nondeterministic_seeded in op.tags
    return torch.Tensor.contiguous if internal or random else None


def _contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], args: Arguments) -> Arguments:
    def convert(item: Any) -> Any:
        if isinstance(item, list):
            return [convert(entry) for entry in item]
        return function(item) if isinstance(item, torch.Tensor) else item

    return {name: convert(item) for name, item in args.items()}


def _dense(result: Any) -> Any:
    """A result as the graph defines it: dense, and with no conjugation or negation pending."""
    if not isinstance(result, torch.Tensor):
        return result
    if result.layout is not torch.strided or result.is_nested or result.is_quantized:
        raise TypeError("it gave a tensor that is not dense")
    return result.resolve_conj().resolve_neg() if result.is_conj() or result.is_neg() else result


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
    return to_array(item.contiguous())


def call_node(node: Node, known: Mapping[Value, Any], sizes: Mapping[str, int]) -> list[Any]:
    """The node's flat results, given a tensor or a number for each operand that is no constant."""

    def tensor(value: Value) -> Any:
        return known[value] if value in known else to_tensor(value.data, value.dtype)

    args = {
        name: materialize(argument, tensor, lambda dim: evaluate(dim, sizes))
        for name, argument in node.args.items()
    }
    return [_dense(result) for result in flatten(_function(node.op)(args))]


def run_node(node: Node, known: Mapping[Value, Any], sizes: Mapping[str, int]) -> list[Any]:
    """`call_node` for inference, whatever modes the caller is in, with errors that say where."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return call_node(node, known, sizes)
    except OfframpError:
        raise
    except Exception as error:
        where = node.origin.source or f"node {node.origin.name}"
        raise OfframpError(f"{node.op} failed in PyTorch ({where}): {error}") from error
