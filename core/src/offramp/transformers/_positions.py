"""The position ids that a decoder uses when its caller gives none."""

from typing import Any

import numpy as np

from offramp import InputError
from offramp.transformers._decoder import Array

RULES = "index", "mask", "padding"


def default_positions(
    rule: str | None, config: Any, tokens: Array, mask: Array | None, past: int
) -> Array:
    """`rule` is one of `RULES`, or None if the model follows none of them."""
    count = tokens.shape[1]
    if rule == "index" or (rule == "mask" and mask is None):
        return past + np.arange(count)[None]
    if rule == "mask" and mask is not None:  # OPT skips masked tokens.
        counted: Array = np.maximum(mask.cumsum(-1) - 1, 0)
        return counted[..., mask.shape[-1] - count :]
    if rule == "padding":  # RoBERTa skips the padding token, and counts from its id.
        pad = getattr(config, "pad_token_id", None) or 0
        return np.where(tokens == pad, pad, pad + past + (tokens != pad).cumsum(1))
    raise InputError("this model numbers its positions in its own way: pass position_ids")
