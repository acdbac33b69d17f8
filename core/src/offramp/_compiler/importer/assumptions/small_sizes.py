"""Finds the sizes of 0 and 1 at which an op fails, or gives another shape than export says."""

import itertools
import math
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import torch

from offramp._backends.torch.interpreter import run_node, to_torch
from offramp._backends.torch.operators import find_op
from offramp._compiler.importer.symbols import depends_on_data
from offramp._errors import OfframpError
from offramp._ir.dims import Dim, Sym, apply, evaluate, symbol, symbols
from offramp._ir.executable import Signature
from offramp._ir.graph import Graph, Node, call_key
from offramp._ir.values import SCALAR_DTYPES, Value

# A corner case: some sizes, each with the value 0 or 1. All other sizes are larger.
Corner = frozenset[tuple[Dim, int]]

# These take operands of any size, as pointwise ops do.
_ANY_SIZE = re.compile(
    r"aten\.(linear|matmul|permute|transpose|unsqueeze|_to_copy|layer_norm|softmax|embedding|full"
    r"|scaled_dot_product_attention|flatten|sum|mean|var|std|var_mean|std_mean)\."
)
# Their meta kernels check less than their CPU kernels do.
_NEEDS_DATA = re.compile(r"index|gather|scatter|take|pad")
_MAX_CPU_ELEMENTS = 1 << 14
_MAX_COMBINED = 3


def corners(example: Mapping[str, int]) -> list[Corner]:
    """Ways to make some of these symbols 1, or 0. Smaller corners come first.

    Symbols that are equal in the example, such as the lengths of two inputs, also go together.
    """
    equal = [[name for name in example if example[name] == size] for size in set(example.values())]
    found = {frozenset((name, 1) for name in example)}
    for groups in ([[name] for name in example], equal):
        found |= {frozenset((name, 0) for name in group) for group in groups}
        for count in range(1, _MAX_COMBINED + (len(groups) <= _MAX_COMBINED + 1)):
            for some in itertools.combinations(groups, count):
                found.add(frozenset((name, 1) for group in some for name in group))
    ordered = sorted(filter(None, found), key=lambda corner: (len(corner), sorted(corner)))
    return [frozenset((symbol(name), value) for name, value in corner) for corner in ordered]


def sizes_at(corner: Corner, example: Mapping[str, int]) -> dict[str, int]:
    return {**example, **{str(size): value for size, value in corner}}


def admits(signature: Signature, sizes: Mapping[str, int]) -> bool:
    """Whether a call with these sizes passes the program's checks."""
    try:
        return all(
            s.minimum <= sizes[s.name] <= (math.inf if s.maximum is None else s.maximum)
            for s in signature.symbols
        ) and all(evaluate(guard, sizes) for guard in signature.guards)
    except (ZeroDivisionError, KeyError):
        return False


def refusing(signature: Signature, problems: Mapping[Corner, str | None]) -> Signature:
    """The signature with a guard against each corner that has a problem. None means it works."""

    def at_corner(corner: Corner) -> Dim:
        return math.prod(apply("==", size, value) for size, value in corner)

    covered: list[Corner] = []
    for corner, problem in problems.items():
        if problem is None or any(smaller < corner for smaller in covered):
            continue
        # A larger corner that works is an exception to this one.
        larger = [c for c, other in problems.items() if c > corner and not other]
        exceptions = [
            at_corner(c - corner) for c in larger if not any(other < c for other in larger)
        ]
        refused = at_corner(corner)
        if exceptions:
            refused *= apply("==", sum(exceptions), 0)
        else:
            covered.append(corner)
        signature = with_guard(signature, 1 - refused, problem)
    ranges = []
    for item in signature.symbols:
        while 1 - apply("==", symbol(item.name), item.minimum) in signature.guards:
            item = replace(item, minimum=item.minimum + 1)
        ranges.append(item)
    return replace(signature, symbols=tuple(ranges))


def with_guard(signature: Signature, guard: Dim, reason: str) -> Signature:
    if not isinstance(guard, Sym) or guard in signature.guards:
        return signature
    return replace(
        signature, guards=(guard, *signature.guards), reasons=(reason, *signature.reasons)
    )


def refuse_failing_sizes(
    signature: Signature, graph: Graph, example: Mapping[str, int]
) -> Signature:
    """Try each distinct call in the graph at the small values of its symbols."""
    seen: set[Hashable] = set()
    for node, reached in _nodes(graph, 1) if example else ():
        tensors = [*node.values(), *node.results()]
        sizes = [reached, *node.sizes(), *(size for value in tensors for size in value.shape)]
        names = symbols(sizes)
        if not names or depends_on_data(sizes) or not _may_fail(node, tensors):
            continue
        key = reached, call_key(node, _dummy_key)
        if key in seen or not names <= example.keys():
            continue
        seen.add(key)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            problems = {
                corner: _problem(node, at, example) if evaluate(reached, at) else None
                for corner in corners({name: example[name] for name in names})
                if admits(signature, at := sizes_at(corner, example))
            }
        signature = refusing(signature, problems)
    return signature


def _nodes(graph: Graph, reached: Dim) -> Iterator[tuple[Node, Dim]]:
    """Each node, with the condition on sizes under which it runs."""
    conditions = {n.outputs[0]: n.args["value"] for n in graph.nodes if n.op == "python.value"}
    for node in graph.nodes:
        yield node, reached
        taken = conditions.get(next(node.values())) if node.op == "control.cond" else None
        for position, body in enumerate(node.bodies):
            side = 1 if taken is None else 1 - taken if position else taken
            yield from _nodes(body, reached * side)


def _dummy_key(value: Value) -> Hashable:
    return value if value.is_constant and _is_index(value) else (value.dtype, value.shape)


def _is_index(value: Value) -> bool:
    return value.dtype in ("int64", "int32", "bool")


def _may_fail(node: Node, tensors: list[Value]) -> bool:
    return not (
        not node.op.startswith("aten.")
        or node.ordered
        or _ANY_SIZE.match(node.op)
        or any(value.dtype in SCALAR_DTYPES for value in tensors)
        or torch.Tag.pointwise in find_op(node.op).tags
    )


def _problem(node: Node, sizes: Mapping[str, int], example: Mapping[str, int]) -> str | None:
    where = f"{node.origin.op or node.op} ({node.origin.source or node.origin.name})"
    try:
        counts = [evaluate(value.numel, sizes) for value in (*node.values(), *node.results())]
    except ZeroDivisionError:
        return f"a size of {where} divides by zero"
    # Some CPU kernels crash on an empty tensor.
    real = min(counts) > 0 and (max(counts) <= _MAX_CPU_ELEMENTS or _NEEDS_DATA.search(node.op))
    device = "cpu" if real else "meta"
    problem = _trial(node, sizes, device)
    # If it also fails at the example's sizes, the dummy operands are at fault.
    return f"{where} {problem}" if problem and not _trial(node, example, device) else None


def _trial(node: Node, sizes: Mapping[str, int], device: str) -> str | None:
    def dummy(value: Value) -> torch.Tensor:
        if device == "cpu" and value.is_constant and _is_index(value):
            return torch.as_tensor(to_torch(value, value.data))
        zero = torch.zeros((), dtype=getattr(torch, value.dtype), device=device)
        return zero.expand([max(size, 0) for size in evaluate(value.shape, sizes)])

    try:
        results = run_node(node, {value: dummy(value) for value in node.values()}, sizes)
    except (OfframpError, ZeroDivisionError) as error:
        return f"fails: {str(error.__cause__ or error).strip().partition(chr(10))[0][:200]}"
    for value, result in zip(node.outputs, results, strict=False):
        if value and torch.is_tensor(result) and result.shape != evaluate(value.shape, sizes):
            return "gives another shape than at the sizes that export traced"
    if len(results) < len(node.outputs):
        return "gives fewer results than at the sizes that export traced"
    return None
