"""Published checkpoints give eager's greedy tokens after a save and a load."""

import numpy as np
import pytest
import torch

import offramp.transformers
from tiny_transformers import assert_one_partition_a_method, assert_same_tokens, hf, lower

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
        "openai/whisper-tiny",
    ],
)
def test_greedy_tokens_are_eagers(name, tmp_path):
    lower(name, max_length=128).save_pretrained(tmp_path)
    lowered = offramp.transformers.load(tmp_path, threads=1)
    model = getattr(hf, type(lowered).__name__).from_pretrained(name, dtype=torch.float32)
    if "whisper" in name:
        tone = np.sin(np.arange(48000) ** 1.2 / 50)
        inputs = lowered.processor(tone, sampling_rate=16000, return_tensors="pt")
    else:
        text = "translate English to German: The sea is salty because"
        inputs = lowered.processor(text, return_tensors="pt")
    assert_same_tokens(model, lowered, inputs, max_new_tokens=24, do_sample=False)
    assert_one_partition_a_method(lowered)


def test_inside_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
    texts = ["A cat.", "The keeper of the lighthouse climbs the stairs."]
    expected = model.encode(texts)
    model[0].model = lower(model[0].model)
    assert isinstance(model[0].auto_model, offramp.transformers.LoweredModel)
    np.testing.assert_allclose(model.encode(texts), expected, atol=1e-5)
