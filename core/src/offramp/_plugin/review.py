"""A backend's verdict on a whole partition."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Review:
    """What `offramp_review_partition` returns for a partition that it does not accept as it is.

    Nodes are named by the `origin` of their operations. Each resulting partition is reviewed again.
    Give `refuse` or `split_before`. If what you give is empty, the partition is accepted.

    Attributes:
        reason: For the plan. Name the limit.
        refuse: The nodes that move to the next backend. If there are any, nothing is split yet.
        split_before: The nodes that each start a new partition. Naming the first node splits it
            from the rest; if it is alone, its decomposition is split, or else it is refused.
    """

    reason: str
    _: KW_ONLY
    refuse: Collection[str] | None = None
    split_before: Collection[str] | None = None
