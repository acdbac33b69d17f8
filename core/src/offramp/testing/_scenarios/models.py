"""Small whole models, where the layers meet as they do in real ones."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offramp.testing._grids.base import Samples, weight, x
from offramp.testing._scenarios.base import calls
from offramp.testing._scenarios.calls import KVCache, Recurrent


class ConvNet(nn.Module):
    """A stem, an inverted residual block and a classifier, as in MobileNet."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(16, 32, 1),
            nn.ReLU6(),
            nn.Conv2d(32, 32, 3, padding=1, groups=32),
            nn.ReLU6(),
            nn.Conv2d(32, 16, 1),
        )
        self.head = nn.Linear(16, 10)

    def forward(self, image: Tensor) -> Tensor:
        features = self.stem(image)
        features = F.max_pool2d(features + self.block(features), 2)
        logits: Tensor = self.head(features.mean((2, 3)))
        return logits


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, 2, 1)
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        skip = self.down(image).relu()
        return torch.sigmoid(self.head(torch.cat([skip, self.up(self.middle(skip).relu())], 1)))


class Transformer(nn.Module):
    """One pre-norm block."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.mlp = nn.Sequential(
            nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.norm(hidden)).unflatten(-1, (12, 16)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, 1))
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = hidden + self.mlp(hidden)
        return result


def minimal() -> Samples:
    """An engine that runs neither of these has not started."""
    yield calls(torch.add, (x(2, 4), x(2, 4)))
    yield calls(F.linear, (x(2, 4), weight(3, 4)))


def whole() -> Samples:
    for model in (ConvNet(), UNet()):
        yield calls(model, x(1, 3, 32, 32), x(1, 3, 32, 32))
    yield calls(Transformer(), x(1, 12, 64), x(1, 12, 64))


def saved() -> Samples:
    """Weights, dynamic sizes and state, each through a file."""
    yield calls(ConvNet(), x(1, 3, 32, 32), x(1, 3, 32, 32))
    yield calls(Transformer(), *(x(1, n, 64) for n in (12, 20, 5)))
    yield calls(Recurrent(), *(x(2, 4) for _ in range(3)))
    yield calls(KVCache(), *((x(1, 2, 1, 4) / 2, torch.tensor([n])) for n in range(3)))


MODELS: dict[str, Callable[[], Samples]] = {"minimal": minimal, "whole": whole, "saved": saved}
