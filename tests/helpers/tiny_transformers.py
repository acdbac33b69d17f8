"""Small random transformers models, with weights large enough that the context matters."""

import pytest
import torch

import offramp.transformers

hf = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


def tiny(kind, auto="AutoModelForCausalLM", **settings):
    torch.manual_seed(0)
    return getattr(hf, auto).from_config(hf.AutoConfig.for_model(kind, **SIZES | settings)).eval()


def lower(model, **options):
    return offramp.transformers.lower(model, **{"backends": ["xnnpack"], "threads": 1} | options)


def padded(rows=3, length=7, side=slice(0, 3)):
    tokens = torch.randint(3, 99, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[0, side] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_same_tokens(model, lowered, inputs, **options):
    results = []
    for each in model, lowered:
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **{"max_new_tokens": 12} | options).tolist())
    assert results[0] == results[1]


def assert_one_partition_a_method(lowered):
    engines = [
        (p.method, p.backend) for p in lowered.program.plan.partitions if p.backend != "host"
    ]
    assert engines == [(name, "xnnpack") for name in lowered.program.methods]


def tokenizer():
    """Each of the words w0 to w98 is a token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(99)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    result = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    result.chat_template = "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}w3"
    return result
