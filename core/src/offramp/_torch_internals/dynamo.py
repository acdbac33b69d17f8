"""What the `torch.compile` backend needs to know of Dynamo's frames, graphs and tensors."""

import re
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.export import ExportedProgram

SET_GRAD_ENABLED = torch._C._set_grad_enabled
has_storage = torch._C._has_storage
negated_view = torch._neg_view
# The number of in-place writes to a tensor. One that was made in inference mode has none.
version_of = attrgetter("_version")

_STRIDE_GUARD = re.compile(r"\.(stride|storage_offset)\(\)")


def is_fullgraph() -> bool:
    """Whether the frame that Dynamo is compiling now has `fullgraph=True`."""
    return bool(InstructionTranslator.current_tx().one_graph)


def current_frame() -> tuple[CodeType, dict[str, Any]]:
    """The code and the local variables of the frame that Dynamo is compiling now."""
    frame = InstructionTranslator.current_tx()
    return frame.f_code, frame.f_locals


def example_of(node: fx.Node) -> Any:
    """The fake tensor or symbolic number that Dynamo traced the node with."""
    return node.meta.get("example_value")


def is_static_input(placeholder: fx.Node) -> bool:
    """Whether the input is a parameter, a buffer or marked with a static address."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_wrapped_in_tensor(placeholder: fx.Node) -> bool:
    """Whether Dynamo made this tensor input from a Python float or a NumPy array."""
    return bool(placeholder.meta["grapharg"].pass_arg_as_tensor)


def drop_stride_guards(exported: ExportedProgram) -> None:
    exported._guards_code = [c for c in exported._guards_code if not _STRIDE_GUARD.search(c)]
