"""Whisper as two methods, and MiniLM at several lengths: tiny here, and as published when slow."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import offramp
from lowering_checks import assert_close, owners, tolerance_of
from offramp import Example

SIZES = ["tiny", pytest.param("published", marks=pytest.mark.slow)]


class Transcriber(nn.Module):
    """`encode` fills the cross-attention cache. `decode` reads it, and fills its own KV cache."""

    def __init__(self, whisper, length):
        super().__init__()
        self.encoder, self.decoder = whisper.model.encoder, whisper.model.decoder
        self.head, config = whisper.proj_out, whisper.config
        self.heads = config.decoder_attention_heads
        self.caches = nn.ModuleList(nn.Module() for _ in self.decoder.layers)
        lengths = {"own": length, "audio": config.max_source_positions}
        for cache in self.caches:
            for name, size in lengths.items():
                shape = 1, self.heads, size, config.d_model // self.heads
                cache.register_buffer(f"{name}_keys", torch.zeros(shape))
                cache.register_buffer(f"{name}_values", torch.zeros(shape))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.length = length

    def split(self, x):
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def attend(self, layer, x, keys, values, mask=None):
        mixed = scaled_dot_product_attention(self.split(layer.q_proj(x)), keys, values, mask)
        return layer.out_proj(mixed.transpose(1, 2).flatten(2))

    def encode(self, features):
        audio = self.encoder(features).last_hidden_state
        for layer, cache in zip(self.decoder.layers, self.caches, strict=True):
            cache.audio_keys.copy_(self.split(layer.encoder_attn.k_proj(audio)))
            cache.audio_values.copy_(self.split(layer.encoder_attn.v_proj(audio)))
        self.position.zero_()

    def decode(self, token):
        x = self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight[self.position]
        mask = torch.arange(self.length)[None] <= self.position
        for layer, cache in zip(self.decoder.layers, self.caches, strict=True):
            own, h = layer.self_attn, layer.self_attn_layer_norm(x)
            cache.own_keys.index_copy_(2, self.position, self.split(own.k_proj(h)))
            cache.own_values.index_copy_(2, self.position, self.split(own.v_proj(h)))
            x = x + self.attend(own, h, cache.own_keys, cache.own_values, mask)
            h = layer.encoder_attn_layer_norm(x)
            x = x + self.attend(layer.encoder_attn, h, cache.audio_keys, cache.audio_values)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        self.position.add_(1)
        return self.head(self.decoder.layer_norm(x))[0, 0]


def published(kind, name):
    try:
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def whisper(size):
    """The model, and the tokens that start a transcription."""
    if size == "published":
        model = published(hf.WhisperForConditionalGeneration, "openai/whisper-tiny")
        return model, [50258, 50259, 50359, 50363]
    parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = hf.WhisperConfig(
        **{f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in parts.items()},
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=16,
        init_std=0.3,
    )
    return hf.WhisperForConditionalGeneration(config).eval(), [1]


@pytest.mark.parametrize("size", SIZES)
@torch.no_grad()
def test_whisper_is_one_file_that_transcribes_as_eager_does(size, tmp_path):
    torch.manual_seed(0)
    (model, prompt), path = whisper(size), tmp_path / "whisper.offramp"
    shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
    methods = {"encode": Example((torch.randn(shape),)), "decode": Example((torch.tensor([[1]]),))}
    transcriber = Transcriber(model, model.config.max_target_positions).eval()
    offramp.lower(transcriber, methods=methods, backends=["xnnpack"], fallback=False).save(path)
    print(f"file / weights = {path.stat().st_size / weight_bytes(model):.4f}")
    assert path.stat().st_size <= 1.05 * weight_bytes(model)
    program = offramp.load(path, threads=1)
    for method in program.methods.values():
        assert set(owners(method)) - {"host"} == {"xnnpack"}

    for _ in range(2 if size == "tiny" else 1):
        features, tokens, scores = torch.randn(shape) * 0.5, list(prompt), []
        program.methods["encode"](features)
        for position in range(12):
            scores.append(program.methods["decode"](torch.tensor([[tokens[position]]])))
            if position == len(tokens) - 1:
                tokens.append(int(scores[-1].argmax()))
        expected = model(features, decoder_input_ids=torch.tensor([tokens[:-1]])).logits[0]
        assert tokens[len(prompt) :] == expected.argmax(-1)[len(prompt) - 1 :].tolist()
        assert_close(torch.stack(scores), expected, 1e-3)


class Embedder(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask):
        return self.bert(ids, attention_mask=mask).last_hidden_state


def minilm(size):
    """The model, and three lengths."""
    if size == "published":
        return published(hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"), (32, 64, 128)
    config = hf.BertConfig(
        vocab_size=20_000,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    return hf.BertModel(config).eval(), (4, 8, 12)


def sentence(length):
    return torch.randint(1000, 9000, (1, length)), (torch.arange(length) < length - 1).long()[None]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("backend", ["enn", "qnn"])
@torch.no_grad()
def test_minilm_has_one_npu_partition_at_each_length(backend, size, tmp_path):
    (info,) = (info for info in offramp.backends() if info.name == backend)
    if not (info.can_run or info.stand_in):
        pytest.skip(info.reason)
    torch.manual_seed(0)
    (bert, lengths), path = minilm(size), tmp_path / "minilm.offramp"
    model, axes = Embedder(bert).eval(), {1: Dim("length", max=256)}
    options = {"dynamic_shapes": (axes, axes), "sizes": {"length": lengths}, "fallback": False}
    offramp.lower(model, sentence(9), backends=[backend, "xnnpack"], **options).save(path)
    program = offramp.load(path, simulate=True, threads=1)
    steps = [step for each in program._executables for step in each.main.partitions()]
    compiled = [len(step.compiled.data) for step in steps if step.compiled]
    print(f"file {path.stat().st_size}, weights {weight_bytes(bert)}, compiled {compiled}")
    assert path.stat().st_size - sum(compiled) <= 1.05 * weight_bytes(bert)

    forward = program.methods["forward"]
    for length, owner in (*((n, backend) for n in lengths), (7, "xnnpack")):
        inputs = sentence(length)
        steps = forward._dispatcher.choose(inputs).executable.main.partitions()
        assert [step.backend for step in steps if step.backend != "host"] == [owner]
        assert_close(program(*inputs), model(*inputs), tolerance_of(owner))
