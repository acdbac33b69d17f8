"""Functionalizes a graph that ends by writing rows into its buffers, as a KV cache's does.

Nothing can see those writes during the call, so they need no second trace of the whole graph.
"""

import copy
import dataclasses

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.fx_nodes import all_nodes, storages
from offramp._compiler.importer.mutation import needs_retracing
from offramp._torch_internals.importing import replace_in_program


def with_final_writes_as_outputs(exported: ExportedProgram) -> ExportedProgram | None:
    """None if the graph has no such writes, or has other mutation that needs retracing."""
    signature, nodes = exported.graph_signature, list(exported.graph.nodes)
    writes = [node for node in all_nodes(exported.graph_module) if needs_retracing(node)]
    if not writes or writes != nodes[-1 - len(writes) : -1]:
        return None
    if any(w.target is not aten.index_copy_.default or w.users or w.kwargs for w in writes):
        return None
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in signature.output_specs):
        return None
    buffers = [write.all_input_nodes[0] for write in writes]
    names = [signature.inputs_to_buffers.get(buffer.name) for buffer in buffers]
    written = set().union(*map(storages, buffers))
    if None in names or len(written) != len(writes):
        return None
    # Nothing that is read after a write, and no other input, may share a buffer's memory.
    later = [x for w in writes for x in w.args[1:] if isinstance(x, torch.fx.Node)]
    inputs = [node for node in nodes if node.op == "placeholder" and node not in buffers]
    if any(written & storages(node) for node in (*later, *nodes[-1].all_input_nodes, *inputs)):
        return None

    module = copy.deepcopy(exported.graph_module)
    *copies, output = list(module.graph.nodes)[-1 - len(writes) :]
    for node in copies:
        node.target = aten.index_copy.default
    output.args = ((*copies, *output.args[0]),)
    specs = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), name)
        for node, name in zip(copies, names, strict=True)
    ]
    signature = dataclasses.replace(signature, output_specs=[*specs, *signature.output_specs])
    return replace_in_program(exported, graph_module=module, graph_signature=signature)
