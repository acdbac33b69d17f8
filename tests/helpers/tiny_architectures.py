"""Tiny, randomly initialized models of many architectures.

``ARCHITECTURES[name]()`` gives a module in eval mode and its keyword inputs. Masks are padded.
"""

import functools

import torch
import transformers as hf
from torch import nn

from cases import net

ARCHITECTURES = {}
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT = {**SMALL, "vocab_size": 50, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
PATCHES = {**SMALL, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    "d_model": 16,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    "vocab_size": 50,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
    "use_cache": False,
}
WAVEFORM = {
    **SMALL,
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def padded(batch, length):
    """Ones, but for the end of the last row."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - length // 3 :] = 0
    return mask


def text(batch=2, length=9):
    mask = padded(batch, length)
    return {"input_ids": torch.randint(3, 50, mask.shape) * mask + 1 - mask, "attention_mask": mask}


def prompt():
    """Padded on the left, so that some queries may attend to nothing."""
    return {name: tensor.flip(1) for name, tensor in text().items()}


def translation():
    return {**text(), "decoder_input_ids": torch.randint(3, 50, (2, 5))}


def image(size=32):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def waveform():
    return {"input_values": torch.randn(2, 200), "attention_mask": padded(2, 200)}


def enliven(model):
    """Weights and statistics large and uneven enough for every layer to matter."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def register(name, build, inputs):
    def example():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return enliven(build()), inputs()

    ARCHITECTURES[name] = example


def transformer(name, kind, inputs, config, eager_too=False):
    def build(**attention):
        model = getattr(hf, kind)
        return model(model.config_class(**config, **attention))

    register(name, build, inputs)
    if eager_too:
        register(f"{name}_eager", functools.partial(build, attn_implementation="eager"), inputs)


transformer("bert", "BertModel", text, TEXT, eager_too=True)
transformer("roberta", "RobertaForSequenceClassification", text, TEXT)
transformer("distilbert", "DistilBertModel", text, {**TEXT, "hidden_dim": 24})
transformer("albert", "AlbertModel", text, {**TEXT, "embedding_size": 8})
transformer("electra", "ElectraForTokenClassification", text, {**TEXT, "embedding_size": 8})
transformer(
    "deberta_v2",
    "DebertaV2Model",
    text,
    {**TEXT, "relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]},
)
transformer("mpnet", "MPNetModel", text, TEXT)
transformer(
    "modernbert",
    "ModernBertModel",
    text,
    {**TEXT, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
)
transformer(
    "t5",
    "T5ForConditionalGeneration",
    translation,
    {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    | {"use_cache": False},
)
transformer("bart", "BartForConditionalGeneration", translation, SEQ2SEQ)
transformer("gpt2", "GPT2LMHeadModel", prompt, {**TEXT, "use_cache": False}, eager_too=True)
transformer("gpt_neox", "GPTNeoXForCausalLM", prompt, {**TEXT, "use_cache": False})
transformer(
    "opt",
    "OPTForCausalLM",
    prompt,
    {**TEXT, "ffn_dim": 24, "word_embed_proj_dim": 16, "use_cache": False},
)
transformer("bloom", "BloomForCausalLM", prompt, {**TEXT, "use_cache": False})
transformer("qwen2", "Qwen2ForCausalLM", prompt, DECODER, eager_too=True)
transformer("qwen3", "Qwen3ForCausalLM", prompt, DECODER)
transformer("gemma", "GemmaForCausalLM", prompt, DECODER)
transformer("gemma2", "Gemma2ForCausalLM", prompt, {**DECODER, "sliding_window": 4})
transformer("phi", "PhiForCausalLM", prompt, DECODER)
transformer("mistral", "MistralForCausalLM", prompt, {**DECODER, "sliding_window": 4})
transformer(
    "clip",
    "CLIPModel",
    lambda: {**text(), **image()},
    {"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 8},
)
transformer("siglip", "SiglipVisionModel", image, PATCHES)
transformer("vit", "ViTForImageClassification", image, PATCHES, eager_too=True)
transformer("deit", "DeiTForImageClassificationWithTeacher", image, PATCHES)
transformer(
    "swin",
    "SwinModel",
    image,
    {"image_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    | {"depths": [2, 2], "num_heads": [1, 2]},
)
transformer(
    "segformer",
    "SegformerForSemanticSegmentation",
    lambda: image(64),
    {"depths": [1] * 4, "hidden_sizes": [8, 8, 16, 16], "num_attention_heads": [1, 1, 2, 2]}
    | {"decoder_hidden_size": 8},
)
transformer(
    "efficientnet",
    "EfficientNetForImageClassification",
    lambda: image(64),
    {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
)
transformer(
    "mobilevit",
    "MobileViTForImageClassification",
    lambda: image(64),
    {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2},
)
transformer(
    "regnet",
    "RegNetForImageClassification",
    image,
    {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], "groups_width": 4},
)
transformer(
    "detr",
    "DetrForObjectDetection",
    lambda: {**image(), "pixel_mask": padded(2, 32).unsqueeze(1).repeat(1, 32, 1)},
    {
        **SEQ2SEQ,
        "num_queries": 4,
        "backbone_config": hf.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
        ),
    },
)
transformer("yolos", "YolosForObjectDetection", image, {**PATCHES, "image_size": [48, 48]})
transformer("wav2vec2", "Wav2Vec2ForCTC", waveform, WAVEFORM)
transformer("hubert", "HubertModel", waveform, {**WAVEFORM, "feat_extract_norm": "layer"})
transformer(
    "whisper",
    "WhisperForConditionalGeneration",
    lambda: {
        "input_features": torch.randn(2, 8, 20),
        "decoder_input_ids": torch.randint(3, 50, (2, 5)),
    },
    {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 10},
)
transformer(
    "ast",
    "ASTForAudioClassification",
    lambda: {"input_values": torch.randn(2, 36, 26)},
    {**SMALL, "max_length": 36, "num_mel_bins": 26},
)


def sequence(length=6):
    return torch.randn(2, length, 8)


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


register(
    "nn.Transformer",
    lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
    lambda: {
        "src": sequence(),
        "tgt": sequence(4),
        "tgt_mask": causal(4),
        "tgt_is_causal": True,
        "src_key_padding_mask": padded(2, 6) == 0,
        "memory_key_padding_mask": padded(2, 6) == 0,
    },
)
register(
    "nn.TransformerEncoder",
    lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True),
        2,
        enable_nested_tensor=False,
    ),
    lambda: {
        "src": sequence(),
        "mask": causal(6) < 0,
        "src_key_padding_mask": padded(2, 6) == 0,
        "is_causal": False,
    },
)
register(
    "nn.MultiheadAttention",
    lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True),
    lambda: {
        "query": sequence(4),
        "key": sequence(),
        "value": sequence(),
        "key_padding_mask": padded(2, 6) == 0,
    },
)
register(
    "nn.LSTM",
    lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=4),
    lambda: {"input": sequence(3)},
)
register(
    "nn.GRU",
    lambda: nn.GRU(8, 6, 2, bias=False, bidirectional=True),
    lambda: {"input": sequence(3), "hx": torch.randn(4, 3, 6)},
)
register("nn.RNN", lambda: nn.RNN(8, 6, nonlinearity="relu"), lambda: {"input": sequence()[0]})
register(
    "nn.cells",
    lambda: net(
        lambda self, x: self.rnn(self.gru(*self.lstm(x))),
        lstm=nn.LSTMCell(8, 6),
        gru=nn.GRUCell(6, 6),
        rnn=nn.RNNCell(6, 4),
    ),
    lambda: {"x": sequence()[0]},
)
