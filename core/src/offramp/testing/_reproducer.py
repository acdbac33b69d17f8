"""Writes a fault as a script that needs neither the OpInfo database nor the rest of the run."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export.graph_signature import InputKind

from offramp._plugin.discovery import ConfiguredBackend
from offramp._plugin.run_options import RunOptions
from offramp._torch_internals import OpOverload
from offramp.testing._script import kit_call
from offramp.testing._trial import Trial

_MAX_ELEMENTS = 2000


def script(trial: Trial, backend: ConfiguredBackend, options: RunOptions) -> str:
    """A script of the exported calls and their exact inputs. Empty if those are too large."""
    exported = trial.exported
    if sum(x.numel() for sample in trial.samples for x in sample.tensors()) > _MAX_ELEMENTS:
        return ""
    given = (x for sample in trial.samples for x in sample.inputs())
    held: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    tensors, inputs = [], []
    for spec in exported.graph_signature.input_specs:
        is_input = spec.kind == InputKind.USER_INPUT
        tensors.append(
            f"{spec.arg.name} = {_literal(next(given) if is_input else held[spec.target])}"
        )
        inputs += [spec.arg.name] * is_input

    body = []
    for node in exported.graph.nodes:
        if node.op == "output":
            body.append(f"return {node.args[0]!r}")
        elif node.target is operator.getitem:
            body.append(f"{node} = {node.args[0]}[{node.args[1]}]")
        elif isinstance(node.target, OpOverload):
            arguments = [*map(repr, node.args), *(f"{k}={v!r}" for k, v in node.kwargs.items())]
            body.append(f"{node} = torch.ops.{node.target}({', '.join(arguments)})")
        elif node.op != "placeholder":
            return ""
    lines = [
        "import torch",
        "from torch import device, inf, nan",
        "",
        "import offramp.testing",
        "",
        *tensors,
        "",
        f"def model({', '.join(inputs)}):",
        *(f"    {line}" for line in body),
        "",
        kit_call("assert_conforms", backend, options, f"{', '.join(['model', *inputs])})"),
    ]
    return "\n".join(lines) + "\n"


def _literal(tensor: Tensor) -> str:
    flat = tensor.detach().flatten()
    # NumPy prints the fewest digits that tell a float32 from its neighbours.
    numbers = np.asarray(flat) if flat.dtype == torch.float32 else flat.tolist()
    text = f"torch.tensor([{', '.join(map(str, numbers))}], dtype={tensor.dtype})"
    text += f".reshape({list(tensor.shape)})"
    strides = tensor.clone().stride()
    if tensor.is_contiguous():
        return text
    return (
        f"torch.empty_strided({list(tensor.shape)}, {strides}, dtype={tensor.dtype}).copy_({text})"
    )
