"""Calibrated Winograd: lossy convolution of 8-bit integers, whose factors stay in 8 bits.

The exact 16-bit transform of the input is requantized with a step and a zero point for each
position of the tile, and that of the weights with a step for each position and output channel.
Their integer sums are the same on every CPU. The output transform is in float32.

    ranges = input_ranges(workload, x, zero_point, tile)     # (rows, columns, 2): lowest, highest
    ranges = widest([ranges, more_ranges])                   # over several batches
    calibration = Calibration(tile, ranges, zero_point)
    kernels = CalibratedConvolution(workload, IntegerWeights(w, w_zero_point), target, calibration)
    sums = simulate(workload, x, weights, calibration)       # what the kernels give, in float64

`x` is NHWC, `tile` is 2 or 4, and `zero_point` is a NumPy scalar of the input's type. The ranges
are those of `x - zero_point`, and hold for any batch, image size and CPU. A workload that Winograd
cannot serve raises `UnservedError`. `CalibratedConvolution` is used as `IntegerConvolution` is
(`packed`, `size_class`, `offset`, `steps`, `stages`), but its sums are not whole numbers: store
them as float32, or through an epilogue that quantizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faltung.cpu import memory
from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.convolution.integer import IntegerConvolution, IntegerWeights
from faltung.cpu.convolution.winograd import Winograd, tilings_of
from faltung.cpu.jit.target import Target, host
from faltung.cpu.kernels.epilogue import Offset
from faltung.cpu.kernels.transforms import Tiling
from faltung.cpu.kernels.winograd import Quantizer
from faltung.cpu.views import View
from faltung.regions import ceil_div, round_up
from faltung.schedule.integer import LARGEST_INPUT, choose_calibrated
from faltung.winograd import Program
from faltung.workload import Workload

Array = NDArray[Any]
Tilings = tuple[Tiling, ...]
_ONE = 2**16  # as a multiplier


class Calibration(NamedTuple):
    """A tile, the lowest and highest transformed input at each position, and the zero point."""

    tile: int
    ranges: Array
    zero_point: np.integer[Any]


def _tilings(workload: Workload, tile: int) -> Tilings:
    schedule = choose_calibrated(workload, tile, describe_cpu(host())).schedule
    return tilings_of(workload, schedule, "integer")


def _matrix(programs: Iterable[Program]) -> Array:
    """The transforms down and across as one matrix. It is whole, so float32 products are exact."""
    down, across = (np.array(p.exact(list(np.eye(p.inputs, dtype=object)))) for p in programs)
    return np.kron(down, across).astype(np.float32)


def _taps(tiling: Tiling, count: int, step: int, spacing: int = 1) -> Array:
    """`[i][piece]`: `count` places that lie `step` apart, from each piece's first tap on."""
    firsts = tiling.pieces.first_tap(np.arange(tiling.pieces.total))
    return np.add.outer(np.arange(count) * step, firsts * spacing)


def _corners(tiling: Tiling, outputs: int) -> Array:
    """The first output of each tile along an axis."""
    return np.flatnonzero(np.arange(outputs) % tiling.period < tiling.pieces.output_step)


def _transformed(workload: Workload, tilings: Tilings, image: Array, zero_point: int) -> Array:
    """An image's transformed tiles, as `[position][row][column][piece][piece][channel]`."""
    axes, places = (workload.height, workload.width), []
    for axis, tiling in zip(axes, tilings, strict=True):
        taps = _taps(tiling, tiling.transform.size, tiling.pieces.input_step, axis.dilation)
        at = taps[:, None] + _corners(tiling, axis.output)[:, None] * axis.stride - axis.before
        # Pixels past the last window count as padding, which is the row or column added below.
        inside = (at >= 0) & (at < min(axis.size, axis.window(0, axis.output)[1]))
        places.append(np.where(inside, at, -1))
    pixels = np.pad(image.astype(np.float32) - zero_point, [(0, 1), (0, 1), (0, 0)])
    tiles = pixels[places[0][:, None, :, None, :, None], places[1][:, None, :, None, :]]
    tiles = tiles.reshape(-1, *tiles.shape[2:])
    return np.tensordot(_matrix(t.algorithm.input for t in tilings), tiles, 1)


def input_ranges(
    workload: Workload, x: Array, zero_point: int | np.integer[Any], tile: int, clip: float = 0.0
) -> Array:
    """`[row][column]` of a tile: its lowest and highest transformed input, with zero between.

    `clip` is the share of each image's values that may lie beyond either end.
    """
    tilings = _tilings(workload, tile)
    shape = tuple(tiling.transform.size for tiling in tilings)
    found = [np.zeros((*shape, 2))]
    for image in x:
        values = _transformed(workload, tilings, image, int(zero_point)).reshape(*shape, -1)
        ends = np.quantile(values, [clip, 1 - clip], 2) if clip else [values.min(2), values.max(2)]
        found.append(np.stack(list(ends), axis=-1))
    return widest(found)


def widest(ranges: Iterable[Array]) -> Array:
    """The narrowest ranges that hold all those given."""
    every = np.stack(list(ranges))
    return np.stack([every[..., 0].min(axis=0), every[..., 1].max(axis=0)], axis=-1)


class _Levels(NamedTuple):
    """By position, an input `v` has the level `(v - origin) * multiplier >> 16`, from 0 to 255.

    Kernels transform bytes less 128, and so see `v - drift`.
    """

    origin: Array
    multiplier: Array
    zero_point: Array
    drift: Array

    @staticmethod
    def of(calibration: Calibration, tilings: Tilings) -> _Levels:
        ranges = np.asarray(calibration.ranges, np.float64)
        shape = *(tiling.transform.size for tiling in tilings), 2
        if ranges.shape != shape:
            raise ValueError(f"calibrated ranges must have shape {shape}, not {ranges.shape}")
        if not np.isfinite(ranges).all() or (ranges[..., 0] > ranges[..., 1]).any():
            raise ValueError("each calibrated range must be finite, with its lowest value first")
        matrix, zero = _matrix(t.algorithm.input for t in tilings), calibration.zero_point
        drift = (LARGEST_INPUT - (int(zero) - np.iinfo(zero.dtype).min)) * matrix.sum(axis=1)
        # Ranges within what bytes can reach keep the kernels' arithmetic in 16 bits.
        reach = LARGEST_INPUT * np.abs(matrix).sum(axis=1)
        low = np.clip(ranges[..., 0].ravel(), drift - reach, 0)
        high = np.clip(ranges[..., 1].ravel(), 0, drift + reach)
        multiplier = np.minimum(_ONE * 255 // np.maximum(high - low, 1), _ONE - 1)
        zero_point = np.rint(-low * multiplier / _ONE)
        origin = -np.rint((zero_point + 0.5) * _ONE / multiplier)  # zero is amid its level
        return _Levels(*(a.astype(np.int64) for a in (origin, multiplier, zero_point, drift)))


def _quantized_weights(
    weights: IntegerWeights, tilings: Tilings, levels: _Levels
) -> tuple[Array, Array]:
    """Transformed weights as `[position][output][piece][input]`, and what products are worth."""
    w = weights.centred()
    filled = [(0, max(t.pieces.kernel - w.shape[i], 0)) for i, t in enumerate(tilings, 1)]
    rows, columns = (_taps(t, t.transform.r, t.pieces.tap_step) for t in tilings)
    taps = np.pad(w, [(0, 0), *filled, (0, 0)])[:, rows[:, None, :, None], columns[:, None, :]]
    taps = taps.reshape(len(w), len(rows) * len(columns), -1).astype(np.float32)
    exact: Array = _matrix(tiling.algorithm.weight for tiling in tilings) @ taps
    step = np.maximum(np.maximum(exact.max(axis=2), -exact.min(axis=2)) / np.float32(127), 1)
    exact /= step[..., None]
    rounded = np.rint(exact, out=exact).astype(np.int8).reshape(*step.shape, -1, w.shape[3])
    gain = math.prod(tiling.algorithm.scale for tiling in tilings)
    return rounded.swapaxes(0, 1), step.T * (_ONE / gain / levels.multiplier[:, None])


def simulate(
    workload: Workload, x: Array, weights: IntegerWeights, calibration: Calibration
) -> NDArray[np.float64]:
    """The sums of `CalibratedConvolution` without a bias, but for the rounding of float32."""
    down, across = tilings = _tilings(workload, calibration.tile)
    levels, groups = _Levels.of(calibration, tilings), workload.groups
    w, scales = _quantized_weights(weights, tilings, levels)
    w = (w * scales[..., None, None]).reshape(len(w), groups, workload.group_outputs, -1)
    origin, multiplier, zero_point = (a.reshape(-1, 1, 1, 1) for a in levels[:3])
    _, height, width, channels = workload.output_shape
    rows, columns = (
        np.add.outer(np.arange(t.transform.m) * t.pieces.output_step, _corners(t, outputs))
        for t, outputs in ((down, height), (across, width))
    )
    y = np.empty((len(x), rows.max() + 1, columns.max() + 1, channels))
    for image, result in zip(x, y, strict=True):
        v = _transformed(workload, tilings, image, int(calibration.zero_point))
        v = v.reshape(len(v), v.shape[1] * v.shape[2], -1, groups, workload.group_inputs)
        v = np.moveaxis(v, 3, 1).reshape(len(v), groups, v.shape[1], -1).astype(np.int64)
        v = np.clip((v - origin) * multiplier >> 16, 0, 255) - zero_point
        products = (v @ w.swapaxes(2, 3)).swapaxes(1, 2)
        sums = np.tensordot(_matrix(t.algorithm.output for t in tilings), products, 1)
        places = rows[:, None, :, None], columns[:, None, :]
        result[places] = sums.reshape(*np.broadcast(*places).shape, channels)
    return y[:, :height, :width]


class _Calibrated(Winograd):
    """The packed weights end with the kernel's offsets, scales and levels."""

    @property
    def packed_count(self) -> int:
        words = self._positions * (2 * self.panels * self.width + 2)
        return super().packed_count + words * self.schedule.tile.fold

    def _quantizer(self, packed: View) -> Quantizer:
        start = (packed.offset + super().packed_count) // self.schedule.tile.fold
        tables, channels = [], self.panels * self.width
        for count, dtype in (channels, np.int32), (channels, np.float32), (2, np.int32):
            shape, strides = (1, 1, self._positions, count), (0, 0, count, 1)
            tables.append(View(packed.storage, shape, strides, np.dtype(dtype), start))
            start += self._positions * count
        return Quantizer._make((tables[2], *tables[:2]))

    def _in_panels(self, values: Array) -> Array:
        """`[position][output]...` as `[position][panel][channel]...`, filled up with zeros."""
        positions, _, *rest = values.shape
        groups, outputs = self.workload.groups, self.workload.group_outputs
        filled = np.zeros((positions, groups, round_up(outputs, self.width), *rest), values.dtype)
        filled[:, :, :outputs] = values.reshape(positions, groups, outputs, *rest)
        return filled.reshape(positions, self.panels, self.width, *rest)

    def packed(self, weights: IntegerWeights, levels: _Levels, shift: int) -> Array:
        """Weights and tables, for products that take `shift` off each level."""
        w, scales = _quantized_weights(weights, self._tilings, levels)
        offsets = (shift - levels.zero_point[:, None]) * w.sum(axis=(2, 3), dtype=np.int64)
        fold, inputs = self.schedule.tile.fold, self.workload.group_inputs
        folds = np.zeros((*w.shape[:3], ceil_div(inputs, fold)), np.int32)
        folds.view(self.dtype)[..., :inputs] = w
        panels = self._in_panels(folds.reshape(*w.shape[:2], -1)).swapaxes(2, 3)
        words = memory.pages(self.packed_count * self.dtype.itemsize).view(np.int32)
        start = len(w) * self._position_stride // fold
        words[:start].reshape(len(w), -1)[:, : panels[0].size] = panels.reshape(len(w), -1)
        pairs = np.stack([levels.origin - levels.drift, levels.multiplier], axis=1)
        for table in (
            self._in_panels(offsets.astype(np.int32)),
            self._in_panels(scales.astype(np.float32)),
            pairs.repeat(2, axis=1).astype(np.int16),
        ):
            words[start : start + table.nbytes // 4] = table.ravel().view(np.int32)
            start += table.nbytes // 4
        return words.view(self.dtype)


class CalibratedConvolution(IntegerConvolution):
    """From uint8 or int8 inputs to float32 estimates of their integer sums."""

    algorithm: _Calibrated

    def __init__(
        self, workload: Workload, weights: IntegerWeights, target: Target, calibration: Calibration
    ) -> None:
        choice = choose_calibrated(workload, calibration.tile, describe_cpu(target))
        super().__init__(workload, weights, target, choice)
        self._levels = _Levels.of(calibration, tilings_of(workload, choice.schedule, "integer"))
        self.algorithm = _Calibrated(workload, choice.schedule, self.algorithm.dtype, target)
        self.packed_bytes = self.algorithm.packed_count * self.algorithm.dtype.itemsize
        self.size_class = self.size_class, np.stack(self._levels).tobytes()

    def __str__(self) -> str:
        return f"calibrated {super().__str__()}"

    def packed(self, threads: int) -> View:
        """The packed weights, which serve all convolutions of the same `size_class`."""
        signed = self.algorithm.schedule.tile.fold == 4 and not self._target.is_x86
        packed = self.algorithm.packed(self._integers, self._levels, LARGEST_INPUT * signed)
        return View.of(packed[None, None, None])

    def offset(self, zero_point: View, bias: Array | None = None) -> Offset[View]:
        """The epilogue's offset, for the calibration's zero point and an int32 bias."""
        zeros = np.zeros((1, 1, 1, self.workload.out_channels), np.int32)
        base = zeros if bias is None else zeros + bias.astype(np.int32)
        return Offset(View.of(base), View.of(zeros), zero_point)
