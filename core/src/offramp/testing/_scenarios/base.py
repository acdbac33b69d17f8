"""Makes samples that are called several times."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from offramp.testing._sample import Sample


def calls(function: Callable[..., Any], *arguments: Any, may_raise: bool = False) -> Sample:
    """One call for each of `arguments`, which are tuples or single tensors.

    The model is exported on the first, so put awkward values into the others. Only inputs may
    differ between them. An axis whose size differs is dynamic.
    """
    first, *later = (given if isinstance(given, tuple) else (given,) for given in arguments)
    return Sample(function, first, later=tuple(later), may_raise=may_raise)


def put(tensor: Tensor, index: Any, value: float) -> Tensor:
    tensor = tensor.clone()
    tensor[index] = value
    return tensor
