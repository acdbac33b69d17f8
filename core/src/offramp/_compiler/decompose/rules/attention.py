"""Attention as two matmuls and a softmax.

A query that may attend to nothing must give zeros. PyTorch's own decomposition finds such rows by
comparing the scores, which few engines can do. This one finds them from the mask, and leaves
scores that are -inf by themselves to a visitor for `offramp_attention_softmax`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from offramp._compiler.decompose.rules.table import expands, rewrites, wide
from offramp._ir.graph import Node
from offramp._ir.views.layers import Attention

# `mask` holds only 0 and -inf. PyTorch's fused kernel overwrites the masked scores, which keeps a
# NaN in a later key from earlier queries. Few engines have a fast `where`, so this op lets each
# do it in its own way. Only a softmax reads the result, so a NaN may come out as +inf.
_CAUSAL_MASK = "prims::offramp_causal_mask"
torch.library.define(_CAUSAL_MASK, "(Tensor scores, Tensor mask) -> Tensor")
torch.library.impl(_CAUSAL_MASK, "CPU", lambda scores, mask: torch.where(mask < 0, mask, scores))
torch.library.impl(_CAUSAL_MASK, "Meta", lambda scores, mask: torch.empty_like(scores))
# A softmax over the last axis that gives zeros for a row of -inf, as PyTorch's attention does.
_SOFTMAX = "prims::offramp_attention_softmax"
torch.library.define(_SOFTMAX, "(Tensor self) -> Tensor")
torch.library.impl(_SOFTMAX, "CPU", lambda x: torch.ops.aten._safe_softmax(x, -1))
torch.library.impl(_SOFTMAX, "Meta", torch.empty_like)


@rewrites("prims.offramp_attention_softmax")
def attention_softmax(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return args["self"].softmax(-1)


@rewrites("prims.offramp_causal_mask")
def causal_mask(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """Without a visitor for it, the mask is added, as in PyTorch's math kernel."""
    return args["scores"] + args["mask"]


def _from_allowed(allowed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    alive = allowed.any(-1, keepdim=True)
    never = torch.full((), -math.inf, dtype=dtype)
    return torch.where(allowed | ~alive, 0.0, never), alive.to(dtype)


def _from_additive(mask: Tensor) -> tuple[Tensor, Tensor]:
    lowest = torch.finfo(mask.dtype).min
    # Positive if the row has any finite entry, even the lowest float, and else minus infinity.
    alive = (mask.amax(-1, keepdim=True) * 0.5 - lowest * 0.75).clamp(0, 1)
    # Overflows to minus infinity in a live row, and lifts a dead one to zeros.
    floor = alive * lowest
    return torch.maximum(mask, floor + floor), alive


def _repeat_heads(x: Tensor, times: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], times, *x.shape[-2:]).flatten(-4, -3)


@expands(Attention)
def attention(node: Any) -> Any:
    query, key, value = wide(node.query), wide(node.key), wide(node.value)
    rows, columns = query.shape[-2], key.shape[-2]
    group = node.group_size
    # A reshape of scores with two dynamic sizes fails on some engines, and these copies are
    # small compared with such scores.
    if group > 1 and all(isinstance(size, torch.SymInt) for size in (rows, columns)):
        key, value, group = _repeat_heads(key, group), _repeat_heads(value, group), 1

    def matmul(left: Tensor, right: Tensor) -> Tensor:
        """The query heads that share a key head become more rows, so that no key is copied."""
        if group == 1:
            return left @ right
        result = left.reshape(*left.shape[:-3], -1, group * rows, left.shape[-1]) @ right
        return result.reshape(*result.shape[:-3], -1, rows, result.shape[-1])

    scores = matmul(query * node.scale, key.transpose(-1, -2))
    mask, alive = node.mask, None
    if node.causal:
        earlier = torch.arange(rows).unsqueeze(1) >= torch.arange(columns)
        never = torch.full((), -math.inf, dtype=query.dtype)
        scores = torch.ops.prims.offramp_causal_mask(scores, torch.where(earlier, 0.0, never))
        if mask is not None:
            mask = mask & earlier if mask.dtype == torch.bool else torch.where(earlier, mask, never)
    # The causal mask alone leaves every row its first column.
    if mask is not None and mask.dtype == torch.bool:
        mask, alive = _from_allowed(mask, query.dtype)
    elif mask is not None:
        mask, alive = _from_additive(wide(mask))
    weights = torch.ops.prims.offramp_attention_softmax(scores if mask is None else scores + mask)
    result = matmul(weights, value)
    return (result if alive is None else result * alive).to(node.query.dtype)
