"""The attention, mask and cache that a decoder is traced with, through transformers' interfaces.

Attention reads the KV cache as it was before the call, and scores the new tokens separately. No
node then depends on the cache update, so all the layers run in one partition.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from offramp import OfframpError

NAME = "offramp"
# Arguments of an attention function that do not change its result. The mask has the window.
_IGNORED = {
    "cache_position",
    "dropout",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "is_causal",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


class Unsupported(OfframpError):
    """The model does something that the cache cannot reproduce."""


@dataclass
class Step:
    """One call of the decoder. `Generator.forward` describes the tensors.

    Without `stored` or `source`, attention sees only the keys that it is given. That finds the
    shapes of the cache, and computes the keys and values for cross-attention.
    """

    mask: Tensor
    past: Tensor
    visible: Tensor
    indices: Tensor
    # For each entry of `new`: the window of its buffer in the cache, and its heads there.
    stored: Mapping[int, tuple[Tensor, slice]] = field(default_factory=dict)
    source: Sequence[Tensor] = ()
    # The heads of the model's position bias, or 0. It takes the bias's width from the keys.
    bias_heads: int = 0
    masks_source: bool = False
    # Keys and values in turn, as (KV heads, tokens, head size).
    new: list[Tensor] = field(default_factory=list)
    projected: list[Tensor] = field(default_factory=list)
    _cross: bool = False
    _bias_by_slot: bool = False
    _updated: tuple[Tensor, ...] = ()
    _folded: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def update(self, key: Tensor, value: Tensor, cross: bool) -> tuple[Tensor, Tensor]:
        self._cross, self._updated = cross, (key, value)
        if cross or not self.bias_heads:
            return key, value
        width = self.indices.shape[0] + key.shape[2]
        return key[:, :, :1].expand(-1, -1, width, -1), value[:, :, :1].expand(-1, -1, width, -1)

    def key_indices(self) -> Tensor:
        """The index in its sequence of each slot in the window, and then of each new token."""
        batch, count = self.mask.shape
        new = (self.past + torch.arange(count)).expand(batch, count)
        return torch.cat([self.indices, new.reshape(-1)])

    def look_up_by_slot(self, table: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A hook for a table of biases. Reordering its result instead would split the partition."""
        self._bias_by_slot = True
        return inputs[0].index_select(-1, self.key_indices())

    def make_mask(self, rule: Callable[..., Tensor]) -> Tensor:
        """`rule` is the model's own: causal, with a sliding window, and so on."""
        batch, count = self.mask.shape
        rows, zero = torch.arange(batch), torch.zeros((1, 1, 1, 1), dtype=torch.long)
        own = (rows[:, None, None] == rows[None, :, None]) & self.mask[None]
        seen = torch.cat([self.visible, own.reshape(batch, -1)], 1)[:, None, None]
        queries = (self.past + torch.arange(count)).view(1, 1, -1, 1)
        seen = seen & rule(zero, zero, queries, self.key_indices().view(1, 1, 1, -1))
        # Padding may see nothing. Its softmax must not put NaN into the cache.
        return torch.where(seen | ~seen.any(-1, keepdim=True), 0.0, -torch.inf)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        unknown = [name for name, item in others.items() if item is not None]
        if unknown := [name for name in unknown if name not in _IGNORED]:
            raise Unsupported(f"its attention takes {', '.join(unknown)}")
        batch, heads, count, size = query.shape
        terms: list[Tensor]
        if self._cross:
            keys, values, terms = self._cross_operands(key, value, mask)
        elif mask is None:
            raise Unsupported("it does not make its causal mask with transformers' mask interface")
        else:
            if self.bias_heads:
                key, value = self._updated
            keys, values = self._self_operands(key, value)
            group = heads // key.shape[1]
            terms = [self._once(mask, group, lambda: torch.cat([mask.flatten(0, 2)] * group))]
            if position_bias is not None and self.stored:
                bias = position_bias
                terms += [self._once(bias, 0, lambda: self._by_slot(bias, key.shape[1]))]
            if position_bias is not None:
                self.bias_heads = heads

        # The query heads of each KV head become rows, so that the keys are not repeated.
        groups = keys[0].shape[0]
        rows = _as(query).transpose(0, 1).reshape(groups, -1, size)
        scaling = size**-0.5 if scaling is None else scaling
        rows = rows if scaling == 1 else rows * scaling
        parts = [rows.bmm(each.mT) for each in keys]
        scores = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        for term in terms:
            scores = scores + term
        if s_aux is not None:
            sinks = s_aux.float().view(heads, 1).expand(heads, batch * count)
            scores = torch.cat([scores, sinks.reshape(groups, -1, 1)], -1)
        weights, width = scores.softmax(-1), keys[0].shape[1]
        whole = len(keys) == 1 and s_aux is None
        mixed = (weights if whole else weights[..., :width]).bmm(values[0])
        if len(keys) > 1:
            mixed = mixed + weights[..., width : width + batch * count].bmm(values[1])
        mixed = mixed.view(heads, batch, count, values[0].shape[-1]).permute(1, 2, 0, 3)
        return _as(mixed.contiguous(), query.dtype)

    def _self_operands(self, key: Tensor, value: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        first = len(self.new)
        self.new += [_by_head(key), _by_head(value)]
        keys, values = (
            [operator.getitem(*self.stored[n]), self.new[n]] if self.stored else [self.new[n]]
            for n in (first, first + 1)
        )
        return keys, values

    def _cross_operands(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        first = len(self.projected)
        self.masks_source = mask is not None
        self.projected += [_by_head(key), _by_head(value)]
        if not self.source:
            return [self.projected[first]], [self.projected[first + 1]], []
        padding, *projected = self.source
        return [projected[first]], [projected[first + 1]], [padding] if self.masks_source else []

    def _by_slot(self, bias: Tensor, groups: int) -> Tensor:
        """A bias of (1, heads, queries, index in the sequence), in the layout of the scores."""
        if not self._bias_by_slot:
            bias = bias.index_select(-1, self.key_indices())
        bias = _as(bias[0])[:, None].expand(-1, self.mask.shape[0], -1, -1)
        return bias.reshape(groups, -1, bias.shape[-1])

    def _once(self, tensor: Tensor, tag: int, make: Callable[[], Tensor]) -> Tensor:
        """Layers share their mask and bias, so each is laid out once."""
        if (id(tensor), tag) not in self._folded:
            self._folded[id(tensor), tag] = tensor, make()
        return self._folded[id(tensor), tag][1]


def _as(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Even a cast that changes nothing takes time to trace."""
    return x if x.dtype == dtype else x.to(dtype)


def _by_head(states: Tensor) -> Tensor:
    return _as(states).transpose(0, 1).reshape(states.shape[1], -1, states.shape[3])


class StepCache(transformers.DynamicCache):
    """Stores nothing: `Step.attend` does, so a model may transform its keys after the update."""

    def __init__(self, step: Step, config: Any, cross: bool = False) -> None:
        super().__init__(config=config)
        self._step, self._cross = step, cross

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._step.update(key_states, value_states, self._cross)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return 0 if self._cross else self._step.past


_step: ContextVar[Step] = ContextVar("step")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    return _step.get().attend(query, key, value, attention_mask, **options), None


def _mask(mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    return _step.get().make_mask(mask_function)


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)


@contextlib.contextmanager
def attention(model: nn.Module, step: Step | None = None) -> Iterator[None]:
    """Run the model with the attention of `step`, or else with its own eager attention."""
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(c): c for c in found if isinstance(c, transformers.PreTrainedConfig)}.values()
    before = [config._attn_implementation for config in configs]
    token = _step.set(step) if step else None
    try:
        for config in configs:
            config._attn_implementation_internal = NAME if step else "eager"
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name
        if token:
            _step.reset(token)
