"""The layers' keys and values share buffers, by head size and up to a size limit."""

import pytest
import torch

from tiny_transformers import (
    GROUPED,
    assert_one_partition_a_method,
    assert_same_tokens,
    lower,
    padded,
    tiny,
)

LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "v_head_dim": 6,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "first_k_dense_replace": 2,
}


@torch.no_grad()
def assert_stacks(model, shapes):
    lowered, tokens = lower(model, max_length=32), padded()["input_ids"]
    assert [state.shape for state in lowered.program.get_state().values()] == shapes
    assert_one_partition_a_method(lowered)
    logits = lowered(tokens[:, 5:], cache=lowered(tokens[:, :5]).cache).logits
    torch.testing.assert_close(logits, model(tokens).logits[:, 5:], atol=1e-4, rtol=1e-4)
    assert_same_tokens(model, lowered, padded(), num_beams=2)


def test_keys_and_values_with_different_head_sizes():
    assert_stacks(tiny("deepseek_v3", **LATENT), [(8, 33, 12), (8, 33, 6)])


@pytest.mark.slow
def test_a_full_stack_can_part_a_layers_keys_from_its_values(monkeypatch):
    monkeypatch.setattr("offramp.transformers._generator._STACK_ELEMENTS", 3 * 2 * 33 * 8)
    assert_stacks(tiny("llama", **GROUPED), [(6, 33, 8), (2, 33, 8)])
