"""Collects what backends say against their partitions: nodes to refuse, and places to split."""

from collections.abc import Collection

from offramp._compiler.link.linker import link
from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import Cuts, Part, Region
from offramp._compiler.partition.shared_pieces import pieces_in_use
from offramp._errors import EngineError, PluginError, Refused
from offramp._plugin.discovery import blame
from offramp._plugin.review import Review


class Verdicts:
    """Those on the partitions of one region. None at all means that it is accepted."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self.refused: dict[Claim, Refused] = {}
        self.cuts: dict[Part, Cuts] = {}

    def refuse_named(self, part: Part, origins: Collection[str], refusal: Refused) -> bool:
        """Refuse the nodes of those names. False if the partition has none of them."""
        with blame(part.target.plugin.package, "naming the nodes at fault"):
            names = _origins(origins)
        named = [each for c in part.claims for each in c.parts if _names(each) & names]
        self.refused |= dict.fromkeys(named, refusal)
        return bool(named)

    def vetoes(self) -> dict[tuple[str, str], Refused]:
        """The nodes that have a refused claim, or share one, by their name and the backend's."""
        refused = self.refused
        blamed = [(claim.root, claim) for claim in refused]
        for region in self._region.walk() if refused else ():
            claims = [claim for part in region.parts for claim in part.claims]
            blamed += [
                pair for pair in pieces_in_use(region.decomposed, claims) if pair[1] in refused
            ]
        return {(node.origin.name, claim.backend): refused[claim] for node, claim in blamed}

    def review(self, part: Part) -> None:
        """Ask the partition's backend, if it has the hook."""
        target, package = part.target, part.target.plugin.package
        hook = target.plugin.hook.offramp_review_partition
        # The conformance kit's samples are single ops, which a review might find too small.
        if not hook.get_hookimpls() or target.whole_graph:
            return
        graph = link(part.claims, part.outputs, target)
        with blame(package, "reviewing a partition"):
            try:
                review = hook(graph=graph, options=target.options)
            except EngineError as error:
                if not error.origins:
                    raise
                review = Review(str(error), refuse=error.origins)
            if review is None:
                return
            if not isinstance(review, Review):
                raise TypeError(f"the hook must return a Review or None, not {review!r}")
            if not isinstance(review.reason, str):
                raise TypeError(f"a Review's reason must be a string, not {review.reason!r}")
            if review.refuse is None and review.split_before is None:
                raise TypeError("a Review needs refuse= or split_before=; None accepts a partition")
            refuse, split = _origins(review.refuse), _origins(review.split_before)
        names = [set().union(*map(_names, claim.parts)) for claim in part.claims]
        if unknown := (refuse | split).difference(*names):
            raise PluginError(
                f"{package}: its Review names {', '.join(sorted(map(repr, unknown)))}, "
                "but it may name only the `origin` of an operation in the partition"
            )
        if self.refuse_named(part, refuse, Refused(review.reason)) or not split:
            return
        starts = {next(i for i, own in enumerate(names) if name in own) for name in split} - {0}
        if not starts and len(names) > 1:
            others = (
                i for i, claim in enumerate(part.claims) if claim.root is not part.claims[0].root
            )
            starts = {next(others, len(names) // 2)}
        if starts:
            self.cuts[part] = Cuts(sorted(starts), review.reason)
        else:
            self.refused[part.claims[0]] = Refused(review.reason)


def _origins(given: Collection[str] | None) -> set[str]:
    if isinstance(given, str):
        raise TypeError("give a list of origins, not one string")
    origins: list[object] = [] if given is None else list(given)
    if wrong := [type(origin).__name__ for origin in origins if not isinstance(origin, str)]:
        raise TypeError(f"name each node by the string `op.origin`, not by type {wrong[0]}")
    return set(map(str, origins))


def _names(claim: Claim) -> set[str]:
    return {o.name for o in (claim.node.origin, claim.root.origin, *claim.root.absorbed)}
