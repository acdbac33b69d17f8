"""The calls as a module, which ExecuTorch exports, plans memory for, and serializes."""

import functools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from offramp._backends.torch.interpreter import materialize
from offramp._compiler.importer.model import Model
from offramp._compiler.partition.claims import Claim
from offramp._integrations.executorch import shapes
from offramp._integrations.executorch.calls import Body, Delegated, Flow
from offramp._integrations.executorch.delegates import LoweredBackendModule, Results
from offramp._integrations.executorch.guards import SizeCheck
from offramp._integrations.executorch.kernels import call_node, nodes_of
from offramp._ir.dims import evaluate
from offramp._ir.executable import Tree
from offramp._ir.values import Value
from offramp._runtime.tensors import to_tensor

_STATE = "offramp_state"
_CHECKED = f"{_STATE}_checked"
# State that several methods use. Loading a method would write an initial value over what the others
# have stored, so the file has none: the runtime's zeroed memory stands for "not written yet".
_SHARED = "offramp_shared"


def with_literals(tree: Tree, items: Sequence[Any]) -> list[Any]:
    """The flat arguments or results of a call, given one item for each of the tree's leaves."""
    given = iter(items)
    return [next(given) if leaf.kind == "leaf" else leaf.literal for leaf in shapes.leaves_of(tree)]


def _tensor(value: Value) -> Any:
    return to_tensor(np.require(value.data, requirements=["C", "A"]), value.dtype)


class _Scope(NamedTuple):
    """The traced constants and symbolic sizes that a body can read."""

    constants: Mapping[Value, Any]
    sizes: Mapping[str, Any]


class _Program(torch.nn.Module):
    """The calls as a module to export. Unless `whole`, it returns the body's raw outputs.

    `buffers` names the buffer for each piece of state, alike in all methods.
    Without `device_delegates`, delegates that cannot run on this machine return zeros.
    """

    def __init__(
        self,
        model: Model,
        main: Body,
        buffers: Mapping[str, str],
        whole: bool,
        device_delegates: bool,
    ) -> None:
        super().__init__()
        self.main, self.signature, self.whole = main, model.signature, whole
        calls = list(main.walk())
        self.nodes = {call: nodes_of(call) for call in calls if isinstance(call, Claim)}
        self.delegates = {
            call: LoweredBackendModule(call.delegate)
            for call in calls
            if isinstance(call, Delegated) and (device_delegates or call.runs_on_host)
        }
        self.lowered = torch.nn.ModuleList(self.delegates.values())
        self.constants = {v: f"constant{i}" for i, v in enumerate(self._constants_in(main))}
        for value, name in self.constants.items():
            self.register_buffer(name, _tensor(value))
        self.state = [buffers[name] for name in model.state]
        for name, value in zip(self.state, model.state.values(), strict=True):
            self.register_buffer(name, _tensor(value).clone())
            if name.startswith(_SHARED) and value.data.tobytes().strip(b"\0"):
                self.register_buffer(f"{name}_initial", _tensor(value))
                self.register_buffer(f"{name}_written", torch.zeros((), dtype=torch.bool))
        self.check = SizeCheck(model.signature, main.inputs) if whole else None
        if self.check:
            # Writing the check's result to state keeps it from being dropped as dead code.
            self.register_buffer(_CHECKED, torch.zeros(1, dtype=torch.int64))

    def _constants_in(self, body: Body) -> list[Value]:
        values = list(body.outputs)
        for call in body.calls:
            if isinstance(call, Claim):
                values += [value for node in self.nodes[call] for value in node.values()]
            elif isinstance(call, Flow):
                values += [*call.operands, *(v for b in call.bodies for v in self._constants_in(b))]
        return [value for value in dict.fromkeys(values) if value.is_constant]

    def forward(self, *flat: Any) -> tuple[Any, ...]:
        inputs = [item for item in flat if isinstance(item, torch.Tensor)]
        state = [getattr(self, name) for name in self.state]
        sizes: dict[str, Any] = {}
        shapes.bind(self.main.inputs, inputs, sizes)
        shapes.relate(self.main.inputs, inputs, sizes)
        if self.check:
            getattr(self, _CHECKED).copy_(self.check.trace(inputs, sizes))
        current = [self._read_state(name) for name in self.state]
        constants = {value: getattr(self, name) for value, name in self.constants.items()}
        outputs = self._run(self.main, [*inputs, *current], _Scope(constants, sizes))
        if not self.whole:
            return tuple(outputs)
        written = [*(inputs[position] for position in self.signature.mutated), *state]
        count = len(outputs) - len(written)
        for tensor, new in zip(written, outputs[count:], strict=True):
            tensor.copy_(new)
        return tuple(with_literals(self.signature.results, outputs))

    def _read_state(self, name: str) -> Any:
        state, written = getattr(self, name), getattr(self, f"{name}_written", None)
        if written is None:
            return state
        current = torch.where(written, state, getattr(self, f"{name}_initial"))
        written.copy_(torch.ones_like(written))
        return current

    def _run(self, body: Body, inputs: Sequence[Any], scope: _Scope) -> list[Any]:
        known = {**scope.constants, **dict(zip(body.inputs, inputs, strict=True))}
        sizes = dict(scope.sizes)
        size = functools.partial(shapes.traced_size, sizes=sizes)

        def keep(values: Sequence[Value | None], results: Sequence[Any]) -> None:
            known.update((v, result) for v, result in zip(values, results, strict=False) if v)
            shapes.bind(values, results, sizes)

        def argument(item: Any) -> Any:
            return materialize(item, known.__getitem__, size)

        for call in body.calls:
            if isinstance(call, Claim):
                for node in self.nodes[call]:
                    keep(node.outputs, call_node(node, argument))
                continue
            operands = [known[value] for value in call.operands]
            if isinstance(call, Flow):
                trace = self._branch if call.node.op == "control.cond" else self._unroll
                keep(call.results, trace(call, operands, scope._replace(sizes=sizes)))
                continue
            module = self.delegates.get(call)
            results = module.original_module if module else Results()
            results.declare(call.results, [argument(value.shape) for value in call.results])
            keep(call.results, (module or results.module())(*operands))
        return self._own_outputs(body, known)

    def _own_outputs(self, body: Body, known: Mapping[Value, Any]) -> list[Any]:
        """Copies of the outputs that may be an input or a view of one, which may yet be written."""
        fresh = {v for call in body.calls if isinstance(call, Delegated) for v in call.results}
        outputs = []
        for value in body.outputs:
            item = known[value]
            shared = isinstance(item, torch.Tensor) and value not in fresh
            outputs.append(item.clone(memory_format=torch.contiguous_format) if shared else item)
            fresh.discard(value)
        return outputs

    def _unroll(self, call: Flow, operands: Sequence[Any], scope: _Scope) -> Sequence[Any]:
        carried = call.node.args["carried"]
        end = carried + call.node.args["count"]
        state, rows = operands[:carried], []
        for row in range(operands[carried].shape[0]):
            entries = [tensor[row] for tensor in operands[carried:end]]
            results = self._run(call.bodies[0], [*state, *entries, *operands[end:]], scope)
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *(torch.stack(column) for column in zip(*rows, strict=True))]

    def _branch(self, call: Flow, operands: Sequence[Any], scope: _Scope) -> Sequence[Any]:
        """Branches are traced separately, so constants and sizes are passed as operands."""
        predicate, *inputs = operands
        needed = list(dict.fromkeys(v for body in call.bodies for v in self._constants_in(body)))
        first, second = len(inputs), len(inputs) + len(needed)

        def run(body: Body, *given: Any) -> tuple[Any, ...]:
            constants = dict(zip(needed, given[first:second], strict=True))
            sizes = dict(zip(scope.sizes, given[second:], strict=True))
            return tuple(self._run(body, given[:first], _Scope(constants, sizes)))

        bodies = (functools.partial(run, body) for body in call.bodies)
        passed = (*inputs, *(scope.constants[value] for value in needed), *scope.sizes.values())
        return list(torch.ops.higher_order.cond(predicate, *bodies, passed))


def serialize(
    methods: Mapping[str, tuple[Model, Body]],
    constants: Mapping[str, Any],
    file: BinaryIO,
    *,
    whole: bool = True,
    device_delegates: bool = True,
) -> dict[str, list[str]]:
    """Write the `.pte`, and list the kernels that each method names.

    This raises whatever ExecuTorch does for a call that it cannot express.
    """
    users = Counter(name for model, _ in methods.values() for name in model.state)
    buffers = {n: f"{_SHARED if users[n] > 1 else _STATE}{i}" for i, n in enumerate(users)}
    with torch.autocast("cpu", enabled=False), warnings.catch_warnings():
        # Neither is the user's to act on, and the second comes even for initialized state.
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
        warnings.filterwarnings("ignore", "Mutation on a buffer in the model is detected")
        exported = {
            name: _export(model, _Program(model, main, buffers, whole, device_delegates).eval())
            for name, (model, main) in methods.items()
        }
        # The trial run checks that each call has a kernel.
        edge = to_edge(
            exported,
            constant_methods=dict(constants) or None,
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        shares_state = any(count > 1 for count in users.values())
        config = ExecutorchBackendConfig(
            passes=[InitializedMutableBufferPass([_STATE])],
            memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=shares_state),
        )
        written = edge.to_executorch(config)
        written.write_to_file(file)
    file.flush()
    plans = written.executorch_program.execution_plan
    return {p.name: [f"{op.name}.{op.overload}".rstrip(".") for op in p.operators] for p in plans}


def _export(model: Model, program: _Program) -> torch.export.ExportedProgram:
    values = program.main.inputs[: len(program.main.inputs) - len(model.state)]
    examples = [
        torch.empty([evaluate(dim, model.sizes) for dim in v.shape], dtype=getattr(torch, v.dtype))
        for v in values
    ]
    ranges: Any = torch.export.ShapesCollection()
    for value, example in zip(values, examples, strict=True):
        ranges[example] = shapes.ranges_of(value, model.signature.symbols)
    flat = tuple(with_literals(model.signature.arguments, examples))
    return torch.export.export(program, flat, dynamic_shapes=ranges if values else None)
