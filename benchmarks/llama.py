"""llama.cpp as a peer: its files for a Llama model of transformers, and its calls."""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

FORMATS = {32: "F32", 8: "Q8_0", 4: "Q4_0"}


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))


def write(name: str, folder: Path) -> None:
    """Write a file in each format. They have no tokenizer, since they are given token ids."""
    import llama_cpp

    _write_float32(name, folder / "F32.gguf")
    for kind in ("Q8_0", "Q4_0"):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        paths = bytes(folder / "F32.gguf"), bytes(folder / f"{kind}.gguf")
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp cannot write {kind}")


def _write_float32(name: str, path: Path) -> None:
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if "q_proj" in key or "k_proj" in key:
            # Its RoPE pairs neighbouring features, where transformers pairs the two halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Sequence:
    """Its C API, with the default settings: flash attention, and a KV cache in fp16."""

    def __init__(self, path: Path, threads: int, length: int) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = length, threads, threads
        self._context = api.llama_init_from_model(self._model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def crop(self, length: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)

    def extend(self, tokens: list[int]) -> Any:
        """Gives the last token's logits."""
        ids = (self._api.llama_token * len(tokens))(*tokens)
        if self._api.llama_decode(self._context, self._api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama_decode failed")
        logits = self._api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))
