"""Checks the text in a .pt2's graph that PyTorch evaluates, imports or pastes into Python code."""

import ast
import builtins
import dataclasses
import enum
import json
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import sympy
from torch._export.serde import schema
from torch._export.serde.union import _Union
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from offramp._torch_internals import pytree

_OPERATOR = re.compile(
    r"torch\.ops\.(?!aten\.(save|from_file)\.)\w+\.\w+(\.\w+)?|(_operator|math)\.[a-z]\w*"
    r"|torch\.(_?sym_|_functorch\.predispatch\.|amp\.autocast_mode\._|_C\._set_grad_)\w+"
    r"|torch\.(autograd\.grad_mode\.set_grad_enabled|fx\.experimental\.symbolic_shapes\.cast_\w+)"
)
_ARITHMETIC = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.keyword),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)
_GUARD_FUNCTION = re.compile(
    r"math\.[a-z]\w*|torch\._?sym_\w+|abs|min|max|round|int|float|bool|len|inf"
)
_SIZE_METHODS = ("size", "stride", "storage_offset", "dim", "numel", "item")
_FACTORIES = ("list", "dict", "set", "tuple", "int", "float", "bool", "str")


class RunsCode(Exception):
    """Loading the file could run code. The message names the offending content."""


def require_plain_text(item: Any, field: str = "") -> None:
    """`item` is a serialized program, or the part of one that is in `field`."""
    if isinstance(item, list):
        for entry in item:
            require_plain_text(entry, field)
    elif field in _RULES and item is not None:
        if not (isinstance(item, str) and _RULES[field](item)):
            raise RunsCode(f"{item!r:.80} as {field}")
    elif isinstance(item, str) and field.startswith("as_"):  # It may be where a number should be.
        require_plain_text(item, "as_string")
    elif isinstance(item, dict):
        require_plain_text([*item.values()], field)
    elif isinstance(item, schema.NamedArgument) and item.arg.type in ("as_string", "as_strings"):
        require_plain_text(item.name, "name")  # FX quotes an operator's arguments properly.
    elif isinstance(item, _Union):
        require_plain_text(item.value, item.type)
    elif dataclasses.is_dataclass(item):
        for name, value in vars(item).items():
            require_plain_text(value, name)


def require_plain_keys(example_inputs: Any) -> None:
    """The keys of nested inputs are pasted into the code of the guards."""
    for path, _ in pytree.tree_flatten_with_path(example_inputs)[0]:
        if not _is_path(pytree.keystr(path)):
            raise RunsCode(f"an input named {pytree.keystr(path):.80}")


def _matches(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern).fullmatch


_is_path = _matches(r'[^"\\\x00-\x1f]*')
_is_quotable = _matches(r"""[^"'\\\x00-\x1f]*""")
_is_argument = _matches(r"[\w.\- ]*")


def _expression(text: str, allowed: Callable[[ast.AST], bool]) -> bool:
    try:
        return bool(_is_path(text)) and allowed(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _is_arithmetic(node: ast.AST, allowed: Callable[[ast.AST], bool]) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float | None)
    return isinstance(node, _ARITHMETIC) and all(map(allowed, ast.iter_child_nodes(node)))


def _is_sympy_name(name: str) -> bool:
    """A class or a constant of SymPy's, or a name that `sympify` takes for a new symbol."""
    if name not in vars(sympy):
        return name.isidentifier() and name not in vars(builtins) and not name.startswith("_")
    found = vars(sympy)[name]
    return issubclass(found if isinstance(found, type) else type(found), sympy.Basic)


def _is_size(node: ast.AST) -> bool:
    """SymPy evaluates the text, and most strings that are arguments in it."""
    match node:
        case ast.Name(name):
            return _is_sympy_name(name)
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)], keywords):
            return _is_sympy_name(name) and all(map(_is_size, keywords))
        case ast.Call(ast.Name("Float"), [ast.Constant(str() as digits)], keywords):
            return bool(re.fullmatch(r"[-+.\de]+", digits)) and all(map(_is_size, keywords))
        case ast.Call(ast.Name() as function, args, keywords):
            return all(map(_is_size, [function, *args, *keywords]))
    return _is_arithmetic(node, _is_size)


def _is_input(node: ast.AST) -> bool:
    """Such as `L['batch'].mask.size()[0]`."""
    match node:
        case ast.Subscript(value, ast.Constant(key)):
            return bool(_is_quotable(str(key))) and _is_input(value)
        case ast.Subscript(value, index):
            return _is_guard(index) and _is_input(value)
        case ast.Attribute(value, name):
            return not name.startswith("__") and _is_input(value)
        case ast.Call(ast.Attribute(value, name), [], []):
            return name in _SIZE_METHODS and _is_input(value)
    return isinstance(node, ast.Name) and node.id == "L"


def _is_guard(node: ast.AST) -> bool:
    if _is_input(node):
        return True
    match node:
        case ast.Name() | ast.Attribute():
            name = ast.unparse(node)
            return bool(_GUARD_FUNCTION.fullmatch(name)) or (
                name in SYMPY_INTERP and name != "torch"
            )
        case ast.Call(ast.Name() | ast.Attribute() as function, args, []):
            return not _is_input(function) and all(map(_is_guard, [function, *args]))
    return _is_arithmetic(node, _is_guard)


def _imports_nothing(item: Any) -> bool:
    """Whether a serialized pytree names only builtin factories, and enums that are loaded."""
    if isinstance(item, str):  # A node's context is JSON inside JSON.
        try:
            inner = json.loads(item)
        except ValueError:
            return True
        return _imports_nothing(inner)
    if isinstance(item, list):
        return all(map(_imports_nothing, item))
    if not isinstance(item, dict):
        return True
    if "__enum__" in item:
        module, _, path = item["fqn"].partition(":")
        found = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        if not isinstance(found, enum.EnumMeta):
            return False
    if "default_factory_module" in item and not (
        item["default_factory_module"] == "builtins" and item["default_factory_name"] in _FACTORIES
    ):
        return False
    return _imports_nothing([*item.values()])


def _is_input_spec(text: str) -> bool:
    """The keywords become parameters of the generated `forward`."""
    if not _imports_nothing(text):
        return False
    keywords = [child["context"] for child in json.loads(text)[1]["children_spec"][1:]]
    return all(_is_argument(str(key)) for keys in keywords for key in json.loads(keys) or ())


_RULES: dict[str, Callable[[str], object]] = {
    "expr_str": cache(lambda text: "#" not in text and _expression(text, _is_size)),
    "guards_code": lambda text: "#" not in text and _expression(text, _is_guard),
    "in_spec": _is_input_spec,
    "out_spec": _imports_nothing,
    "forward_arg_names": _is_argument,
    "as_string": _is_quotable,
    **dict.fromkeys(("target", "as_operator"), _OPERATOR.fullmatch),
    **dict.fromkeys(("name", "as_name", "user_input_name"), lambda text: f"_{text}".isidentifier()),
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "fqn"), _is_path),
    "custom_obj_name": _is_path,
}
