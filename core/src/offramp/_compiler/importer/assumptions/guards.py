"""Parses the guards on sizes that an export keeps as Python source."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter

from offramp._compiler.importer.assumptions.ranges import symbolic_sizes
from offramp._compiler.importer.symbols import FUNCTIONS, NotInteger, from_sympy
from offramp._errors import OfframpError
from offramp._ir.dims import Dim, Sym, apply, evaluate
from offramp._ir.values import Value
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import KERNEL_CODE, guard_code
from offramp._warn import warn

# A guard on floats must hold this far to both sides, so that rounding cannot decide it.
_ROUNDING = Fraction(1, 10**11)


def guards_of(
    exported: ExportedProgram,
    names: Sequence[str],
    inputs: Sequence[Any],
    example: Mapping[str, int],
) -> list[Dim]:
    """`names` are those of the positional arguments, and `inputs` the flat ones of a call."""
    if not guard_code(exported):
        return []
    # A class such as transformers' `Cache` flattens to its tensors, and would hide other leaves.
    dummies = [torch.empty(0) if isinstance(item, Value) else item for item in inputs]
    args, kwargs = pytree.tree_unflatten(dummies, exported.call_spec.in_spec)
    by_name = {**dict(zip(names, args, strict=True)), **kwargs}
    by_identity = {id(dummy): item for dummy, item in zip(dummies, inputs, strict=True)}
    sources = {f"L['flat_args'][{position}]": item for position, item in enumerate(inputs)}
    for path, leaf in pytree.tree_flatten_with_path(by_name)[0]:
        sources[f"L{pytree.keystr(path)}"] = by_identity.get(id(leaf), leaf)
    sizes: dict[str, Dim] = {}
    for source, item in sources.items():
        if isinstance(item, Value):
            sizes |= {f"{source}.size()[{axis}]": dim for axis, dim in enumerate(item.shape)}
        elif isinstance(item, int | Sym):
            sizes[source] = item
    needless = _stride_guards(exported)
    codes = [_by_flat_names(code, by_name) for code in guard_code(exported) if code not in needless]
    return [_guard(code, sizes, example) for code in codes]


def _guard(code: str, sizes: Mapping[str, Dim], example: Mapping[str, int]) -> Dim:
    """Parse a guard such as `L['x'].size()[0] % 2 == 0`, or else pin its sizes to the example."""
    with suppress(KeyError, SyntaxError):
        tree = ast.parse(code, mode="eval").body
        low, high = (_Parser(sizes, 1 + nudge).integer(tree) for nudge in (-_ROUNDING, _ROUNDING))
        guard = low if low == high else low * high
        if evaluate(guard, example):
            return guard
    problem = f"the export holds only for sizes with {code[:200]}, which a program cannot check"
    named = [size for source, size in sizes.items() if source in code]
    if not named:
        raise OfframpError(f"{problem}. Export the model with static shapes")
    warn(f"{problem}, so these sizes are fixed. To vary them, use integer arithmetic on them")
    return math.prod(apply("==", size, evaluate(size, example)) for size in named)


def _by_flat_names(code: str, arguments: Mapping[str, Any]) -> str:
    """Guards say `L['args'][0]` and `L['kwargs']['x']` where the call has `args_0` and `x`."""

    def flat(match: re.Match[str]) -> str:
        group, position, keyword = match.groups()
        name = keyword or f"{group}_{position}"
        return f"L[{name!r}]" if group not in arguments and name in arguments else match[0]

    return re.sub(r"L\['(\w+)'\]\[(?:(\d+)|'(\w+)')\]", flat, code)


def _stride_guards(exported: ExportedProgram) -> dict[str, Any]:
    """The guards that a size is not 1, which PyTorch's kernels add while they work out strides.

    Those of the model's own code stay. So do all in a program that was loaded from a file, which
    no longer knows where they came from. Each is given as code, with its size.
    """
    shapes = next((size.shape_env for size in symbolic_sizes(exported)), None)
    if shapes is None:
        return {}
    printer = ShapeGuardPythonPrinter(
        shapes.var_to_sources, lambda s: s.name, shapes.var_to_sources
    )
    kernels: list[Any] = []
    model: list[Any] = []
    for guard in shapes.guards:
        if isinstance(guard.expr, sympy.Ne) and guard.expr.rhs == 1:
            location = guard.sloc.framework_loc
            path = getattr(location, "filename", str(location))
            (kernels if path.startswith(KERNEL_CODE) else model).append(guard.expr)
    known = shapes.var_to_sources.keys()
    needless = [e for e in kernels if e not in model and e.free_symbols <= known]
    return {printer.doprint(e): shapes.replace(e.lhs) for e in needless}


def sizes_assumed_not_one(exported: ExportedProgram) -> list[Dim]:
    """The derived sizes that a call may make 1, although export traced as if they were not."""
    sizes = []
    for expression in _stride_guards(exported).values():
        with suppress(NotInteger):
            sizes.append(from_sympy(expression))
    return list(dict.fromkeys(sizes))


@dataclass(frozen=True)
class _Parser:
    """From a syntax tree to a `Dim`, or else `KeyError`. `nudge` scales inexact floats."""

    sizes: Mapping[str, Dim]
    nudge: Fraction

    def integer(self, node: ast.AST) -> Dim:
        if (text := ast.unparse(node)) in self.sizes:
            return self.sizes[text]
        match node:
            case ast.Constant(value=int() as number):
                return int(number)
            case ast.BinOp(left, ast.Pow(), ast.Constant(value=int() as power)) if 0 < power < 9:
                return math.prod([self.integer(left)] * power)
            case ast.BinOp(left, op, right):
                return FUNCTIONS[type(op).__name__](self.integer(left), self.integer(right))
            case ast.Compare(left, [comparison], [right]):
                (a, b), (c, d) = self.ratio(left), self.ratio(right)
                return FUNCTIONS[type(comparison).__name__](a * d, c * b)
            case ast.UnaryOp(unary, operand):
                return FUNCTIONS[type(unary).__name__](self.integer(operand))
            case ast.BoolOp(logical, values):
                return FUNCTIONS[type(logical).__name__](*map(self.integer, values))
            case ast.Call(ast.Attribute(attr="floor" | "ceil" | "trunc" as rounding), [argument]):
                numerator, denominator = self.ratio(argument)
                sign = -1 if rounding == "ceil" else 1
                return sign * (sign * numerator // denominator)
            case ast.Call(ast.Name(name), args):
                return FUNCTIONS[name](*map(self.integer, args))
            case ast.Call(ast.Attribute(attr="sym_min" | "sym_max" as name), args):
                return FUNCTIONS[name.removeprefix("sym_")](*map(self.integer, args))
        raise KeyError(text)

    def ratio(self, node: ast.AST) -> tuple[Dim, Dim]:
        """A numerator and a denominator."""
        match node:
            case ast.Constant(value=float() as number):
                exact = (number * 1024).is_integer()
                return (
                    Fraction(f"{number:.13g}") * (1 if exact else self.nudge)
                ).as_integer_ratio()
            case ast.Call(ast.Name("float") | ast.Attribute(attr="sym_float"), [argument]):
                return self.integer(argument), 1
            case ast.BinOp(left, ast.Mult() | ast.Div() | ast.Add() | ast.Sub() as op, right):
                (a, b), (c, d) = self.ratio(left), self.ratio(right)
                if isinstance(op, ast.Add | ast.Sub):
                    return FUNCTIONS[type(op).__name__](a * d, c * b), b * d
                return (a * c, b * d) if isinstance(op, ast.Mult) else (a * d, b * c)
        return self.integer(node), 1
