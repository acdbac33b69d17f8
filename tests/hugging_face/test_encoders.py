"""Encoders, classifiers, vision models, and encoder-decoder models."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import offramp.transformers
from offramp import InputError, OfframpError
from tiny_transformers import (
    assert_one_partition_a_method,
    assert_same_tokens,
    hf,
    lower,
    padded,
    tiny,
    tokenizer,
)


def reloaded(model, folder, **options):
    lower(model, **options).save_pretrained(folder)
    return offramp.transformers.load(folder, threads=1)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = tiny("bert", "AutoModelForSequenceClassification", num_hidden_layers=1)
    return model, reloaded(model, tmp_path_factory.mktemp("bert"))


def test_calls_of_an_encoder_overlap(classifier, monkeypatch):
    from offramp_xnnpack.runtime.network import Network

    model, lowered = classifier
    barrier, run = threading.Barrier(3, timeout=60), Network.run
    monkeypatch.setattr(Network, "run", lambda *a: (barrier.wait(), run(*a))[1])
    batches = [padded(2, length) for length in (5, 9, 14)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda batch: lowered(**batch).logits, batches))
    expected = [model(**batch).logits for batch in batches]
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_classifier_takes_any_batch_and_length_and_fits_a_pipeline(classifier):
    model, lowered = classifier
    for inputs in padded(), padded(1, 1, slice(0)), {"input_ids": padded(5, 40)["input_ids"]}:
        actual, expected = lowered(**inputs), model(**inputs)
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    expected, actual = (
        hf.pipeline("text-classification", model=each, tokenizer=tokenizer())("w5 w9")[0]
        for each in (model, lowered)
    )
    assert actual == {"label": expected["label"], "score": pytest.approx(expected["score"], 1e-4)}
    with pytest.raises(InputError, match="input_ids must be integers"):
        lowered(inputs["input_ids"] + 0.5)
    with pytest.raises(InputError, match="does not take position_ids"):
        lowered(**inputs, position_ids=torch.arange(40)[None])
    assert "xnnpack" in {part.backend for part in lowered.program.plan.partitions}


@torch.no_grad()
def test_a_vision_model_takes_any_batch():
    model = tiny("vit", "AutoModel", num_hidden_layers=1, image_size=16, patch_size=8)
    lowered = lower(model)
    for batch in 1, 3:
        x = torch.randn(batch, 3, 16, 16)
        torch.testing.assert_close(dict(lowered(x)), dict(model(x)), atol=1e-4, rtol=1e-4)
    assert "torch" not in {part.backend for part in lowered.program.plan.partitions}


LAYERS = {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3}
LAYERS |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 1}
T5 = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5", T5 | {"initializer_factor": 3.0}),
        pytest.param("bart", LAYERS, marks=pytest.mark.slow),
    ],
)
def test_an_encoder_decoder_gives_the_originals_tokens(kind, settings, tmp_path):
    model = tiny(kind, "AutoModelForSeq2SeqLM", **settings)
    lowered, inputs = reloaded(model, tmp_path, max_length=32), padded(side=slice(4, 7))
    for options in {}, {"num_beams": 3}, {"do_sample": True}:
        assert_same_tokens(model, lowered, inputs, **options)
    inputs["decoder_input_ids"] = padded(3, 20)["input_ids"]
    expected = model(**inputs).logits.detach()
    assert (lowered(**inputs).logits - expected).norm() < 1e-3 * expected.norm()
    assert_one_partition_a_method(lowered)


@torch.no_grad()
def test_a_convolutional_model_with_patches_takes_any_image_size():
    torch.manual_seed(0)
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1], image_size=32)
    model, x = hf.ConvNextModel(config).eval(), torch.randn(1, 3, 64, 48)
    torch.testing.assert_close(dict(lower(model)(x)), dict(model(x)), atol=1e-4, rtol=1e-4)


def test_a_model_that_needs_other_inputs_asks_for_them():
    config = hf.T5Config(d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=4, vocab_size=99)
    with pytest.raises(OfframpError, match=r"T5Model fails on an example .* inputs="):
        lower(hf.T5Model(config).eval())
