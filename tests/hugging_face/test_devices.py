"""Generation with static shapes on an NPU's emulator, and in ExecuTorch's LLM runner."""

import importlib

import pytest
import torch

import offramp.transformers
from tiny_transformers import GROUPED, lower, padded, tiny


def test_a_llama_generates_with_its_layers_on_qnns_emulator():
    if not any(b.name == "qnn" and b.stand_in for b in offramp.backends()):
        pytest.skip("QNN's emulator is not installed")
    model = tiny("llama", **GROUPED, num_hidden_layers=1)
    lowered = lower(model, backends=["qnn"], simulate=True, max_length=24, sizes={"tokens": [8]})
    assert [sizes["tokens"] for sizes in lowered.program.methods["forward"].variants] == [1, 8]
    assert [p.backend for p in lowered.program.plan.partitions if p.backend != "host"] == [
        "qnn"
    ] * 2
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (each.generate(**padded(2, 11), **options) for each in (lowered, model))
    assert actual.sequences.equal(expected.sequences)
    # The NPU computes in float16.
    actual, expected = torch.stack(actual.logits), torch.stack(expected.logits)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_executorchs_llm_runner_generates_from_a_pte(tmp_path):
    pytest.importorskip("executorch")
    importlib.import_module("executorch.extension.pybindings.portable_lib")
    runner = pytest.importorskip("executorch.extension.llm.runner")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = [chr(n) for n in range(33, 127)]
    words = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    words.save(str(tmp_path / "tokenizer.json"))
    model = tiny("llama", **GROUPED, num_hidden_layers=1, vocab_size=94, eos_token_id=93)
    plan = offramp.transformers.to_pte(
        model, tmp_path / "m.pte", max_length=32, backends=["xnnpack"]
    )
    assert [part.backend for part in plan.partitions].count("xnnpack") == 1

    pieces, prompt = [], torch.tensor([words.encode("Offramp").ids])
    text = runner.TextLLMRunner(str(tmp_path / "m.pte"), str(tmp_path / "tokenizer.json"))
    settings = runner.GenerationConfig(echo=False, max_new_tokens=8, temperature=0.0)
    text.generate("Offramp", settings, pieces.append)
    expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8)
    assert "".join(pieces) == words.decode(expected[0, prompt.shape[1] :].tolist())
