"""Runs neighbouring layers a band of rows at a time, so that what lies between them stays in cache.

A band is only a partition: each output is computed as it would be by its layer alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.cpu import machine, windows
from faltung.cpu.convolution import Convolution
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Stage, Step
from faltung.cpu.views import View
from faltung.graph.primitives import Pool
from faltung.regions import Ranges, Regions, ceil_div, round_up, split
from faltung.workload import Axis

# What a vector of a tensor costs on its way out to the last cache and back (Zen 5).
_SPILL_CYCLES = 8
_LEAST_ROWS = 4


class ConvLayer(NamedTuple):
    """A convolution with its weights, its epilogue and its output's type."""

    convolution: Convolution
    w: View
    packed: View
    epilogue: Epilogue[View]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The output's shape."""
        return self.convolution.workload.output_shape

    @property
    def axes(self) -> tuple[Axis, Axis]:
        """The window down and across."""
        return self.convolution.workload.height, self.convolution.workload.width

    def stages(self, regions: Regions, x: View, y: View) -> list[Stage]:
        """The stages that compute some regions."""
        return self.convolution.stages(regions, x, self.w, self.packed, y, self.epilogue)


class PoolLayer(NamedTuple):
    """A pooling with its output's shape, its epilogue and its output's type."""

    pool: Pool
    shape: tuple[int, ...]
    epilogue: Epilogue[View]
    dtype: np.dtype[Any]

    @property
    def axes(self) -> tuple[Axis, Axis]:
        """The window down and across."""
        return self.pool.height, self.pool.width

    def stages(self, regions: Regions, x: View, y: View) -> list[Stage]:
        """The stages that compute some regions."""
        return windows.pool_stages(self.pool, regions, x, y, self.epilogue)


def _band_pixels(channels: int, itemsize: int) -> int:
    return max(machine.caches().l2 * 3 // 8 // (channels * itemsize), 1)


def _spills(producer: Convolution, threads: int) -> bool:
    """Whether a layer's output is too large to wait in the threads' own caches."""
    size = math.prod(producer.workload.output_shape) * producer.algorithm.dtype.itemsize
    return size >= threads * machine.caches().l2 // 2


def pays(producer: Convolution, height: Axis, threads: int) -> bool:
    """Whether a layer's output is better made anew for each band of the next one's window."""
    workload, itemsize = producer.workload, producer.algorithm.dtype.itemsize
    if producer.algorithm.period != (1, 1) or not _spills(producer, threads):
        return False
    rows = max(_band_pixels(workload.out_channels, itemsize) // workload.width.output, _LEAST_ROWS)
    repeated = max(height.span - height.stride, 0) / rows
    return repeated * workload.taps * workload.group_inputs / 2 < _SPILL_CYCLES


def by_bands(layers: Sequence[ConvLayer | PoolLayer], x: View, y: View, threads: int) -> Step:
    """Each item is a band of the last layer, with the rows of the others that it needs."""
    images, rows, columns, _ = shape = y.shape
    # The widest of the tensors in between, in pixels of the result.
    widest = max(math.prod(layer.shape[1:]) for layer in layers[:-1]) // (rows * columns)
    capacity = _band_pixels(max(widest, 1), layers[0].dtype.itemsize)
    column_parts = ceil_div(columns * min(rows, _LEAST_ROWS), capacity)
    row_parts = ceil_div(rows * ceil_div(columns, column_parts), capacity)
    row_parts = round_up(row_parts, threads // math.gcd(threads, images * column_parts))
    boxes = [Regions(*map(split, shape, (images, row_parts, column_parts, 1)))]
    for layer, previous in zip(layers[:0:-1], layers[-2::-1], strict=True):
        boxes.append(boxes[-1].windows(*layer.axes)._replace(channels=[(0, previous.shape[3])]))
    stages = []
    for layer, regions in zip(layers, reversed(boxes), strict=True):
        result = y if regions is boxes[0] else View.private(regions, layer.shape, layer.dtype)
        stages += layer.stages(regions, x, result)
        x = result
    return Step(stages)


def tiles_exactly(height: Axis, width: Axis) -> bool:
    """Whether small windows lie side by side from the first pixel on."""
    return all(
        axis.span == axis.stride <= 4 and axis.before == 0 and axis.after < axis.stride
        for axis in (height, width)
    )


def can_follow(first: Convolution, second: Convolution, threads: int) -> bool:
    """Whether a 1x1 convolution should take each of another's items while that is in cache."""
    workload = second.workload
    if workload.taps > 1 or not tiles_exactly(workload.height, workload.width):
        return False
    if workload.output_shape[:3] != workload.input_shape[:3] or not _spills(first, threads):
        return False
    small = second.packed_bytes <= machine.caches().l2 // 8
    return small and len(first.algorithm.regions(threads).channels) == 1


def item_by_item(
    first: ConvLayer,
    second: ConvLayer | PoolLayer,
    x: View,
    between: View | None,
    y: View,
    threads: int,
) -> Step:
    """The second layer, which tiles exactly, takes each of the first one's own items.

    The first one's output is stored only if `between` is given.
    """
    height, width = second.axes
    regions = first.convolution.algorithm.regions(threads, (height.stride, width.stride))

    def scaled(ranges: Ranges, axis: Axis) -> Ranges:
        return [
            (start // axis.stride, min(ceil_div(stop, axis.stride), axis.output))
            for start, stop in ranges
        ]

    channels = regions.channels if isinstance(second, PoolLayer) else [(0, y.shape[3])]
    boxes = Regions(
        regions.images, scaled(regions.rows, height), scaled(regions.columns, width), channels
    )
    between = between or View.private(regions, first.shape, first.dtype)
    return Step([*first.stages(regions, x, between), *second.stages(boxes, between, y)])
