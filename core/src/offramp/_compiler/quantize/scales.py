"""Chooses equalization's scales: from calibration data, or else from the gains of the norms."""

import numpy as np
import torch
from torch import Tensor

from offramp._compiler.quantize.equalize import STEPS_PER_OCTAVE, Group, gain_of, scales_of
from offramp._compiler.quantize.layers import Views, by_group
from offramp._ir.values import Array
from offramp._runtime.tensors import to_tensor

# Channels that are within this factor of each other have no outlier, and are left alone.
_EVEN = 2.0
_MAX_OCTAVES = 6
SAMPLED_ROWS = 256
# A layer's input is divided only if that brings its error below this share of what it was.
_MAX_ERROR_RATIO = 0.9


class ChannelStatistics:
    """The mean and the relative size of each channel of one activation.

    The size is a norm of order `power`. `sample` gets up to `sampled` rows of each call.
    """

    def __init__(self, axis: int, power: int = 2, sampled: int = 0) -> None:
        self._axis, self._power, self._sampled, self.count = axis, power, sampled, 0
        self.total = self._powers = torch.zeros(())
        self.sample: list[Tensor] = []

    def rows(self, x: Tensor) -> Tensor:
        return x.movedim(self._axis, -1).reshape(-1, x.shape[self._axis])

    def observe(self, x: Tensor) -> None:
        rows = self.rows(x).nan_to_num(0, 0, 0)
        if len(rows):
            self.count += len(rows)
            self.total = self.total + rows.sum(0)
            # Every row counts alike: a language model's first token can dwarf all the others.
            squares = torch.nn.functional.normalize(rows).square_()
            self._powers = self._powers + squares.pow_(self._power // 2).sum(0)
            if self._sampled:
                self.sample.append(_evenly_spaced(rows, self._sampled).bfloat16())

    @property
    def size(self) -> Tensor:
        return self._powers.pow(1 / self._power)


def from_statistics(group: Group, seen: list[ChannelStatistics], per_tensor: bool) -> Array | None:
    """Splits each channel's magnitude between the activations and the weights that read them."""
    sizes = [each.size.numpy() for each in seen if each.count]
    sizes = [size / size.max() for size in sizes if 0 < size.max() < np.inf]
    if not sizes:
        return None
    activations = np.max(sizes, 0)
    if per_tensor:
        # A weight with one scale needs even rows and columns, as an activation needs even channels.
        rows = [np.abs(w.value.data).reshape(group.channels, -1).max(1) for w in group.producers]
        columns = [
            np.abs(by_group(w.value.data, group.channels)).max((1, 3)).ravel()
            for w in group.consumers
        ]
        sources = _floored(np.max([activations, *map(_relative, rows)], 0))
        readers = np.max(list(map(_relative, columns)), 0) + 1 / 127
        return _exponents(np.sqrt(sources / readers), 1)
    weights = np.sqrt(sum(_column_squares(w.value.data, group.channels) for w in group.consumers))
    return _exponents(np.sqrt(_floored(activations) / _floored(weights)), 1)


def lowers_error(group: Group, seen: list[ChannelStatistics], exponents: Array | None) -> bool:
    """Whether the scales lower each layer's error enough, with dynamic int8 inputs."""
    if exponents is None:
        return False
    sample = torch.cat([rows for each in seen for rows in each.sample])
    rows = _evenly_spaced(sample, SAMPLED_ROWS).float()

    def error(weight: Tensor, scales: Tensor) -> float:
        x, w = rows / scales, weight * scales
        x_step = (x.amax(1, True).clamp(min=0) - x.amin(1, True).clamp(max=0)) / 255
        w_step = w.abs().amax(1, True) / 127
        return float((_rounded(x, x_step) @ _rounded(w, w_step).T - x @ w.T).norm())

    scales = torch.from_numpy(scales_of(exponents))
    weights = (to_tensor(w.value.data, "float32") for w in group.consumers)
    return all(error(w, scales) < _MAX_ERROR_RATIO * error(w, torch.ones(())) for w in weights)


def from_gains(group: Group, views: Views) -> Array | None:
    """A normalized channel has about unit size, so its gain and bias say how large it will be."""
    if group.producers or not group.gains:
        return None
    vectors = [value.data.reshape(-1) for node in group.gains for value in gain_of(views[node])]
    size = np.sqrt(np.square(vectors, dtype=np.float64).sum(0))
    # A small gain often belongs to a channel that is huge before it, so none is scaled up.
    size = np.maximum(size, np.median(size)) + 1e-30
    # Powers of two leave every float result exactly as it was.
    return _exponents(size**0.75, STEPS_PER_OCTAVE)


def _evenly_spaced(rows: Tensor, at_most: int) -> Tensor:
    return rows[:: -(-len(rows) // at_most)]


def _rounded(x: Tensor, step: Tensor) -> Tensor:
    return (x / step.clamp(min=1e-30)).round() * step


def _relative(size: Array) -> Array:
    relative: Array = size / (size.max() + 1e-30)
    return relative


def _floored(size: Array) -> Array:
    """A channel that looks dead may not be so on other inputs."""
    floored: Array = size + 0.1 * size.mean() + 1e-30
    return floored


def _column_squares(weight: Array, channels: int) -> Array:
    """Each input channel's mean share of a row. Rows have their own scales, so all count alike."""
    grouped = by_group(weight, channels)
    squares = np.square(grouped[:, :: -(-grouped.shape[1] // SAMPLED_ROWS)], dtype=np.float64)
    shares: Array = (squares / (squares.sum((2, 3), keepdims=True) + 1e-30)).mean((1, 3)).ravel()
    return shares


def _exponents(scales: Array, step: int) -> Array | None:
    if not np.isfinite(scales).all() or scales.max() < _EVEN * scales.min():
        return None
    octaves = np.log2(scales / np.median(scales)).clip(-_MAX_OCTAVES, _MAX_OCTAVES)
    exponents: Array = (np.rint(octaves * STEPS_PER_OCTAVE / step) * step).astype(np.int8)
    return exponents
