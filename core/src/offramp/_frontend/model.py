"""An exported program as a graph, with its calling convention and its state."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from offramp._errors import OfframpError
from offramp._frontend.calls import value_of
from offramp._frontend.importer import Importer, constant_of
from offramp._frontend.mutation import without_mutation
from offramp._frontend.symbols import dim_of, parse_guard
from offramp._ir.dims import Dim, Sym, symbols
from offramp._ir.executable import Signature, Symbol, Tree
from offramp._ir.graph import Graph
from offramp._ir.values import Value

_LEAF = Tree("leaf")
_STATE_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass
class Model:
    graph: Graph
    signature: Signature
    state: dict[str, Value]
    # Each symbol's size in the example call.
    sizes: dict[str, int]
    # A tensor or a number for each of the graph's inputs, unless the export kept none.
    examples: list[Any] | None


def import_program(original: ExportedProgram, positional: tuple[str, ...] | None = None) -> Model:
    """`positional` names the parameters that the module takes by position, where that is known."""
    exported = without_mutation(original)
    specs = exported.graph_signature
    placeholders = exported.graph.find_nodes(op="placeholder")
    tensors = {**exported.constants, **exported.state_dict}
    stateful = [spec.target for spec in specs.output_specs if spec.kind in _STATE_KINDS]

    given: list[Any] = []
    user: list[Any] = []
    inputs: dict[str, Value] = {}
    state: dict[str, Value] = {}
    tied: dict[Any, Value] = {}
    integers: list[tuple[int, str]] = []
    for node, spec in zip(placeholders, specs.input_specs, strict=True):
        example = node.meta.get("val")
        item: Any
        if spec.kind is not InputKind.USER_INPUT:
            item = _weight(tensors.get(spec.target or ""), spec.target, tied)
            if spec.target in stateful:
                item = state[spec.target] = Value(item.dtype, item.shape)
        elif isinstance(spec.arg, ConstantArgument):
            item = spec.arg.value
        elif isinstance(example, torch.Tensor):
            item = inputs[node.name] = value_of(example, {})  # type: ignore[assignment]
        elif isinstance(example, torch.SymInt | int):
            item = dim_of(example, {})
            if isinstance(item, Sym):
                integers.append((len(inputs), str(item)))
                inputs[node.name] = Value("py_int", ())
        else:
            raise OfframpError(f"input {node.name!r} must be a tensor, a number, a string or None")
        given.append(item)
        if spec.kind is InputKind.USER_INPUT:
            user.append(item)

    guards: list[Dim] = []
    importer = Importer(guards)
    importer.graph.inputs = [*inputs.values(), *(state[name] for name in stateful if name)]
    outputs = list(zip(specs.output_specs, importer.run(exported.graph_module, given), strict=True))
    results = [item for spec, item in outputs if spec.kind is OutputKind.USER_OUTPUT]
    mutated = {
        list(inputs).index(spec.target or ""): item
        for spec, item in outputs
        if spec.kind is OutputKind.USER_INPUT_MUTATION
    }
    new_state = [item for spec, item in outputs if spec.kind in _STATE_KINDS]
    graph = importer.finish([*filter(_varies, results), *mutated.values(), *new_state])

    call = original.module_call_graph[0].signature
    assert call is not None
    args, kwargs = _tree(call.in_spec, iter(user)).children
    names = _argument_names(call.forward_arg_names, len(args.children))
    arguments = Tree("dict", args.children + kwargs.children, (*names, *kwargs.keys))
    guards += _guards(original, call.in_spec, names, user)
    bound = symbols([d for item in user if _varies(item) for d in getattr(item, "shape", [item])])
    signature = Signature(
        arguments=arguments,
        positional=positional if positional and positional[: len(names)] == names else names,
        results=_tree(call.out_spec, iter(results)),
        mutated=tuple(mutated),
        symbols=tuple(_symbols(original, bound)),
        guards=tuple(dict.fromkeys(guard for guard in guards if isinstance(guard, Sym))),
        integers=tuple(integers),
    )
    initial = {name: constant_of(tensors[name]) for name in stateful if name}
    examples = _examples(original, user)
    if examples is not None:
        examples += [tensors[name].detach() for name in initial]
    return Model(graph, signature, initial, _example_sizes(placeholders, bound), examples)


def _varies(item: Any) -> bool:
    return isinstance(item, Value | Sym)


def _weight(tensor: Any, name: str | None, tied: dict[Any, Value]) -> Value:
    if not isinstance(tensor, torch.Tensor):
        raise OfframpError(f"the model holds {name!r}, which is not a tensor and cannot be saved")
    value = constant_of(tensor)
    place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
    return tied.setdefault(place, value)


def _argument_names(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    return tuple(names[:count]) if names else tuple(f"arg{i}" for i in range(count))


def _tree(spec: Any, items: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        item = next(items)
        return _LEAF if _varies(item) else Tree("literal", literal=item)
    children = tuple(_tree(child, items) for child in spec.children())
    kind, context = spec.type, spec.context
    if kind in (tuple, list):
        return Tree(kind.__name__, children)
    if (
        kind.__module__ in ("builtins", "collections") and issubclass(kind, dict)
        if isinstance(kind, type)
        else False
    ):
        keys = tuple(context[1] if kind.__name__ == "defaultdict" else context)
        if not all(type(key) in (str, int) for key in keys):
            raise OfframpError(f"the keys of a dict must be strings or ints, not {keys!r}")
        return Tree("dict", children, keys)
    if isinstance(context, type) and hasattr(context, "_fields"):
        return Tree("namedtuple", children, tuple(context._fields), context.__name__)
    if kind.__module__ == "torch.return_types":
        return Tree("namedtuple", children, tuple(kind.__match_args__), kind.__name__)
    return _object_tree(kind, context, children)


def _object_tree(kind: Any, context: Any, children: tuple[Tree, ...]) -> Tree:
    """A registered class. A `ModelOutput`'s context is its field names; a dataclass's begins so."""
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    fields = (
        context[0]
        if isinstance(context, list) and context and isinstance(context[0], list)
        else context
    )
    named = isinstance(fields, list | tuple) and all(isinstance(field, str) for field in fields)
    try:
        text = json.dumps(context)
    except TypeError:
        text = None
    name = registered.serialized_type_name if registered else pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    return Tree(
        "object",
        children,
        tuple(fields) if named and len(fields) == len(children) else tuple(range(len(children))),
        f"{kind.__module__}.{kind.__qualname__}"
        if name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND
        else name,
        text,
    )


def _guards(exported: Any, in_spec: Any, names: Sequence[str], user: Sequence[Any]) -> list[Dim]:
    if not exported._guards_code:
        return []
    args, kwargs = pytree.tree_unflatten(range(len(user)), in_spec)
    sizes: dict[str, Dim] = {}
    # The guards of a module that takes `*args` call them so, and not by their flat names.
    for by_name in ({"args": args}, {**dict(zip(names, args, strict=True)), **kwargs}):
        for path, position in pytree.tree_flatten_with_path(by_name)[0]:
            item, source = user[position], f"L{pytree.keystr(path)}"
            if isinstance(item, Value):
                sizes |= {f"{source}.size()[{axis}]": dim for axis, dim in enumerate(item.shape)}
            elif isinstance(item, int | Sym):
                sizes[source] = item
    return [parse_guard(code, sizes) for code in exported._guards_code]


def _symbols(exported: ExportedProgram, bound: frozenset[str]) -> Iterator[Symbol]:
    ranges = {str(name): limits for name, limits in exported.range_constraints.items()}
    for name in sorted(bound):
        if name not in ranges:
            yield Symbol(name)
            continue
        lower, upper = int(ranges[name].lower), ranges[name].upper
        # Export treats 0 and 1 apart while it traces, and so reports 2 where no minimum was asked.
        yield Symbol(name, lower if lower != 2 else 0, int(upper) if upper < 2**62 else None)


def _example_sizes(placeholders: Sequence[Any], bound: frozenset[str]) -> dict[str, int]:
    sizes = dict.fromkeys(bound, 2)
    for node in placeholders:
        example = node.meta.get("val")
        for size in getattr(example, "shape", [example]):
            if isinstance(size, torch.SymInt):
                hints = size.node.shape_env.backed_var_to_val
                sizes |= {s.name: int(hints[s]) for s in size.node.expr.free_symbols if s in hints}
    return sizes


def _examples(exported: ExportedProgram, user: Sequence[Any]) -> list[Any] | None:
    if exported.example_inputs is None:
        return None
    args, kwargs = exported.example_inputs
    order = exported.call_spec.in_spec.child(1).context
    flat = pytree.tree_leaves((args, {name: kwargs[name] for name in order}))
    return [example for example, item in zip(flat, user, strict=True) if _varies(item)]
