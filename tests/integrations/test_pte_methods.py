"""Methods, variants and metadata of `.pte` files, in ExecuTorch's own runtime."""

import math

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, owners
from offramp import Example, OfframpError


class Memory(nn.Module):
    """`decode` only reads `memory`, and both methods write `total`, which does not start at 0."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(256, 256)
        self.register_buffer("memory", torch.zeros(256))
        self.register_buffer("total", torch.full((1,), 5.0))
        self.register_buffer("steps", torch.full((1,), 2.0))

    def encode(self, x):
        self.memory.copy_(self.shared(x).sum(0))
        self.total.mul_(2)
        return self.total * 1

    def decode(self, x):
        self.steps.add_(1)
        self.total.add_(1)
        return self.shared(x) * self.memory + self.steps + self.total


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.pte"


def opened(path):
    from executorch.runtime import Runtime

    return Runtime.get().load_program(path)


@torch.no_grad()
def test_methods_share_weights_and_state_whenever_they_are_loaded(path):
    model, example = Memory().eval(), Example((randn(1, 256),))
    methods = {"encode": example, "decode": example}
    plan = offramp.to_pte(model, methods=methods, path=path, backends=["xnnpack"])
    assert path.stat().st_size < 1.1 * model.shared.weight.nbytes
    for part in plan.methods.values():
        assert "xnnpack" in owners(part)
        assert any("ran in ExecuTorch" in note for p in part.partitions for note in p.notes)
    for order in ("encode", "decode", "decode", "encode", "decode"), ("decode", "encode", "decode"):
        program, eager = opened(path), Memory()
        eager.load_state_dict(model.state_dict())
        assert program.method_names == {"encode", "decode"}
        for name in order:
            x = randn(1, 256)
            assert_close(program.load_method(name).execute([x])[0], getattr(eager, name)(x))


@torch.no_grad()
def test_static_sizes_and_a_branch_at_size_one_are_methods_of_their_own(path):
    model = net(lambda m, x: m.fc(x) * (2 if x.shape[0] > 1 else 3), fc=nn.Linear(4, 4)).eval()
    options = {"dynamic_shapes": ({0: Dim("batch", max=9)},), "sizes": {"batch": [4]}}
    offramp.to_pte(model, (randn(3, 4),), path=path, backends=["xnnpack"], **options)
    program = opened(path)
    batches = {"forward": 7, "forward_batch_4": 4, "forward_batch_1": 1}
    assert program.method_names == set(batches)
    for name, batch in batches.items():
        x = randn(batch, 4)
        assert_close(program.load_method(name).execute([x])[0], model(x))
    for name, batch in ("forward", 1), ("forward_batch_4", 3):
        with pytest.raises(RuntimeError):
            program.load_method(name).execute([randn(batch, 4)])


def test_metadata_becomes_constant_methods(path):
    metadata = {"length": np.int64(64), "ids": (2, 7), "on": True, "text": 'é "x"\n', "none": []}
    metadata |= {"floats": [0.1, -math.inf, 1e-300], "empty": ""}
    offramp.to_pte(
        nn.ReLU().eval(), (randn(2),), path=path, backends=["xnnpack"], metadata=metadata
    )
    program = opened(path)
    for name, item in metadata.items():
        expected = list(item) if isinstance(item, list | tuple) else [item]
        assert program.load_method(name).execute([]) == expected


@pytest.mark.parametrize(
    "metadata",
    [{"a": item} for item in (None, {}, ["x"], [[1]], 2**63, math.nan, "\0", randn(1))]
    + [{1: 1}, {"": 1}, [1], {"forward": 1}],
)
def test_other_metadata_is_refused(metadata, path):
    with pytest.raises(OfframpError, match="metadata"):
        offramp.to_pte(nn.ReLU().eval(), (randn(2),), path=path, metadata=metadata)
    assert not path.exists()


def test_an_error_names_the_method_at_fault(path):
    model = nn.ModuleDict({"good": nn.ReLU(), "bad": net(lambda m, x: x.sort().values)}).eval()
    methods = dict.fromkeys(model, Example((randn(2, 3),)))
    with pytest.raises(OfframpError, match=r"method 'bad': ExecuTorch cannot run aten\.sort"):
        offramp.to_pte(model, methods=methods, path=path, backends=["xnnpack"])
    with pytest.raises(OfframpError, match="of 'good' is not contiguous"):
        offramp.to_pte(model, methods={"good": Example((randn(2, 3).T,))}, path=path)
