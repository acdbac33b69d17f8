"""An exported program as a graph, with its calling convention and its state."""

import enum
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind

from offramp._compiler.importer.assumptions.aliasing import StrideUse, layout_of
from offramp._compiler.importer.assumptions.guards import guards_of
from offramp._compiler.importer.assumptions.ranges import (
    example_sizes,
    squeeze_guards,
    symbol_ranges,
)
from offramp._compiler.importer.assumptions.small_sizes import (
    refuse_failing_sizes,
    with_guard,
)
from offramp._compiler.importer.calls import value_of
from offramp._compiler.importer.retrace import without_mutation
from offramp._compiler.importer.symbols import dim_of
from offramp._compiler.importer.translate.fx_graph import Importer
from offramp._compiler.importer.trees import tree_of, varies
from offramp._compiler.importer.weights import constants_of, require_separate, storage_key
from offramp._errors import OfframpError
from offramp._ir.dims import Sym, symbols
from offramp._ir.executable import FORWARD, Signature, Tree
from offramp._ir.graph import Graph
from offramp._ir.values import Value
from offramp._torch_internals import pytree
from offramp._warn import warn

_STATE_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass
class Model:
    """An imported model. The graph's inputs and outputs are as `Signature` describes."""

    graph: Graph
    signature: Signature
    state: dict[str, Value]
    # Each symbol's size in the example call.
    sizes: dict[str, int]
    # A tensor or a number for each of the graph's inputs, unless the export kept none.
    examples: list[Any] | None
    # The constants that are in the memory of the user's model, by name. State is not among them.
    weights: dict[str, Value] = field(default_factory=dict)
    # The flat arguments and results of a call: values, sizes and literals.
    arguments: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    # Sizes at which the module's Python code takes a branch with other results than the graph's.
    # The signature refuses them.
    branches: list[dict[str, int]] = field(default_factory=list)
    method: str = FORWARD
    # The dynamic sizes of the method that this variant of it has fixed.
    fixed_sizes: dict[str, int] = field(default_factory=dict)


class _Inputs:
    """The value, size or literal for each placeholder of an exported graph."""

    def __init__(
        self,
        exported: ExportedProgram,
        known: dict[Hashable, Value],
        shared_state: Container[Hashable],
    ) -> None:
        specs = exported.graph_signature
        placeholders = exported.graph.find_nodes(op="placeholder")
        pairs = list(zip(placeholders, specs.input_specs, strict=True))
        stateful = [str(spec.target) for spec in specs.output_specs if spec.kind in _STATE_KINDS]
        used = [spec.target for node, spec in pairs if spec.target and node.users]
        self.tensors = {**exported.constants, **exported.state_dict}
        constants = constants_of(
            {name: self.tensors.get(name) for name in (*used, *stateful)}, known
        )
        # What another method writes is state here too, and passes through unchanged.
        shared = (name for name in constants if storage_key(constants[name]) in shared_state)
        self.only_read = [name for name in shared if name not in stateful]
        stateful += self.only_read

        # The initial state, and the graph's inputs that hold it.
        self.initial = {name: constants[name] for name in stateful}
        require_separate(self.initial, constants)
        self.weights = {name: v for name, v in constants.items() if name not in self.initial}
        self.state = {name: Value(v.dtype, v.shape) for name, v in self.initial.items()}
        # The flat arguments of a call, by placeholder: values, sizes and literals.
        self.user = {
            node.name: _user_input(node, spec)
            for node, spec in pairs
            if spec.kind is InputKind.USER_INPUT
        }
        # Those that vary, as the graph's inputs.
        self.values = {
            name: item if isinstance(item, Value) else Value("py_int", ())
            for name, item in self.user.items()
            if varies(item)
        }
        held = constants | self.state
        self.given = [self.user.get(node.name, held.get(spec.target or "")) for node, spec in pairs]

    def position(self, name: str | None) -> int:
        return list(self.values).index(name or "")

    def bound_symbols(self) -> frozenset[str]:
        shapes = [dim for value in self.values.values() for dim in value.shape]
        return symbols([*shapes, *(item for item in self.user.values() if isinstance(item, Sym))])


def _user_input(node: fx.Node, spec: InputSpec) -> Any:
    example = node.meta.get("val")
    if isinstance(spec.arg, ConstantArgument):
        return spec.arg.value
    if isinstance(example, enum.Enum):
        return example
    if isinstance(example, torch.Tensor):
        return value_of(example)
    if isinstance(example, torch.SymInt | int):
        return dim_of(example)
    raise OfframpError(f"input {node.name!r} must be a tensor, a number, a string or None")


def import_program(
    original: ExportedProgram,
    positional: tuple[str, ...] | None = None,
    constants: dict[Hashable, Value] | None = None,
    shared_state: Container[Hashable] = (),
) -> Model:
    """`positional` names the parameters that the module takes by position, where that is known.

    `constants` and `shared_state` are those of the program's other methods, by `storage_key`.
    """
    exported = without_mutation(original)
    inputs = _Inputs(exported, {} if constants is None else constants, shared_state)
    importer = Importer([*inputs.values.values(), *inputs.state.values()])
    returned = importer.run(exported.graph_module, inputs.given)
    outputs = list(zip(exported.graph_signature.output_specs, returned, strict=True))
    results = [item for spec, item in outputs if spec.kind is OutputKind.USER_OUTPUT]
    mutated = {
        inputs.position(spec.target): item
        for spec, item in outputs
        if spec.kind is OutputKind.USER_INPUT_MUTATION
    }
    for position, written in mutated.items():
        name, value = list(inputs.values.items())[position]
        if written.rank != value.rank or (not value.is_dynamic and written.shape != value.shape):
            raise OfframpError(f"the model reshapes its input {name!r} in place; reshape a view")
    new_state = [item for spec, item in outputs if spec.kind in _STATE_KINDS]
    new_state += [inputs.state[name] for name in inputs.only_read]
    graph = importer.finish([*filter(varies, results), *mutated.values(), *new_state])

    call, user = original.module_call_graph[0].signature, list(inputs.user.values())
    assert call is not None
    args, kwargs = tree_of(call.in_spec, iter(user)).children
    names = _argument_names(call.forward_arg_names, len(args.children))
    bound = inputs.bound_symbols()
    sizes = example_sizes(original, bound)
    guards = [*importer.guards, *guards_of(original, names, user, sizes), *squeeze_guards(graph)]
    strides = StrideUse(original.graph_module, sizes)
    fakes = {
        node.name: node.meta.get("val") for node in original.graph.find_nodes(op="placeholder")
    }
    examples = _examples(original, inputs.user)
    signature = Signature(
        arguments=Tree("dict", args.children + kwargs.children, (*names, *kwargs.keys)),
        positional=positional if positional and positional[: len(names)] == names else names,
        results=tree_of(call.out_spec, iter(results)),
        mutated=tuple(mutated),
        symbols=symbol_ranges(original, bound),
        guards=tuple(dict.fromkeys(guard for guard in guards if isinstance(guard, Sym))),
        integers=tuple(
            (inputs.position(name), str(item))
            for name, item in inputs.user.items()
            if isinstance(item, Sym)
        ),
        layouts=tuple(
            layout_of(position, fakes[name], *strides.inputs[name], sizes)
            for position, name in enumerate(inputs.values)
            if name in strides.inputs and isinstance(fakes[name], torch.Tensor)
        ),
        repeats=_repeats(list(inputs.values), examples or []),
    )
    for guard, reason in strides.guards:
        signature = with_guard(signature, guard, reason)
    signature = refuse_failing_sizes(signature, Graph(nodes=graph.nodes + importer.slices), sizes)
    if examples is not None:
        examples += [inputs.tensors[name].detach() for name in inputs.state]
    return Model(graph, signature, inputs.initial, sizes, examples, inputs.weights, user, results)


def _argument_names(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    return tuple(names[:count]) if names else tuple(f"arg{i}" for i in range(count))


def flat_examples(exported: ExportedProgram) -> list[Any]:
    args, kwargs = exported.example_inputs
    order = exported.call_spec.in_spec.child(1).context
    return pytree.tree_leaves((args, {name: kwargs[name] for name in order}))


def _examples(exported: ExportedProgram, user: Mapping[str, Any]) -> list[Any] | None:
    if exported.example_inputs is None:
        return None
    pairs = zip(user.values(), flat_examples(exported), strict=True)
    return [example for item, example in pairs if varies(item)]


def _repeats(names: Sequence[str], examples: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """The positions of inputs that were given one tensor, which export reads from one of them."""
    seen: dict[int, int] = {}
    pairs = []
    for position, item in enumerate(examples):
        first = seen.setdefault(id(item), position)
        if isinstance(item, torch.Tensor) and first != position:
            pairs.append((first, position))
            warn(
                f"the program was exported with one tensor as both {names[first]!r} and "
                f"{names[position]!r}, so it reads only one of them, and calls must pass equal "
                "ones; export it with distinct tensors"
            )
    return tuple(pairs)
