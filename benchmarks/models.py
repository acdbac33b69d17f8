"""The models that are measured: the reference eight, and a few made for one measurement."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import nn

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


@functools.lru_cache(maxsize=1)
def build(name: str) -> Example:
    if name == "one_node":
        return nn.ReLU().eval(), (torch.linspace(-1, 1, 16)[None],)
    if name.startswith("chain_"):
        return Chain(int(name.removeprefix("chain_"))).eval(), (torch.rand(1, 16) + 1,)
    if name.endswith("_dynamic"):
        # Export takes a size of 1 for a constant.
        module, inputs = build(name.removesuffix("_dynamic"))
        return module, tuple(torch.cat([tensor, tensor]) for tensor in inputs)
    from benchmarks.reference_models import MODELS

    return MODELS[name]()


def export(name: str, program: Path, example: Path) -> None:
    """Save the exported program, and eager's inputs and output."""
    module, inputs = build(name)
    exported = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes(name))
    torch.export.save(exported, program)
    with torch.no_grad():
        arrays = {f"in{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
        np.savez(example, out=module(*inputs).numpy(), **arrays)


def warm_up() -> torch.export.ExportedProgram:
    """A tiny program. Lowering it first makes an engine finish its lazy imports."""
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(6, 6), nn.LayerNorm(6)
    return torch.export.export(nn.Sequential(*layers).eval(), (torch.randn(1, 3, 8, 8),))


class Chain(nn.Module):
    """Residual steps of four nodes. One node in a hundred is an op that XNNPACK lacks."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.steps = nodes // 4

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for step in range(self.steps):
            gate = torch.lgamma(x) if step % 25 == 24 else torch.sigmoid(x)
            x = torch.tanh(x + gate * x)
        return x


def dynamic_shapes(name: str) -> dict | None:
    """The batch is dynamic, and so is a sentence's length or an image's size."""
    auto = torch.export.Dim.DYNAMIC
    sentence, image = {0: auto, 1: auto}, {0: auto, 2: auto, 3: auto}
    shapes = {"minilm_dynamic": (sentence, sentence), "resnet50_dynamic": (image,)}
    return {"inputs": shapes[name]} if name in shapes else None
