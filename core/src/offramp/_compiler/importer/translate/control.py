"""Maps PyTorch's control flow operators to the three kinds that programs have."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from offramp._errors import OfframpError


@dataclass(frozen=True)
class Flow:
    """Each body takes `changing`, then `fixed`. See `Control` for the kinds and the counts."""

    kind: str
    bodies: tuple[fx.GraphModule, ...]
    fixed: tuple[Any, ...]
    predicate: tuple[Any, ...] = ()
    changing: tuple[Any, ...] = ()
    carried: int = 0
    count: int = 0


def flow_of(name: str, args: tuple[Any, ...]) -> Flow:
    if name == "cond":
        predicate, if_true, if_false, operands = args
        return Flow("cond", (if_true, if_false), operands, predicate=(predicate,))
    if name == "while_loop":
        condition, body, carried, others = args
        return Flow("while_loop", (condition, body), others, changing=carried)
    if name == "map_impl":
        body, mapped, others = args
        return Flow("map", (body,), others, changing=mapped, count=len(mapped))
    if name == "scan":
        body, carried, mapped, others = args
        changing = (*carried, *mapped)
        return Flow(
            "map", (body,), others, changing=changing, carried=len(carried), count=len(mapped)
        )
    raise OfframpError(
        "of the higher-order operators, programs have cond, while_loop, map and scan; write this "
        "one with those, or wrap it in a custom op"
    )


def wrapped_call(name: str, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]] | None:
    """The graph and the operands of a wrapper that changes nothing in inference."""
    if name == "wrap_with_set_grad_enabled":
        return args[1], args[2:]
    if name == "wrap_with_autocast":  # One that is enabled has been retraced away.
        return args[4], args[5:]
    if name == "invoke_subgraph":
        return args[0], args[2:]
    if name in ("hints_wrapper", "strict_mode"):
        return args[0], args[1]
    if name in ("wrap", "tag_activation_checkpoint"):
        return args[0], args[1:]
    return None
