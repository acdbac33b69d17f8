"""Groups claims into partitions, with one ready queue per backend: drain one, then switch.

A claim is queued only once all that it reads is placed, so partitions cannot form a cycle. A size
that depends on data is known only after the partition that binds it.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence

from offramp._compiler.partition import data_rules
from offramp._compiler.partition.claims import CONTROL, Claim
from offramp._ir import data_sizes
from offramp._plugin.discovery import HOST, TORCH


def _size_readers(claims: Sequence[Claim]) -> dict[int, set[int]]:
    """For each claim that binds sizes, the claims that need them."""
    binders: dict[str, int] = {}
    readers = defaultdict(set)
    for i, claim in enumerate(claims):
        # PyTorch takes shapes from the tensors themselves.
        in_torch = claim.backend == TORCH
        node = claim.node
        for name in data_sizes.data_symbols(node.sizes()) if in_torch else data_sizes.in_node(node):
            if name in binders:
                readers[binders[name]].add(i)
        for name in data_rules.bound_by(node):
            binders.setdefault(name, i)
    return readers


def schedule(claims: Sequence[Claim], vendors: Sequence[str]) -> list[list[Claim]]:
    """Partitions in the order of execution, given claims in a topological order.

    The built-in backends go first whenever they can, so that the engine is entered less often.
    """
    writers = {value: i for i, claim in enumerate(claims) for value in claim.results}
    readers: list[list[int]] = [[] for _ in claims]
    waiting = []
    last_ordered = None
    for i, claim in enumerate(claims):
        before = {writers[value] for value in claim.operands if value in writers}
        if claim.node.ordered:
            before |= set() if last_ordered is None else {last_ordered}
            last_ordered = i
        for earlier in before:
            readers[earlier].append(i)
        waiting.append(len(before))
    size_readers = _size_readers(claims) if data_sizes.in_shapes(writers) else {}
    for group in size_readers.values():
        for reader in group:
            waiting[reader] += 1

    queues: dict[str, dict[Hashable, list[int]]] = {
        owner: defaultdict(list) for owner in (HOST, TORCH, CONTROL, *vendors)
    }

    def enqueue(i: int) -> None:
        claim = claims[i]
        apart = size_readers and claim.target.is_vendor
        key = data_rules.partition_key(claim.root) if apart else None
        heapq.heappush(queues[claim.backend][key], i)

    def release(i: int) -> None:
        waiting[i] -= 1
        if not waiting[i]:
            enqueue(i)

    for i in range(len(claims)):
        if not waiting[i]:
            enqueue(i)
    partitions = []
    while owner := next((owner for owner, keyed in queues.items() if keyed), None):
        key, queue = next(iter(queues[owner].items()))
        placed: list[int] = []
        while queue and not (placed and owner == CONTROL):
            placed.append(heapq.heappop(queue))
            for reader in readers[placed[-1]]:
                release(reader)
        if not queue:
            del queues[owner][key]
        for i in placed:
            for reader in size_readers.get(i, ()):
                release(reader)
        partitions.append([claims[i] for i in placed])
    return partitions
