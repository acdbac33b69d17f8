"""Groups claims into partitions, with one ready queue per backend: drain one, then switch.

A claim is queued only once all that it reads is placed, so partitions cannot form a cycle.
"""

import heapq
from collections.abc import Sequence

from offramp._compiler.partition.claims import CONTROL, Claim
from offramp._plugin.discovery import HOST, TORCH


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

    queues: dict[str, list[int]] = {owner: [] for owner in (HOST, TORCH, CONTROL, *vendors)}
    for i, claim in enumerate(claims):
        if not waiting[i]:
            queues[claim.backend].append(i)
    partitions = []
    while queue := next((queue for queue in queues.values() if queue), None):
        partition: list[Claim] = []
        while queue and not (partition and partition[0].backend == CONTROL):
            i = heapq.heappop(queue)
            partition.append(claims[i])
            for reader in readers[i]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(queues[claims[reader].backend], reader)
        partitions.append(partition)
    return partitions
