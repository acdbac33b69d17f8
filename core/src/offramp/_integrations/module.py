"""A program as an `nn.Module`."""

from collections.abc import Callable
from typing import Any

import torch


class ProgramModule(torch.nn.Module):
    """Runs `program`. It has no parameters, and no gradient flows through it."""

    def __init__(self, program: Callable[..., Any]) -> None:
        super().__init__()
        self.program = program
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.program(*args, **kwargs)
