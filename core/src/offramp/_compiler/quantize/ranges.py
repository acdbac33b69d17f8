"""Chooses the range of each activation from its values on the calibration data."""

import numpy as np
import torch
from torch import Tensor

from offramp._errors import OfframpError
from offramp._ir.quantization import Quantization
from offramp._plugin.backend import Scheme

_BINS = 2048
_CANDIDATES = 24
# Deep feature maps and class scores have many channels and few positions, and a channel fires on
# particular content. Other inputs exceed the calibrated range, where clipping costs the most.
_DEEP_CHANNELS, _POSITIONS_PER_CHANNEL, _HEADROOM = 128, 8, 1.5
# Additive masks are -10,000 or lower, and the scores that they are added to are small.
_MASKED, _MASK_TO_SCORE = -9e3, 100


def per_tensor(scale: float, zero_point: int, dtype: str, rank: int) -> Quantization:
    return Quantization(
        scale=np.full((1,) * rank, scale, np.float32),
        zero_point=np.full((1,) * rank, zero_point, np.int32),
        bits=np.iinfo(dtype).bits,
    )


def covering(low: float, high: float, scheme: Scheme, rank: int) -> Quantization:
    """The finest qparams of the scheme that hold `low`, `high` and zero."""
    dtype, low, high = str(scheme.activations), min(low, 0), max(high, 0)
    limits = np.iinfo(dtype)
    steps = limits.max - limits.min
    if scheme.symmetric_activations:
        scale = max(max(-low, high) / (steps // 2), 1e-9)
        return per_tensor(scale, limits.max - steps // 2, dtype, rank)
    scale = max((high - low) / steps, 1e-9)
    return per_tensor(scale, min(limits.min + round(-low / scale), limits.max), dtype, rank)


def real_range(qparams: Quantization, scheme: Scheme) -> tuple[float, float]:
    """The inverse of `covering`."""
    limits = np.iinfo(str(scheme.activations))
    scale, zero_point = qparams.scale.item(), qparams.zero_point.item()
    high = scale * (limits.max - zero_point)
    return -high if scheme.symmetric_activations else scale * (limits.min - zero_point), high


def is_mask(low: float, high: float) -> bool:
    """Whether no scale suits values with these limits: they are masked, or not finite."""
    is_masked = low <= _MASKED and -low > _MASK_TO_SCORE * high
    return is_masked or not np.isfinite([low, high]).all()


class Observer:
    """A histogram of one activation, in memory that does not grow with the data.

    One that `may_stay_float` does so, with `stays_float` set, if it turns out to be masked.
    """

    def __init__(self, name: str, may_stay_float: bool = False) -> None:
        self._name, self._may_stay_float, self.stays_float = name, may_stay_float, False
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
        if self._may_stay_float and is_mask(low, high):
            self.stays_float = True
            return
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

    def quantization(self, scheme: Scheme, rank: int) -> Quantization:
        """The qparams with the least squared error, which may clip outliers, or with headroom."""
        limits = np.iinfo(str(scheme.activations))
        steps = limits.max - limits.min
        shares = torch.logspace(0, -0.75, _CANDIDATES, dtype=torch.float64)
        ranges = torch.cartesian_prod(
            self._low * shares if self._low else shares[:1] * 0, self._high * shares
        )
        if scheme.symmetric_activations:
            ranges = max(-self._low, self._high) * torch.stack([-shares, shares], 1)
        centres = self._centres()
        clipped = (centres.clamp(ranges[:, :1], ranges[:, 1:]) - centres).square() @ self._counts
        # Zeros are exact at any scale, and after a ReLU they are the majority.
        rounded = self._counts.sum() - self._counts[centres.abs().argmin()]
        errors = clipped + rounded * ((ranges[:, 1] - ranges[:, 0]) / steps).square() / 12
        low, high = ranges[errors.argmin()].tolist()
        if self._is_deep and not self._is_bounded:
            low, high = _HEADROOM * self._low, _HEADROOM * self._high
        return covering(low, high, scheme, rank)
