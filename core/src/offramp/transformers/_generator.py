"""Models that generate, as methods that take and give only tensors, with the KV cache as state."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from transformers.modeling_outputs import BaseModelOutput

from offramp import Example
from offramp.transformers._attention import Step, StepCache, Unsupported, attention
from offramp.transformers._encoder import Wrapper, cast, inputs_of, parameters

# 1 GiB in float32. Some engines limit the size of a tensor.
_STACK_ELEMENTS = 1 << 28


class Generator(Wrapper):
    """`forward` is the decoder. A model with an encoder has `encode` and `project` too.

    With `stacked`, the layers' keys and values share buffers, so that one write updates them all.
    """

    def __init__(
        self, model: Any, slots: int, source: Mapping[str, Tensor], stacked: bool = False
    ) -> None:
        super().__init__(model)
        _require_kv_cache(model, slots)
        self.slots = slots
        self.hidden = self.encode(source) if source else None
        probe = self._probe(None if self.hidden is None else self.hidden[:1])
        if not probe.new:
            raise Unsupported(_OWN_ATTENTION)
        self.bias_heads = probe.bias_heads
        # One slot more, since export gives a slice that can be the whole tensor a guard.
        shapes = [(states.shape[0], slots + 1, states.shape[2]) for states in probe.new]
        self.heads = [shape[0] for shape in shapes]
        self.stacks = _stacks(shapes, _STACK_ELEMENTS if stacked else 0)
        self.kv_cache = nn.Module().eval()
        for number, stack in enumerate(self.stacks):
            empty = torch.zeros(sum(self.heads[n] for n in stack), *shapes[stack[0]][1:])
            self.kv_cache.register_buffer(str(number), empty)

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        model = self.wrapped
        with attention(model):
            hidden: Tensor = model.get_encoder()(**cast(inputs, model.dtype))[0]
        return hidden.float()

    def project(self, hidden: Tensor) -> list[Tensor]:
        """Each layer's keys and values for cross-attention, from one sequence's encoding."""
        return self._probe(hidden).projected

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        slots: Tensor,
        past: Tensor,
        visible: Tensor,
        indices: Tensor,
        select: Tensor,
        source: Sequence[Tensor],
    ) -> Tensor:
        """Read new tokens into the cache, and return logits of (batch, keep, vocabulary).

        Args:
            tokens: (batch, length).
            positions: Their position ids.
            mask: False for those that are padding.
            slots: Where their keys and values are stored.
            past: How many tokens each sequence has already.
            visible: (batch, window). Which of the first `window` slots each sequence attends to.
            indices: (window,). The index in its sequence of the token in each slot.
            select: (keep, length), one-hot. The tokens to compute logits for. A matmul stays in
                the engine's partition, where a gather might not.
            source: An additive mask for the encoder's padding, then the results of `project`.
        """
        buffers = list(zip(self.kv_cache.buffers(), self.stacks, strict=True))
        stored: dict[int, tuple[Tensor, slice]] = {}
        for buffer, stack in buffers:
            window, start = buffer[:, : indices.shape[0]], 0
            for n in stack:
                stored[n] = window, slice(start, start + self.heads[n])
                start += self.heads[n]
        step = Step(mask, past, visible, indices, stored, source, self.bias_heads)
        hidden = None
        if self.hidden is not None:
            hidden = torch.zeros(tokens.shape[0], 1, self.hidden.shape[-1])
        head = self.wrapped.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, x: (select @ x[0].float()).to(x[0].dtype)),
            contextlib.ExitStack() as hooks,
        ):
            for table in self.wrapped.get_decoder().modules() if self.bias_heads else ():
                if isinstance(table, nn.Embedding) and table.embedding_dim == self.bias_heads:
                    hooks.enter_context(table.register_forward_pre_hook(step.look_up_by_slot))
            logits = self._run(step, tokens, positions, hidden).float()
        # The writes come last, so that the importer need not trace the graph again.
        slots = slots.reshape(-1)
        for buffer, stack in buffers:
            new = [step.new[n] for n in stack]
            buffer.index_copy_(1, slots, torch.cat(new) if len(new) > 1 else new[0])
        return logits

    def _probe(self, hidden: Tensor | None) -> Step:
        token, none = torch.zeros(1, 1, dtype=torch.long), torch.zeros(0, dtype=torch.long)
        step = Step(token == 0, torch.zeros((), dtype=torch.long), none[None] == 0, none)
        self._run(step, token, token, hidden)
        return step

    def _run(self, step: Step, tokens: Tensor, positions: Tensor, hidden: Tensor | None) -> Tensor:
        model = self.wrapped
        config = model.config.get_text_config(decoder=True)
        cache: Any = StepCache(step, config)
        prefix, inputs = "", {}
        if hidden is not None:
            cache = transformers.EncoderDecoderCache(cache, StepCache(step, config, cross=True))
            encoded: Any = hidden.to(model.dtype)
            prefix, inputs = "decoder_", {"encoder_outputs": BaseModelOutput(encoded)}
        given = {f"{prefix}input_ids": tokens, f"{prefix}position_ids": positions}
        takes = {name: x for name, x in given.items() if name in parameters(model)}
        with attention(model, step), _fixed_rope(model, self.slots):
            outputs = model.forward(
                **takes, **inputs, cache=cache, use_cache=True, return_dict=True
            )
        logits: Tensor = outputs.logits
        return logits

    def examples(self, source: Example | None) -> dict[str, Example]:
        """What `offramp.lower` takes as `methods`."""
        batch, length, window, keep = (
            Dim(name, min=1, max=self.slots) for name in ("rows", "tokens", "window", "keep")
        )
        methods, cross, cross_shapes = {}, [], []
        if source and self.hidden is not None:
            fixed = "input_ids" not in inputs_of(source)
            axis = {} if fixed else {1: Dim("length", min=1)}
            hidden = self.hidden[:1].clone()
            methods = {"encode": source, "project": Example((hidden,), dynamic_shapes=(axis,))}
            cross = [torch.zeros(1, hidden.shape[1]), *self.project(hidden)]
            cross_shapes = [axis] * len(cross)
        slots, new = torch.arange(6).view(2, 3), {0: batch, 1: length}
        inputs = [
            (slots.clone(), new),
            (torch.arange(3).repeat(2, 1), new),
            (slots >= 0, new),
            (slots, new),
            (torch.tensor(0), None),
            (torch.zeros(2, 11, dtype=torch.bool), {0: batch, 1: window}),
            (torch.zeros(11, dtype=torch.long), {0: window}),
            (torch.eye(2, 3), {0: keep, 1: length}),
            (tuple(x.contiguous() for x in cross), tuple(cross_shapes)),
        ]
        arguments, shapes = zip(*inputs, strict=True)
        return {"forward": Example(arguments, dynamic_shapes=shapes), **methods}


class ForTextRunner(Generator):
    """Has the signature that ExecuTorch's TextLLMRunner calls. Token n is in slot n."""

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:  # type: ignore[override]
        steps, indices, past = torch.arange(tokens.shape[1]), torch.arange(self.slots), position[0]
        positions, visible = (past + steps)[None], (indices < past)[None]
        select = (steps == tokens.shape[1] - 1).float()[None]
        inputs = tokens, positions, positions >= 0, positions, past, visible, indices, select
        return super().forward(*inputs, ())[:, 0]


def _stacks(shapes: Sequence[tuple[int, int, int]], max_elements: int) -> list[list[int]]:
    """Groups the positions of shapes that can be concatenated along the heads."""
    stacks: list[list[int]] = []
    filling: dict[int, list[int]] = {}
    for n, shape in enumerate(shapes):
        stack = filling.get(shape[2])
        if stack is None or sum(math.prod(shapes[m]) for m in (*stack, n)) > max_elements:
            stack = filling[shape[2]] = []
            stacks.append(stack)
        stack.append(n)
    return stacks


_OWN_ATTENTION = (
    "its layers compute attention themselves, not through transformers' AttentionInterface"
)


def _require_kv_cache(model: Any, max_length: int) -> None:
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or "cache" not in parameters(model):
        raise Unsupported("it keeps recurrent state, or other state that is not a KV cache")
    if "chunked_attention" in kinds and max_length > config.attention_chunk_size:
        raise Unsupported(
            f"its chunked attention needs max_length={config.attention_chunk_size} or less"
        )
    if others := kinds - {"full_attention", "sliding_attention", "chunked_attention", "attention"}:
        raise Unsupported(f"its {', '.join(sorted(others))} layers keep recurrent or other state")
    if not model._can_set_attn_implementation():
        raise Unsupported(_OWN_ATTENTION)
    if model.get_output_embeddings() is None:
        raise Unsupported("it has no language modeling head")


def rope_limits(model: nn.Module) -> dict[Any, int]:
    """The RoPE modules that rescale past a length, with that length."""
    modules: list[Any] = list(model.modules())
    return {
        module: module.original_max_seq_len
        if module.rope_type == "dynamic"
        else module.config.rope_parameters["original_max_position_embeddings"]
        for module in modules
        if getattr(module, "rope_type", None) in ("dynamic", "longrope")
    }


@contextlib.contextmanager
def _fixed_rope(model: nn.Module, max_length: int) -> Iterator[None]:
    """Skip the branch on positions in RoPE that rescales past a length, which is never reached."""
    modules = rope_limits(model)
    if max_length > (limit := min(modules.values(), default=max_length)):
        raise Unsupported(f"its RoPE changes after {limit} tokens: pass max_length={limit}")
    kinds = [module.rope_type for module in modules]
    try:
        for module in modules:
            module.rope_type = "default"
        yield
    finally:
        for module, kind in zip(modules, kinds, strict=True):
            module.rope_type = kind
