"""Lower SmolLM2-135M-Instruct, with its KV cache, to one file for chat.py.

    python examples/lower_chat.py [--quantize int8-dynamic]

The tokenizer is saved beside it.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import offramp

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024  # as in chat.py


class CachedAttention(nn.Module):
    """A Llama layer's attention, with buffers of (key heads, CONTEXT, head size) for its cache.

    It attends to the KV cache as it was before the call, and to the new tokens separately. No node
    then depends on the cache update, so all the layers run in one partition.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.heads = layer, layer.config.num_key_value_heads
        self.keys = nn.Buffer(torch.zeros(self.heads, CONTEXT, layer.head_dim))
        self.values = nn.Buffer(torch.zeros(self.heads, CONTEXT, layer.head_dim))

    def forward(self, x: Tensor, positions: Tensor, turn: list[Tensor], mask: Tensor) -> Tensor:
        layer, count, size = self.layer, x.shape[0], self.layer.head_dim
        window = mask.shape[1] - count

        def by_head(projected: Tensor) -> Tensor:
            """Fold the query heads of each KV head into rows, to avoid repeating the keys."""
            return (
                projected.reshape(count, self.heads, -1)
                .transpose(0, 1)
                .reshape(self.heads, -1, size)
            )

        def rotated(projected: Tensor) -> Tensor:
            heads, (cos, sin) = projected.view(count, -1, size), turn
            return heads * cos + heads.roll(size // 2, -1) * sin

        query = by_head(rotated(layer.q_proj(x))) * layer.scaling
        key, value = by_head(rotated(layer.k_proj(x))), by_head(layer.v_proj(x))
        scores = torch.cat([query @ self.keys[:, :window].mT, query @ key.mT], -1)
        old, new = (scores + mask).softmax(-1).split([window, count], -1)
        mixed = old @ self.values[:, :window] + new @ value
        self.keys.index_copy_(1, positions, key)
        self.values.index_copy_(1, positions, value)
        return layer.o_proj(mixed.view(self.heads, count, -1).transpose(0, 1).reshape(count, -1))


class NextToken(nn.Module):
    """Reads `tokens`, and returns the logits of the next token.

    `filled` is true for each cache position that holds an earlier token. Only `len(filled)`
    positions are read, so a short text does not pay for the whole context.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.body, self.head = model.model, model.lm_head
        self.attentions = nn.ModuleList(
            CachedAttention(layer.self_attn) for layer in self.body.layers
        )
        self.group = model.config.num_attention_heads // model.config.num_key_value_heads
        cos, sin = self.body.rotary_emb(self.head.weight, torch.arange(CONTEXT)[None])
        sin[..., : sin.shape[-1] // 2] *= -1
        self.cos, self.sin = nn.Buffer(cos.transpose(0, 1)), nn.Buffer(sin.transpose(0, 1))

    def forward(self, tokens: Tensor, filled: Tensor) -> Tensor:
        steps = torch.arange(tokens.shape[0])
        positions = filled.sum() + steps
        turn = [self.cos[positions], self.sin[positions]]
        rows = torch.arange(tokens.shape[0] * self.group)[:, None] // self.group
        visible = torch.cat([filled.expand(rows.shape[0], -1), steps <= rows], 1)
        mask = torch.where(visible, 0.0, -torch.inf)

        x = self.body.embed_tokens(tokens)
        for layer, attention in zip(self.body.layers, self.attentions, strict=True):
            x = x + attention(layer.input_layernorm(x), positions, turn, mask)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.head(self.body.norm(x[-1:]))


def export(model: nn.Module) -> torch.export.ExportedProgram:
    example = torch.zeros(5, dtype=torch.long), torch.zeros(64, dtype=torch.bool)
    limits = {"count": CONTEXT, "window": CONTEXT - 1}
    sizes = [{0: torch.export.Dim(name, min=1, max=most)} for name, most in limits.items()]
    return torch.export.export(NextToken(model).eval(), example, dynamic_shapes=sizes)


def pretrained() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Lower SmolLM2 for chat.py.")
    parser.add_argument("--quantize", choices=["int8-dynamic", "int4"])
    parser.add_argument("-o", "--output", type=Path, default=Path("build/smollm2.offramp"))
    arguments = parser.parse_args()

    # transformers imports torchao if it is installed, which prints warnings. Nothing here needs it.
    sys.modules["torchao"] = None
    import transformers

    transformers.logging.disable_progress_bar()
    program = offramp.lower(
        export(pretrained()), backends=["xnnpack"], fallback=False, quantize=arguments.quantize
    )
    print(program.plan)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    program.save(arguments.output)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME).backend_tokenizer
    tokenizer.save(str(arguments.output.with_suffix(".tokenizer.json")))
    print(f"\nSaved {arguments.output} ({arguments.output.stat().st_size / 2**20:.0f} MB)")


if __name__ == "__main__":
    main()
