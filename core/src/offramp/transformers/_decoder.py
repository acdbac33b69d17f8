"""Feeds tokens to a lowered decoder, and allocates its KV cache. Nothing here imports torch.

The program's state is a pool of slots, each for one token's keys and values. A sequence is a list
of slots, so beams and copies of a conversation share their prefix, and reordering copies nothing.
"""

import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offramp import InputError
from offramp._runtime.locks import fork_safe_lock

Array = np.ndarray[Any, Any]
# Engines prepare for each new shape, so the part of the pool that a call reads grows in steps.
WINDOW_STEP = 64
# A longer prompt is read in several calls, which bounds the memory for attention scores.
TOKENS_PER_CALL = 256


@dataclass(frozen=True)
class Limits:
    """`chunk` is the length of the static prefill, or None if the program's shapes are dynamic.

    `positions` is where the model's RoPE would rescale, which the program does not do.
    """

    max_length: int
    slots: int
    vocabulary: int
    chunk: int | None = None
    positions: int | None = None


class Pool:
    """One copy of the program's state, and the sequences that have slots in it."""

    def __init__(self, program: Any) -> None:
        self.program = program
        self._rows: weakref.WeakSet[Row] = weakref.WeakSet()
        # Cropping a cache adds a row, perhaps while another thread's call looks for free slots.
        self._lock = fork_safe_lock()

    def add(self, row: "Row") -> None:
        with self._lock:
            self._rows.add(row)

    @property
    def rows(self) -> list["Row"]:
        with self._lock:
            return list(self._rows)


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence. Its slots are free again once nothing refers to it.

    `source` holds the decoder's arguments for cross-attention, if the model has an encoder.
    """

    pool: Pool
    slots: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    source: tuple[Array, ...] = ()

    def __post_init__(self) -> None:
        self.pool.add(self)

    def __deepcopy__(self, memo: object) -> "Row":
        return self

    def cropped(self, length: int) -> "Row":
        return replace(self, slots=self.slots[:length])


class Decoder:
    """Runs the method "forward" of a program that `_generator.Generator` was lowered to."""

    def __init__(self, program: Any, limits: Limits) -> None:
        self.limits, self._pools, self._lock = limits, [Pool(program)], fork_safe_lock()

    def start(self, source: tuple[Array, ...] = ()) -> Row:
        """An empty sequence."""
        with self._lock:
            return Row(self._pools[0], source=source)

    def extend(
        self,
        rows: Sequence[Row],
        tokens: Array,
        mask: Array | None = None,
        positions: Array | None = None,
        keep: int = 1,
    ) -> tuple[list[Row], Array]:
        """Append `tokens` to rows of equal length. Gives the logits of the last `keep` tokens.

        `mask` is false for padding, and covers both the earlier tokens and the new ones.
        """
        past, (batch, count) = len(rows[0].slots), tokens.shape
        self._check(rows, tokens, past)
        mask = np.ones((batch, past + count), bool) if mask is None else mask
        if mask.shape != (batch, past + count):
            raise InputError(
                f"the attention mask has shape {list(mask.shape)}, but must cover the {past} "
                f"cached tokens and the {count} new ones: {[batch, past + count]}"
            )
        positions = past + np.arange(count) if positions is None else positions
        if positions.shape not in ((count,), (1, count), (batch, count)):
            raise InputError(
                f"position_ids has shape {list(positions.shape)}, and input_ids {[batch, count]}"
            )
        if self.limits.positions and positions.max() >= self.limits.positions:
            raise InputError(
                f"position_ids must be below {self.limits.positions}, where the model's RoPE "
                "changes; use the original model"
            )
        positions = np.broadcast_to(positions, tokens.shape)
        rows, logits, start = list(rows), [], 0
        with self._lock:
            while start < count:
                size = self._call_length(batch, past + start, count - start, keep)
                stop = min(start + size, count)
                wanted = stop - max(start, count - keep)
                chunk = tokens[:, start:stop], positions[:, start:stop], mask[:, : past + stop]
                scores = self._read(rows, chunk, size, max(wanted, 1))
                logits += [scores] if wanted > 0 else []
                start = stop
        return rows, logits[0] if len(logits) == 1 else np.concatenate(logits, 1)

    def _check(self, rows: Sequence[Row], tokens: Array, past: int) -> None:
        limits, (batch, count) = self.limits, tokens.shape
        if past + count > limits.max_length:
            raise InputError(
                f"the sequence has reached {past + count} tokens, but the model was lowered with "
                f"max_length={limits.max_length}. Ask for fewer tokens, or lower it again with a "
                "larger max_length"
            )
        if not count:
            raise InputError("there are no new tokens to read: the input is empty, or all cached")
        if len(rows) != batch:
            raise InputError(f"the cache holds {len(rows)} sequences, and the input has {batch}")
        if tokens.min() < 0 or tokens.max() >= limits.vocabulary:
            raise InputError(f"token ids must be from 0 to {limits.vocabulary - 1}")
        if any(row.pool not in self._pools for row in rows):
            raise InputError("this cache was filled by another model; start with an empty one")

    def _call_length(self, batch: int, past: int, remaining: int, keep: int) -> int:
        chunk = self.limits.chunk
        if chunk is None:
            return min(remaining, max(TOKENS_PER_CALL // batch, 1))
        # A static call gives one token's logits, and its padding needs positions too.
        wanted = min(chunk, remaining) - max(remaining - keep, 0)
        fits = past + chunk <= self.limits.max_length
        return chunk if remaining > 1 and wanted <= 1 and fits else 1

    def _read(self, rows: list[Row], chunk: Sequence[Array], size: int, keep: int) -> Array:
        """Update `rows`, with one call for each group that shares a pool and a source."""
        groups: dict[object, list[int]] = {}
        for n, row in enumerate(rows):
            groups.setdefault(n if self.limits.chunk else (row.pool, id(row.source)), []).append(n)
        pending, logits = list(groups.values()), {}
        while pending:
            group = pending.pop()
            members, needed = [rows[n] for n in group], len(group) * size
            pool = members[0].pool
            free = self._free(pool.rows)
            if len(free) < needed:
                free = self._free(members)
                if len(free) < needed:
                    pending += [group[: len(group) // 2], group[len(group) // 2 :]]
                    continue
                pool = self._copy_of(pool)
            slots = free[:needed].reshape(len(group), size)
            tokens, positions, mask = (array[group] for array in chunk)
            arguments = self._arguments(members, tokens, positions, mask, slots, keep)
            scores = pool.program.methods["forward"](*arguments, members[0].source)
            for n, row, new, own in zip(group, members, slots, scores, strict=True):
                rows[n] = Row(pool, np.append(row.slots, new[: tokens.shape[1]]), row.source)
                logits[n] = own
        return scores if len(scores) == len(rows) else np.stack([logits[n] for n in sorted(logits)])

    def _free(self, rows: Sequence[Row]) -> Array:
        free = np.ones(self.limits.slots, bool)
        for row in rows:
            free[row.slots] = False
        return np.flatnonzero(free)

    def _copy_of(self, full: Pool) -> Pool:
        """A pool with the same contents and no sequences, for those that outgrow `full`."""
        for pool in self._pools:
            if not pool.rows:
                pool.program.set_state(full.program.get_state())
                return pool
        self._pools.append(Pool(copy.copy(full.program)))
        return self._pools[-1]

    def _arguments(
        self,
        rows: Sequence[Row],
        tokens: Array,
        positions: Array,
        mask: Array,
        slots: Array,
        keep: int,
    ) -> tuple[Array, ...]:
        """See `Generator.forward`."""
        held = np.stack([row.slots for row in rows])
        past, count, size = held.shape[1], tokens.shape[1], slots.shape[1]
        window = self.limits.slots
        if not self.limits.chunk:
            window = min(window, (int(held.max(initial=0)) // WINDOW_STEP + 1) * WINDOW_STEP)
        visible, indices = np.zeros((len(rows), window), bool), np.zeros(window, np.int64)
        np.put_along_axis(visible, held, mask[:, :past], 1)
        indices[held] = np.arange(past)
        new = [tokens.astype(np.int64), positions.astype(np.int64), mask[:, past:]]
        if size > count:
            new = [np.pad(array, ((0, 0), (0, size - count))) for array in new]
        select = np.eye(keep, size, count - keep, np.float32)
        return *new, slots, np.array(past), visible, indices, select
