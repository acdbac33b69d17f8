"""Reads the conditions on sizes that an export assumed. It keeps them as Python source."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from offramp._errors import OfframpError
from offramp._frontend.symbols import FUNCTIONS
from offramp._ir.dims import Dim, Sym
from offramp._ir.values import Value


def guards_of(exported: ExportedProgram, names: Sequence[str], inputs: Sequence[Any]) -> list[Dim]:
    """`names` are those of the positional arguments, and `inputs` the flat ones of a call."""
    if not exported._guards_code:
        return []
    args, kwargs = pytree.tree_unflatten(range(len(inputs)), exported.call_spec.in_spec)
    by_name = {**dict(zip(names, args, strict=True)), **kwargs}
    sources = {f"L['flat_args'][{position}]": item for position, item in enumerate(inputs)}
    for path, position in pytree.tree_flatten_with_path(by_name)[0]:
        sources[f"L{pytree.keystr(path)}"] = inputs[position]
    sizes: dict[str, Dim] = {}
    for source, item in sources.items():
        if isinstance(item, Value):
            sizes |= {f"{source}.size()[{axis}]": dim for axis, dim in enumerate(item.shape)}
        elif isinstance(item, int | Sym):
            sizes[source] = item
    return [parse_guard(_by_flat_names(code, by_name), sizes) for code in exported._guards_code]


def _by_flat_names(code: str, arguments: Mapping[str, Any]) -> str:
    """Guards say `L['args'][0]` and `L['kwargs']['x']` where the call has `args_0` and `x`."""

    def flat(match: re.Match[str]) -> str:
        group, position, keyword = match.groups()
        name = keyword or f"{group}_{position}"
        return f"L[{name!r}]" if group not in arguments and name in arguments else match[0]

    return re.sub(r"L\['(\w+)'\]\[(?:(\d+)|'(\w+)')\]", flat, code)


def parse_guard(code: str, sizes: Mapping[str, Dim]) -> Dim:
    """One of an export's guards, such as `L['x'].size()[0] % 2 == 0`, given its terms by text."""

    def read(node: ast.AST) -> Dim:
        if (text := ast.unparse(node)) in sizes:
            return sizes[text]
        match node:
            case ast.Constant(value=int() as number):
                return int(number)
            case ast.BinOp(left, ast.Pow(), ast.Constant(value=int() as power)) if 0 < power < 9:
                return math.prod([read(left)] * power)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return FUNCTIONS[type(op).__name__](read(left), read(right))
            case ast.UnaryOp(op, operand):
                return FUNCTIONS[type(op).__name__](read(operand))
            case ast.BoolOp(op, values):
                return FUNCTIONS[type(op).__name__](*map(read, values))
            case ast.Call(ast.Attribute(attr="floor" | "ceil" | "trunc" as rounding), [argument]):
                numerator, denominator = ratio(argument)
                sign = -1 if rounding == "ceil" else 1
                return sign * (sign * numerator // denominator)
            case ast.Call(ast.Name(name), args):
                return FUNCTIONS[name](*map(read, args))
        raise KeyError(text)

    def ratio(node: ast.AST) -> tuple[Dim, Dim]:
        match node:
            case ast.Constant(value=float() as number) if (number * 1024).is_integer():
                return number.as_integer_ratio()
            case ast.Call(ast.Name("float") | ast.Attribute(attr="sym_float"), [argument]):
                return read(argument), 1
            case ast.BinOp(left, ast.Mult() | ast.Div() as op, right):
                (a, b), (c, d) = ratio(left), ratio(right)
                return (a * c, b * d) if isinstance(op, ast.Mult) else (a * d, b * c)
        return read(node), 1

    try:
        return read(ast.parse(code, mode="eval").body)
    except (KeyError, SyntaxError) as error:
        raise OfframpError(
            f"the export holds only for sizes with {code[:200]}, which a program cannot check. "
            "Make that dimension static, or compute the size with integer arithmetic"
        ) from error
