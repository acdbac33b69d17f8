"""Simulated `MPSGraphTensor`s: a shape, a data type, and how to compute the elements."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from offramp.sdk import Array
from offramp_mps.simulator.bridge import CONSTANTS, Constant, Methods, Object

_F = TypeVar("_F", bound=Callable[..., Any])

FLOATS = ("Float16", "Float32")
INDICES = ("Int32", "Int64")
INTEGERS = ("UInt8", "Int8", "Int16", *INDICES)
NUMBERS = (*INTEGERS, *FLOATS)
ANY = ("Bool", "BFloat16", *NUMBERS)


def require(condition: object, message: str) -> None:
    """One of MPSGraph's assertions. The bridge adds the selector to the message."""
    if not condition:
        raise ValueError(message)


def graph_method(methods: Methods, selector: str) -> Callable[[_F], _F]:
    """Register the decorated function as `MPSGraph`'s `selector` followed by `name:`."""

    def register(function: _F) -> _F:
        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            if isinstance(result, Object):
                result.fields["selector"] = selector
            return result

        methods["MPSGraph", f"{selector}name:"] = call
        return function

    return register


def producers(tensor: Object, method: str, through: tuple[str, ...] = ()) -> list[Object]:
    """The results of `method` that `tensor` is, or is made from by only the methods `through`."""
    found, seen, waiting = [], {tensor}, [tensor]
    while waiting:
        x = waiting.pop()
        if x.fields.get("selector", "").startswith(method):
            found.append(x)
        elif x.fields.get("selector", "").startswith(through):
            waiting += set(x.fields["operands"]) - seen
            seen.update(x.fields["operands"])
    return found


def kind_of(data_type: Constant) -> str:
    name = data_type.name.removeprefix("MPSDataType")
    require(name in ANY, f"{data_type.name} is not simulated")
    return name


def storage(kind: str) -> np.dtype[Any]:
    """bfloat16 is held as its bits."""
    return np.dtype("uint16" if kind == "BFloat16" else kind.lower())


def shape(tensor: Object) -> tuple[int, ...]:
    return tuple(tensor.fields["shape"])


def kind(allowed: Collection[str], *tensors: Object) -> str:
    """The one data type of these tensors."""
    kinds = {kind_of(tensor.fields["dataType"]) for tensor in tensors}
    require(len(kinds) == 1, f"operands of different types, {sorted(kinds)}")
    require(kinds <= set(allowed), f"no kernel for {min(kinds)}")
    return kinds.pop()


def check_axes(tensor: Object, axes: Sequence[int], *, minor: bool = False) -> None:
    """With `minor`, for the kernels that work only on the last four axes."""
    rank = len(shape(tensor))
    require(len(set(axes)) == len(axes) > 0 and set(axes) <= set(range(rank)), f"axes {axes}")
    require(not minor or min(axes) >= rank - 4, "this kernel supports only the last four axes")


def node(
    graph: Object,
    kind: str,
    sizes: Sequence[int],
    compute: Callable[..., Array] | None,
    *operands: Object,
) -> Object:
    """A new tensor of `graph`. Without `compute` it is a placeholder."""
    require(len(sizes) <= 16 and min(sizes, default=0) > 0, f"no tensor has shape {list(sizes)}")
    require(math.prod(sizes) < 2**31, "a tensor has more elements than INT_MAX")
    require(math.prod(sizes) * storage(kind).itemsize < 2**32, "a tensor of 4 GiB or more")
    # The graph's id, not the graph: a cycle would keep the weights alive after `close`.
    identity = graph.fields.setdefault("identity", object())
    require(all(x.fields["graph"] is identity for x in operands), "a tensor of another graph")
    graph.fields["count"] = graph.fields.get("count", 0) + 1
    return graph.mac.new(
        "MPSGraphTensor",
        shape=tuple(sizes),
        dataType=CONSTANTS[f"MPSDataType{kind}"],
        graph=identity,
        position=graph.fields["count"],
        compute=compute,
        operands=operands,
    )
