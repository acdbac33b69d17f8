"""Lets transformers' cache objects stand for sequences whose keys are in a program's state."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from offramp import InputError
from offramp.transformers._decoder import Row


class RowsLayer(DynamicLayer):
    """What `generate` crops, reorders and repeats. Its `keys` and `values` have no elements."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.is_initialized = rows, True

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return torch.zeros(len(self.rows), 0, 0, 0)

    values = keys

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("this cache was filled by a lowered model, and only that model can use it")

    def get_seq_length(self) -> int:
        return len(self.rows[0].slots) if self.rows else 0

    def reset(self) -> None:
        self.rows = []

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InputError("crop takes minus the number of tokens to remove")
        length = max(self.get_seq_length() + tokens_to_remove, 0)
        self.rows = [row.cropped(length) for row in self.rows]

    def batch_select_indices(self, indices: Any) -> None:
        if self.rows:
            self.rows = [self.rows[n] for n in torch.arange(len(self.rows))[indices].tolist()]

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.rows = [row for row in self.rows for _ in range(repeats)]


def rows_of(cache: Cache) -> list[Row]:
    """The cache's sequences, or none if it is empty."""
    own = getattr(cache, "self_attention_cache", cache)
    if not own.get_seq_length():
        return []
    if not isinstance(own.layers[0], RowsLayer):
        raise InputError("this cache was filled by another model; start with an empty one")
    return own.layers[0].rows


def store(cache: Any, rows: list[Row]) -> None:
    both = hasattr(cache, "self_attention_cache")
    for each in (cache.self_attention_cache, cache.cross_attention_cache) if both else (cache,):
        each.layers = [RowsLayer(rows) for _ in range(len(each.layers) or 1)]
