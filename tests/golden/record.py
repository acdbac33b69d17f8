"""Records the golden files that are missing. A name starts with the file's format version.

    python tests/golden/record.py

Released files must open in every later release, so a recorded one is never replaced.
"""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import nn

import offramp
from offramp._format import container


class Model(nn.Module):
    """A look-up on `host`, layers on the backend, an op in PyTorch, state and a nested result."""

    def __init__(self):
        super().__init__()
        self.conv, self.embed, self.fc = nn.Conv2d(2, 4, 3), nn.Embedding(5, 4), nn.Linear(4, 3)
        self.register_buffer("total", torch.ones(1, 3))

    def forward(self, image, token):
        features = nn.functional.avg_pool2d(self.conv(image).relu(), 2).mean((2, 3))
        scores = self.fc(features + self.embed(token % 5)).softmax(-1)
        return {"scores": scores, "gamma": self.total.add_(scores).lgamma()}


class Strided(nn.Module):
    """Needs both input checks of format version 2, when it is exported with one tensor twice."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x, y):
        return self.fc(x.as_strided((2, 3), (1, 2)) + y)


def save(executable, stem):
    # What a vendor's compiler made is not ours to commit. Its plugin compiles the payload again.
    steps = tuple(dataclasses.replace(step, compiled=None) for step in executable.main.steps)
    main = dataclasses.replace(executable.main, steps=steps)
    container.write(
        container.Contents([dataclasses.replace(executable, main=main)]),
        stem.with_suffix(".offramp"),
    )


def record_strided():
    stem = Path(__file__).with_name("v2-xnnpack-strides")
    if stem.with_suffix(".offramp").exists():
        return
    torch.manual_seed(0)
    model, x = Strided().eval(), torch.randn(2, 3)
    save(
        offramp.lower(
            torch.export.export(model, (x, x)), backends=["xnnpack"]
        )._forward._executable,
        stem,
    )
    with torch.no_grad():
        np.savez(stem, x=x, result=model(x, x))


class Methods(nn.Module):
    """`encode` has a branch on a size of 1, and writes the state that `decode` reads."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("memory", torch.ones(4))

    def encode(self, x):
        y = self.fc(x)
        self.memory.add_(y.sum(0))
        return y - y.mean(0) if x.shape[0] > 1 else y * 3

    def decode(self, query):
        return self.fc(query) * self.memory


def record_methods():
    stem = Path(__file__).with_name("v2-enn-methods")
    if stem.with_suffix(".offramp").exists():
        return
    torch.manual_seed(0)
    model, x = Methods().eval(), torch.randn(5, 4)
    methods = {
        "encode": offramp.Example((x,), dynamic_shapes=({0: torch.export.Dim("rows", max=8)},)),
        "decode": offramp.Example((x[:1],)),
    }
    options = {"sizes": {"rows": (2, 4)}, "metadata": {"labels": ["chat", "hérisson"]}}
    program = offramp.lower(model, methods=methods, backends=["enn", "xnnpack"], **options)
    assert not any(s.compiled for each in program._executables for s in each.main.partitions())
    program.save(stem.with_suffix(".offramp"))
    with torch.no_grad():
        encoded = {f"rows{rows}": model.encode(x[:rows]) for rows in range(1, 6)}
        np.savez(stem, x=x, decoded=model.decode(x[:1]), memory=model.memory, **encoded)


def record(backend, suffix="", quantize=None):
    stem = Path(__file__).with_name(f"v1-{backend}{suffix}")
    if stem.with_suffix(".offramp").exists():
        return
    torch.manual_seed(0)
    model, args = Model().eval(), (torch.randn(1, 2, 6, 6), torch.tensor([7]))
    options = {"quantize": quantize, "calibration": [args]} if quantize else {}
    save(offramp.lower(model, args, backends=[backend], **options)._forward._executable, stem)
    with torch.no_grad():
        np.savez(stem, image=args[0], token=args[1], **model(*args))


if __name__ == "__main__":
    for name in ("xnnpack", "qnn", "mps", "enn"):
        record(name)
    record("xnnpack", "-int8", quantize="int8")
    record("xnnpack", "-payload2")
    record_strided()
    record_methods()
