"""The reference models, whole."""

import pytest
import torch
from torch.export import Dim

import offramp

pytestmark = pytest.mark.slow

NAMES = (
    "mobilenet_v2 resnet50 convnext_tiny dinov2_small minilm whisper_tiny_enc distilgpt2 smollm2"
)


def example(name):
    from benchmarks.reference_models import MODELS  # Importing transformers takes seconds.

    return MODELS[name]()


def saved_and_loaded(module, args, folder, **options):
    offramp.lower(module, args, backends=["xnnpack"], **options).save(folder / "model.offramp")
    program = offramp.load(folder / "model.offramp")
    backends = [partition.backend for partition in program.plan.partitions]
    assert backends.count("xnnpack") == 1
    assert "torch" not in backends
    return program


@torch.no_grad()
def assert_like_eager(program, module, args):
    expected = module(*args)
    assert (program(*args) - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("name", NAMES.split())
def test_reference_model(name, tmp_path):
    module, args = example(name)
    assert_like_eager(saved_and_loaded(module, args, tmp_path), module, args)


def test_minilm_with_dynamic_batch_and_length(tmp_path):
    def sentences(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[-1, length // 2 + 1 :] = 0
        return torch.randint(1000, 20000, (batch, length)), mask

    module, _ = example("minilm")
    axes = {0: Dim("batch", min=1, max=64), 1: Dim("length", min=1, max=512)}
    program = saved_and_loaded(module, sentences(2, 16), tmp_path, dynamic_shapes=((axes, axes),))
    for size in [(2, 16), (1, 1), (3, 77), (1, 128)]:
        assert_like_eager(program, module, sentences(*size))


def test_resnet_with_dynamic_batch_and_size(tmp_path):
    module, _ = example("resnet50")
    axes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    args = (torch.randn(2, 3, 224, 224),)
    program = saved_and_loaded(module, args, tmp_path, dynamic_shapes=((axes,),))
    for batch, height, width in [(1, 224, 224), (3, 97, 130)]:
        assert_like_eager(program, module, (torch.randn(batch, 3, height, width),))
