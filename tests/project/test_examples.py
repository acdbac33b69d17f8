"""The examples, run as a user runs them."""

import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import offramp

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, example, *arguments):
    command = [sys.executable, "-X", "importtime", EXAMPLES / example, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_resnet_sees_the_cat(tmp_path):
    printed = run(tmp_path, "classify_photo.py").stdout
    assert "xnnpack" in printed
    assert re.search(r"resnet50.offramp:\n.*% .*\bcat\b", printed)
    assert float(re.search(r"difference from eager: (\S+)", printed)[1]) < 1e-4


def test_a_token_is_one_partition_and_updates_the_cache_in_place():
    lower_chat, chat = (runpy.run_path(EXAMPLES / name) for name in ("lower_chat.py", "chat.py"))
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    config = hf.LlamaConfig(num_attention_heads=6, num_key_value_heads=2, **sizes)
    config.initializer_range = 0.3
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(config).eval()
    program = offramp.lower(lower_chat["export"](model), backends=["xnnpack"], threads=1)
    assert [part.backend for part in program.plan.partitions] == ["host", "xnnpack", "host"]

    # Each answer follows another's use of the cache. They widen the window, and fill the context.
    for length, count in [(60, 8), (1, 3), (chat["CONTEXT"] - 2, 3)]:
        prompt = torch.randint(99, (length,)).tolist()
        tokens = list(itertools.islice(chat["generate"](program, prompt), count))
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits
        assert tokens == logits[0, -count:].argmax(-1).tolist()
    before = list(program._instance.state.values())
    program(np.array([5]), np.zeros(64, bool))
    assert all(
        old is new for old, new in zip(before, list(program._instance.state.values()), strict=True)
    )


@pytest.mark.slow
def test_chat_gives_eagers_answer_without_torch(tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sea salty? Réponds vite."
    run(tmp_path, "lower_chat.py")
    answer = run(tmp_path, "chat.py", prompt, "--tokens", "48")
    assert not re.search(r"\| +torch$", answer.stderr, re.MULTILINE)

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0]
    expected = tokenizer.decode(tokens[inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert answer.stdout == expected + "\n"
