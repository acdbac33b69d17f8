"""Whole models: where they run, and that a saved file gives PyTorch's results."""

import onnxruntime
import pytest
import torch
from torch import nn

import offramp


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs, return_dict=False)[0]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class SmallResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + self.block(x))


class SmallBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)

    def forward(self, tokens, mask):
        return self.layer(self.embedding(tokens), src_key_padding_mask=mask == 0)


def sentences(batch, length):
    """Tokens, and a mask that pads the last two."""
    mask = (torch.arange(length) < length - 2).long().repeat(batch, 1)
    return torch.randint(100, (batch, length)), mask


def saved_and_loaded(model, inputs, folder, **options):
    program = offramp.lower(model, inputs, backends=["onnxruntime"], fallback=False, **options)
    program.save(folder / "model.offramp")
    return offramp.load(folder / "model.offramp")


def backends(program):
    return [partition.backend for partition in program.plan.partitions]


def assert_agree(program, model, inputs):
    with torch.no_grad():
        expected = model(*inputs)
    bound = 1e-4 * expected.abs().max().item()
    torch.testing.assert_close(program(*inputs), expected, rtol=0, atol=bound)


def test_a_small_resnet(tmp_path):
    model, inputs = SmallResNet().eval(), (torch.randn(1, 3, 32, 32),)
    program = saved_and_loaded(model, inputs, tmp_path)
    assert backends(program) == ["onnxruntime"]
    assert_agree(program, model, inputs)


def test_a_small_bert_of_any_batch_and_length(tmp_path):
    model = SmallBert().eval()
    dims = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=64)}
    program = saved_and_loaded(model, sentences(2, 9), tmp_path, dynamic_shapes=(dims, dims))
    assert backends(program) == ["host", "onnxruntime"]  # Offramp keeps the mask on `host`.
    for batch, length in [(2, 9), (1, 3), (5, 64)]:
        assert_agree(program, model, sentences(batch, length))


def test_the_whole_graph_is_one_file_that_runs_without_offramp(tmp_path):
    model, inputs = SmallBert().eval(), sentences(2, 9)
    program = offramp.lower(
        model, inputs, backends=[offramp.backend("onnxruntime", whole_graph=True)]
    )
    assert backends(program) == ["onnxruntime"]
    (path,) = program.export_native(tmp_path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]

    def native(*tensors):
        feed = {name: x.numpy() for name, x in zip(names, tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    assert_agree(native, model, inputs)


@pytest.mark.slow
def test_resnet50(tmp_path):
    from transformers import AutoModelForImageClassification

    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model, inputs = FirstOutput(resnet).eval(), (torch.randn(1, 3, 224, 224),)
    program = saved_and_loaded(model, inputs, tmp_path)
    assert backends(program) == ["onnxruntime"]
    assert_agree(program, model, inputs)


@pytest.mark.slow
def test_minilm(tmp_path):
    from transformers import AutoModel

    minilm = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model, inputs = FirstOutput(minilm).eval(), sentences(1, 128)
    program = saved_and_loaded(model, inputs, tmp_path)
    assert backends(program) == ["host", "onnxruntime"]
    assert_agree(program, model, inputs)
