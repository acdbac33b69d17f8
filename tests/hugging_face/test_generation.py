"""`generate` on a lowered decoder gives the original's tokens."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import offramp.transformers
from forking import assert_in_child_forked_during
from offramp import InputError, OfframpError
from tiny_transformers import (
    GROUPED,
    assert_one_partition_a_method,
    assert_same_tokens,
    hf,
    lower,
    padded,
    tiny,
    tokenizer,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    for part in tiny("llama", **GROUPED), tokenizer():
        part.save_pretrained(root / "original")
    lower(root / "original", max_length=80).save_pretrained(root / "lowered")
    return root / "lowered"


@pytest.fixture(scope="module")
def pair(folder):
    return tiny("llama", **GROUPED), offramp.transformers.load(folder, threads=1)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (padded(), {}),
        (padded(side=slice(5, 7)), {}),
        (padded(1, 1, slice(0)), {"max_new_tokens": 79}),
        (padded(5, 60), {}),  # More than one pool holds.
        (padded(), {"num_beams": 3, "max_new_tokens": 30}),
        (padded(), {"do_sample": True, "num_return_sequences": 2}),
        (padded(), {"use_cache": False}),
        (padded(), {"cache_implementation": "static"}),
        ({"input_ids": torch.tensor([[5, 6, 7] * 4])}, {"prompt_lookup_num_tokens": 3}),
    ],
)
def test_generate_gives_the_originals_tokens(pair, inputs, options):
    assert_same_tokens(*pair, inputs, **options)


@torch.no_grad()
def test_a_call_gives_every_tokens_logits_from_one_partition(pair):
    model, lowered = pair
    tokens = padded()["input_ids"]
    torch.testing.assert_close(lowered(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert_one_partition_a_method(lowered)
    modules = {node.module for part in lowered.program.plan.partitions for node in part.nodes}
    assert "model.layers.1.mlp.up_proj" in modules


def test_conversations_continue_from_their_own_caches_in_place(pair):
    model, lowered = pair
    state = list(lowered.program._instance.state.values())
    caches, options = [hf.DynamicCache(), hf.DynamicCache()], {"max_new_tokens": 5}
    texts = [
        lowered.generate(padded(1, 30 + n)["input_ids"], cache=cache, **options)
        for n, cache in enumerate(caches)
    ]
    for text, cache in zip([*texts, texts[0]], [*caches, copy.deepcopy(caches[0])], strict=True):
        assert cache.get_seq_length() == text.shape[1] - 1
        text = torch.cat([text, padded(1, 9)["input_ids"]], 1)
        assert lowered.generate(text, cache=cache, **options).equal(model.generate(text, **options))
    assert list(map(id, state)) == list(map(id, lowered.program._instance.state.values()))


def test_copies_generate_in_threads_and_pack_no_weights(pair, monkeypatch):
    from offramp_xnnpack.runtime.packing import WeightsCache

    model, lowered = pair
    prompts = [padded(1, length) for length in (7, 9, 11)]
    expected = [model.generate(**each, max_new_tokens=8).tolist() for each in prompts]

    def generate(chat, prompt):
        return chat.generate(**prompt, max_new_tokens=8).tolist()

    assert [generate(lowered, each) for each in prompts] == expected
    packed, reserve = [], WeightsCache._reserve
    monkeypatch.setattr(WeightsCache, "_reserve", lambda *a: packed.append(a[2]) or reserve(*a))
    chats = [lowered, copy.copy(lowered), copy.deepcopy(lowered)]
    assert len({id(chat.program) for chat in chats}) == 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, chats, prompts)) == expected
    assert not packed
    with pytest.raises(OfframpError, match="cannot be pickled: call save_pretrained"):
        pickle.dumps(lowered)


def test_one_model_generates_in_threads(pair):
    """Together the sequences outgrow a pool."""
    prompts = [padded(2, length) for length in (7, 19, 31, 43)]

    def generate(model, prompt):
        return model.generate(**prompt, max_new_tokens=8, num_beams=2).tolist()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(generate, [pair[1]] * 4, prompts))
    assert results == [generate(pair[0], prompt) for prompt in prompts]


def test_a_child_that_is_forked_during_another_threads_call_generates(pair):
    model, lowered = pair
    expected = model.generate(**padded(), max_new_tokens=3)
    assert_in_child_forked_during(
        lambda: lowered.generate(**padded(), max_new_tokens=3).equal(expected),
        "offramp.transformers._decoder.Decoder._arguments",
    )


def test_what_the_program_cannot_do_is_an_error(pair):
    model, lowered = pair
    tokens = padded()["input_ids"]
    with pytest.raises(InputError, match="max_length=80"):
        lowered.generate(tokens, max_new_tokens=80)
    for name, value in {"labels": tokens, "output_attentions": True}.items():
        with pytest.raises(InputError, match=f"does not take {name}"):
            lowered(tokens, **{name: value})
    with pytest.raises(InputError, match="does not take is_causal"):
        lowered(tokens, is_causal=False)
    with pytest.raises(InputError, match="packed sequences"):
        lowered(tokens, position_ids=torch.arange(7)[None] % 4, use_cache=False)
    with pytest.raises(InputError, match="position_ids has shape"):
        lowered(tokens, position_ids=torch.arange(3)[None])
    with pytest.raises(InputError, match="another model"):
        lowered(tokens, cache=model(tokens).cache)
    with pytest.raises(InputError, match="from 0 to 98"):
        lowered(tokens + 99)


def test_a_pipeline_generates_and_the_folder_has_no_path_of_this_machine(pair, folder):
    texts = [
        hf.pipeline("text-generation", model=model, tokenizer=pair[1].processor)(
            "w5 w9", do_sample=False, max_new_tokens=6
        )
        for model in pair
    ]
    assert texts[0] == texts[1]
    assert not [file for file in folder.iterdir() if bytes(folder.parent) in file.read_bytes()]


def test_the_command_holds_a_conversation_without_torch(pair, folder):
    code = (
        "import sys; from offramp._tools.cli.generate import generate;"
        "generate(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, folder, "-n", "6"]
    done = subprocess.run(command, input="w7 w8\nw9\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    words, messages = tokenizer(), []
    for question, answer in zip(["w7 w8", "w9"], done.stdout.splitlines(), strict=True):
        messages.append({"role": "user", "content": question})
        prompt = words.apply_chat_template(messages, return_tensors="pt")
        tokens = pair[0].generate(**prompt, max_new_tokens=6)[0, -6:]
        assert answer == words.decode(tokens)
        messages.append({"role": "assistant", "content": answer})


WINDOWS = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SLOW = {
    "gpt2": {},
    "phi": {},
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma3_text": WINDOWS,
    "gpt_oss": WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 1},  # attention sinks
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", WINDOWS | {"attn_logit_softcapping": 0.5}),
        *(pytest.param(*case, marks=pytest.mark.slow, id=case[0]) for case in SLOW.items()),
    ],
)
def test_other_architectures(kind, settings):
    model = tiny(kind, **settings)
    model.set_attn_implementation("eager")
    lowered = lower(model, max_length=32)
    assert_same_tokens(model, lowered, padded(), num_beams=2)
    if kind != "gpt_oss":
        assert_one_partition_a_method(lowered)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3}),
        pytest.param("roberta", {"is_decoder": True}, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_call_without_position_ids_numbers_tokens_as_the_model_does(kind, settings, tmp_path):
    model, inputs = tiny(kind, num_hidden_layers=1, **settings), padded()
    lower(model, max_length=32).save_pretrained(tmp_path)
    lowered, mask = offramp.transformers.load(tmp_path, threads=1), inputs["attention_mask"]
    tokens, logits = inputs["input_ids"] * mask, []
    for each in model, lowered:
        first = each(tokens[:, :5], attention_mask=mask[:, :5])
        second = each(tokens[:, 5:], attention_mask=mask, cache=first.cache)
        logits.append(torch.cat([first.logits, second.logits], 1)[mask.bool()])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert_same_tokens(model, lowered, inputs)


def test_positions_that_would_rescale_rope_are_an_error():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny("llama", num_hidden_layers=1, rope_parameters=rope, max_position_embeddings=16)
    lowered, inputs = lower(model), padded()
    assert_same_tokens(model, lowered, inputs, max_new_tokens=9)
    with pytest.raises(InputError, match="below 16"):
        lowered(**inputs, position_ids=torch.arange(10, 17)[None])


def test_saving_over_another_model_leaves_none_of_its_tokenizer(folder, tmp_path):
    lowered = offramp.transformers.load(folder, threads=1)
    target = tmp_path / "mon modèle"
    lowered.save_pretrained(target)
    (target / "notes.txt").write_text("mine")
    lowered.processor.chat_template = None
    lowered.save_pretrained(target)
    assert offramp.transformers.load(target).processor.chat_template is None
    assert (target / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("kind", "reason"), [("mamba", "recurrent"), ("bloom", "Interface")])
def test_an_architecture_that_cannot_be_served_says_why(kind, reason):
    with pytest.raises(OfframpError, match=f"cannot be lowered for generation: .*{reason}"):
        lower(tiny(kind))


def test_a_model_that_looks_at_earlier_tokens_outside_attention_is_refused():
    model = tiny("llama", **GROUPED)
    model.model.norm.register_forward_hook(lambda module, inputs, x: x.cumsum(1))
    with pytest.raises(OfframpError, match="logits change"):
        lower(model)


def test_missing_calibration_says_what_it_takes_here():
    with pytest.raises(OfframpError, match="outputs of the tokenizer"):
        lower(tiny("bert", "AutoModel", num_hidden_layers=0), quantize="int8")


def test_plain_lower_points_here_when_it_meets_a_cache():
    with pytest.raises(OfframpError, match=r"offramp\.transformers\.lower"):
        offramp.lower(tiny("llama", num_hidden_layers=1), (padded()["input_ids"],))


@pytest.mark.slow
def test_quantization_takes_the_tokenizers_output_and_the_models_paths():
    model, inputs = tiny("llama", **GROUPED, num_hidden_layers=1), padded(side=slice(0))
    options = {"calibration": [inputs], "keep_float": ["lm_head"], "max_error": 0.03}
    lowered = lower(model, max_length=32, quantize="int8-dynamic", **options)
    assert lowered.program.plan.quantization.layers
    expected = model(**inputs).logits
    assert (lowered(**inputs).logits - expected).norm() < 0.04 * expected.norm()
