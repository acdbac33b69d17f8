"""Makes nodes of PyTorch calls, each in its plainest spelling. Import and tracing share it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from offramp._errors import OfframpError
from offramp._frontend.symbols import depends_on_data, dim_of
from offramp._ir.dims import Dim
from offramp._ir.graph import Named, Node, Origin, map_leaves
from offramp._ir.values import BIT_DTYPES, NUMPY_DTYPES, Value
from offramp._runtime.tensors import dtype_name

aten = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in text.split())


# Values have no strides and are never written to, so these give their operand back.
_IDENTITIES = _names(
    "alias alias_copy clone contiguous detach detach_ detach_copy lift lift_fresh lift_fresh_copy "
    "positive resolve_conj resolve_neg _lazy_clone prims::view_of prims::clone"
)
_DROPOUTS = _names("dropout dropout_ feature_dropout alpha_dropout feature_alpha_dropout")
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
CHECKS = _names("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")


def value_of(example: Any, names: Mapping[Any, Dim]) -> Value | None:
    """A new value of the type of a fake tensor or of a Python number."""
    if isinstance(example, torch.Tensor):
        dtype = dtype_name(example.dtype)
        if (dtype not in NUMPY_DTYPES and dtype not in BIT_DTYPES) or example.is_nested:
            raise OfframpError(f"a program cannot hold nested tensors or the dtype {dtype}")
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
    if isinstance(leaf, torch._ops.OpOverload):
        return Named("op", str(leaf))
    if leaf is None or isinstance(leaf, bool | int | float | complex | str):
        return leaf
    raise OfframpError(f"a program cannot hold an argument of type {type(leaf).__name__}")


@functools.cache
def _parameters(op: Any) -> list[tuple[str, bool, Any]]:
    return [
        (argument.name, argument.has_default_value(), map_leaves(literal, argument.default_value))
        for argument in op._schema.arguments
    ]


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the op's schema, by name."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, _, default) in enumerate(_parameters(op))
    }


def make_node(
    op: Any, args: dict[str, Any], outputs: Sequence[Value | None], origin: Origin
) -> Node | Value:
    """The node for a call with bound arguments, or the operand that the call only gives back."""
    name = op._schema.name
    first = next(iter(args.values()), None)
    output = outputs[0] if outputs else None
    if output is not None and len(outputs) == 1:
        dtype = Named("dtype", output.dtype)
        if name in _IDENTITIES or (name in _DROPOUTS and not (args["train"] and args["p"])):
            return first  # type: ignore[return-value]
        if name in _CASTS and isinstance(first, Value):
            if first.dtype == output.dtype:
                return first
            op, args = aten._to_copy.default, {"self": first, "dtype": dtype}
        elif name in _RESHAPES and isinstance(first, Value) and "dtype" not in args:
            op, args = (
                aten.reshape.default,
                {"self": first, "shape": args.get("size", output.shape)},
            )
        elif (name in _FILLS or name in _FILLS_WITH) and not depends_on_data(output.shape):
            fill = _FILLS.get(name, args.get("fill_value", args.get("s", args.get("value"))))
            if not isinstance(fill, Value):
                op = aten.full.default
                args = {"size": output.shape, "fill_value": fill, "dtype": dtype}
        args = bind(op, (), args)
    return Node(
        str(op),
        args,
        tuple(outputs),
        origin,
        defaults=frozenset(n for n, has, default in _parameters(op) if has and args[n] == default),
        ordered=_is_ordered(op, args),
    )


def _is_ordered(op: Any, args: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags:
        # Attention and recurrent layers carry the tag for their dropout.
        chance = args.get("dropout_p", args.get("dropout", 1))
        return bool(chance and args.get("train", args.get("training", True)) is not False)
    # Nothing says that a custom op is pure, or gives the same result twice.
    return not op._schema.returns or op.namespace not in ("aten", "prims", "quantized_decomposed", "torchao")
