"""Imports a module or an exported program, with the checks that export itself leaves out."""

import dataclasses
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.importer.assumptions.branches import refuse_other_branches
from offramp._compiler.importer.assumptions.comparison import Comparison
from offramp._compiler.importer.assumptions.eager import require_same_as_eager, with_keyword_order
from offramp._compiler.importer.assumptions.observe import observing
from offramp._compiler.importer.assumptions.ranges import user_names
from offramp._compiler.importer.export import (
    export,
    positional_names,
    require_no_lost_data,
)
from offramp._compiler.importer.model import Model, import_program
from offramp._compiler.importer.substitute import with_names
from offramp._errors import OfframpError
from offramp._ir.graph import Graph
from offramp._ir.values import Value


def import_model(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    constants: dict[Hashable, Value] | None = None,
    shared_state: Container[Hashable] = (),
) -> Model:
    """The keyword arguments are `import_program`'s."""
    if not isinstance(model, ExportedProgram):
        with observing() as observed:
            exported = export(model, args, kwargs, dynamic_shapes)
        imported = import_program(exported, positional_names(model), constants, shared_state)
        comparison = Comparison(model, exported, imported)
        if observed.mode_read:
            require_same_as_eager(comparison, observed.mode_read)
        refuse_other_branches(comparison, observed)
        arguments = with_keyword_order(comparison)
        imported.signature = dataclasses.replace(imported.signature, arguments=arguments)
    elif args is None and kwargs is None and dynamic_shapes is None:
        require_no_lost_data(exported := model)
        imported = import_program(exported, None, constants, shared_state)
    else:
        raise OfframpError(
            "an ExportedProgram already has its inputs and shapes: leave out args, kwargs and "
            "dynamic_shapes, or pass the module"
        )
    _inherit_modules(imported.graph)
    return with_names(imported, user_names(exported))


def _inherit_modules(graph: Graph) -> None:
    """Export names no module inside control flow. Those nodes inherit the outer node's."""
    for outer in graph.walk():
        for node in (node for body in outer.bodies for node in body.nodes):
            if not node.origin.module:
                module, classes = outer.origin.module, outer.origin.classes + node.origin.classes
                node.origin = dataclasses.replace(node.origin, module=module, classes=classes)
