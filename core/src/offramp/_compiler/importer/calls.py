"""Builds nodes from PyTorch calls, in canonical form. The importer and the tracer share it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from offramp._compiler.importer.symbols import NO_NAMES, dim_of
from offramp._errors import OfframpError
from offramp._ir.dims import Dim, Shape
from offramp._ir.graph import Named, Node, Origin, map_leaves
from offramp._ir.values import BIT_DTYPES, NUMPY_DTYPES, Value
from offramp._runtime.tensors import dtype_name
from offramp._torch_internals import OpOverload, schema_of

aten = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in text.split())


# Values have no strides and are never written to, so these are identities.
_IDENTITIES = _names(
    "alias alias_copy clone contiguous detach detach_ detach_copy lift lift_fresh lift_fresh_copy "
    "positive requires_grad_ resolve_conj resolve_neg _lazy_clone prims::view_of prims::clone"
)
_DROPOUTS = frozenset(
    f"aten::{kind}dropout{suffix}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
)
_CASTS = _names("to _to_copy type_as prims::convert_element_type")
# A contiguous result of a delegate can make a `view` illegal that was legal in the model.
_RESHAPES = _names("view view_copy view_as reshape_as _unsafe_view _reshape_alias _reshape_copy")
# These read at most the shape of a tensor operand. PyTorch leaves `empty` undefined.
_FILLS = {
    **dict.fromkeys(_names("zeros zeros_like new_zeros zero"), 0),
    **dict.fromkeys(_names("empty empty_like new_empty empty_strided new_empty_strided"), 0),
    **dict.fromkeys(_names("empty_permuted prims::empty_permuted prims::empty_strided"), 0),
    **dict.fromkeys(_names("ones ones_like new_ones"), 1),
}
_FILLS_WITH = _names("full_like new_full scalar_tensor fill")
_PURE_NAMESPACES = ("aten", "prims", "quantized_decomposed", "torchao")
_UNIQUES = _names("unique_consecutive unique_dim")
CHECKS = _names("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")


def checked_dtype(dtype: torch.dtype) -> str:
    name = dtype_name(dtype)
    if name not in NUMPY_DTYPES and name not in BIT_DTYPES:
        raise OfframpError(f"a program cannot hold the dtype {name}")
    return name


def value_of(example: Any, names: Mapping[Any, Dim] = NO_NAMES) -> Value | None:
    """A new value of the type of a fake tensor or of a Python number."""
    if isinstance(example, torch.Tensor):
        if example.is_nested or example.layout is not torch.strided:
            raise OfframpError("a program cannot hold sparse or nested tensors; use dense ones")
        dtype = checked_dtype(example.dtype)
        return Value(dtype, tuple(dim_of(size, names) for size in example.shape))
    for dtype, kinds in (
        ("py_bool", (bool, torch.SymBool)),
        ("py_int", (int, torch.SymInt)),
        ("py_float", (float, torch.SymFloat)),
    ):
        if isinstance(example, kinds):
            return Value(dtype, ())
    return None


def literal(leaf: Any) -> Any:
    """An argument that is not computed, as nodes hold it."""
    if isinstance(leaf, torch.dtype | torch.layout | torch.memory_format):
        return Named(type(leaf).__name__, str(leaf).removeprefix("torch."))
    if isinstance(leaf, torch.device):
        return Named("device", "cpu")
    if isinstance(leaf, OpOverload):
        return Named("op", str(leaf))
    if leaf is None or isinstance(leaf, bool | int | float | complex | str):
        return leaf
    raise OfframpError(f"a program cannot hold an argument of type {type(leaf).__name__}")


@functools.cache
def _parameters(op: Any) -> list[tuple[str, bool, Any]]:
    return [
        (argument.name, argument.has_default_value(), map_leaves(literal, argument.default_value))
        for argument in schema_of(op).arguments
    ]


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the op's schema, by name."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, _, default) in enumerate(_parameters(op))
    }


def is_identity(op: Any, args: Mapping[str, Any]) -> bool:
    """Whether the call returns the elements of its operand, and writes nothing."""
    name = schema_of(op).name
    return name in _IDENTITIES or (name in _DROPOUTS and not (args["train"] and args["p"]))


def imported_as(op: Any) -> Any:
    """The op that `make_node` turns every call of `op` into, or None if it removes them all."""
    schema = schema_of(op)
    if schema.name in _IDENTITIES:
        return None
    if schema.name in _CASTS:
        return aten._to_copy.default
    if schema.name in _RESHAPES and any(argument.name == "size" for argument in schema.arguments):
        return aten.reshape.default
    return op


def make_node(
    op: Any,
    args: dict[str, Any],
    outputs: Sequence[Value | None],
    origin: Origin,
    is_known: Callable[[Shape], bool] = lambda shape: True,
) -> Node | Value:
    """The node for a call with bound arguments, or its operand if it is an identity.

    `is_known` says whether a shape can be computed before the node runs.
    """
    first = next(iter(args.values()), None)
    if len(outputs) == 1 and (output := outputs[0]) is not None:
        if isinstance(first, Value) and (
            is_identity(op, args) or (schema_of(op).name in _CASTS and first.dtype == output.dtype)
        ):
            return first
        op, args = _canonical(op, args, first, output, is_known(output.shape))
        args = bind(op, (), args)
    elif schema_of(op).name in _UNIQUES and args.get("dim") == -1:
        # PyTorch's fake kernel repeats the input's shape behind the new size.
        values, _, counts = outputs
        if values and counts:
            values.shape = values.shape[: args["self"].rank]
            counts.shape = values.shape[-1:]
    return Node(
        str(op),
        args,
        tuple(outputs),
        origin,
        defaults=frozenset(n for n, has, default in _parameters(op) if has and args[n] == default),
        ordered=_is_ordered(op, args),
    )


def _canonical(
    op: Any, args: dict[str, Any], first: Any, output: Value, shape_is_known: bool
) -> tuple[Any, dict[str, Any]]:
    name, dtype = schema_of(op).name, Named("dtype", output.dtype)
    if name in _CASTS and isinstance(first, Value):
        return aten._to_copy.default, {"self": first, "dtype": dtype}
    if name in _RESHAPES and "dtype" not in args:
        if "size" in args or shape_is_known:
            return aten.reshape.default, {"self": first, "shape": args.get("size", output.shape)}
        return aten.reshape_as.default, args
    if name == "aten::expand_as" and shape_is_known:
        return aten.expand.default, {"self": first, "size": output.shape}
    if (name in _FILLS or name in _FILLS_WITH) and shape_is_known:
        fill = _FILLS.get(name, args.get("fill_value", args.get("s", args.get("value"))))
        if not isinstance(fill, Value):
            return aten.full.default, {"size": output.shape, "fill_value": fill, "dtype": dtype}
    return op, args


def _is_ordered(op: Any, args: Mapping[str, Any]) -> bool:
    # Nothing says that a custom op is pure, or gives the same result twice.
    if not schema_of(op).returns or op.namespace not in _PURE_NAMESPACES:
        return True
    return is_random(op, args)


def is_random(op: Any, args: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Attention and recurrent layers carry the tag for their dropout.
    probability = args.get("dropout_p", args.get("dropout", 1))
    training = args.get("train", args.get("training")) is not False
    disabled = schema_of(op).name in _DROPOUTS and not args["p"]
    return training and probability != 0 and not disabled
