"""Chooses the range of each activation from its values on the calibration data."""

import numpy as np
import torch
from torch import Tensor

from offramp._errors import OfframpError
from offramp._ir.quantization import Quantization

_BINS = 2048
_CANDIDATES = 24
# Deep feature maps and class scores have many channels and few positions, and a channel fires on
# particular content. Other inputs exceed the calibrated range, where clipping costs the most.
_DEEP_CHANNELS, _POSITIONS_PER_CHANNEL, _HEADROOM = 128, 8, 1.5


def per_tensor(scale: float, zero_point: int, dtype: str, rank: int) -> Quantization:
    return Quantization(
        scale=np.full((1,) * rank, scale, np.float32),
        zero_point=np.full((1,) * rank, zero_point, np.int32),
        bits=np.iinfo(dtype).bits,
    )


class Observer:
    """A histogram of one activation, in memory that does not grow with the data."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._low = self._high = 0.0
        self._is_deep = self._is_bounded = False
        self._counts = torch.zeros(_BINS, dtype=torch.float64)

    def _centres(self) -> Tensor:
        edges = torch.linspace(self._low, self._high, _BINS + 1, dtype=torch.float64)
        return (edges[:-1] + edges[1:]) / 2

    def observe(self, x: Tensor) -> None:
        if not x.numel():
            return
        low, high = map(float, x.aminmax())
        if not np.isfinite([low, high]).all():
            raise OfframpError(
                f"calibration gives NaN or infinity at {self._name}: "
                "check the data, or exclude that module"
            )
        if x.dim() in (2, 4) and x.shape[1] >= _DEEP_CHANNELS:
            self._is_deep = x[0, 0].numel() < _POSITIONS_PER_CHANNEL * x.shape[1]
        # Only a clamp, such as ReLU6, gives a round number as the peak.
        self._is_bounded |= high > 0 and high.is_integer()
        centres, counts = self._centres(), self._counts
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._low < self._high:
            limits = self._low, self._high
            self._counts = torch.histogram(centres, _BINS, range=limits, weight=counts).hist
            self._counts += torch.histc(x, _BINS, *limits)

    def quantization(self, dtype: str, rank: int) -> Quantization:
        """The qparams with the least squared error, which may clip outliers, or with headroom."""
        limits = np.iinfo(dtype)
        steps = limits.max - limits.min
        shares = torch.logspace(0, -0.75, _CANDIDATES, dtype=torch.float64)
        ranges = torch.cartesian_prod(
            self._low * shares if self._low else shares[:1] * 0, self._high * shares
        )
        centres = self._centres()
        clipped = (centres.clamp(ranges[:, :1], ranges[:, 1:]) - centres).square() @ self._counts
        # Zeros are exact at any scale, and after a ReLU they are the majority.
        rounded = self._counts.sum() - self._counts[centres.abs().argmin()]
        errors = clipped + rounded * ((ranges[:, 1] - ranges[:, 0]) / steps).square() / 12
        low, high = ranges[errors.argmin()].tolist()
        if self._is_deep and not self._is_bounded:
            low, high = _HEADROOM * self._low, _HEADROOM * self._high
        scale = max((high - low) / steps, 1e-9)
        zero_point = min(limits.min + round(-low / scale), limits.max)
        return per_tensor(scale, zero_point, dtype, rank)
