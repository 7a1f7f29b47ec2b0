"""Kernels that combine a few pixels channel by channel: pooling and resampling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.functions import VectorMath
from faltung.cpu.jit.values import Index, Value
from faltung.cpu.kernels.addresses import Source, each_pixel, each_vector
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, as_float, pixel_tensors, working_type
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.elementwise import FUNCTIONS
from faltung.workload import Axis

_MOST_UNROLLED_TAPS = 16


@dataclass(frozen=True)
class Unrolled:
    """The rows and columns of a small window, or zeros for one that is looped over."""

    rows: int
    columns: int

    @staticmethod
    def of(rows: int, columns: int) -> Unrolled:
        """Unroll a window if it is small."""
        return Unrolled(rows, columns) if rows * columns <= _MOST_UNROLLED_TAPS else Unrolled(0, 0)

    def each_tap(self, k: Builder, rows: Index, columns: Index) -> Iterator[tuple[Index, Index]]:
        """Go through the taps of the window."""
        if self.rows:
            yield from ((i, j) for i in range(self.rows) for j in range(self.columns))
        else:
            with k.loop(0, rows) as i, k.loop(0, columns) as j:
                yield i, j


def _taps_within(k: Builder, axis: Axis, first: Value, counted: Span) -> Value:
    """How many taps of a window that starts at `first` fall in a range."""
    start, stop = (
        k.minimum((k.maximum(edge - first, 0) + axis.dilation - 1) // axis.dilation, axis.kernel)
        for edge in counted
    )
    return stop - start


def pool(
    k: Builder,
    region: Region,
    *,
    source: Source,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    window: Unrolled,
    counted: tuple[Span, Span] | None,
) -> None:
    """The maximum of each window, or its average over the taps in the `counted` rows and columns.

    For a maximum, the source's `zeros` hold the lowest value.
    """
    element, height, width = working_type(y.element), source.height, source.width
    lanes = k.lanes(element)
    combine, identity = ("maximum", -math.inf) if counted is None else ("add", 0.0)
    for image, row, column in each_pixel(k, region):
        pixel = [tensor.at(image, row, column) for tensor in pixel_tensors(y, epilogue)]
        if counted is not None:
            taps = _taps_within(k, height, source.row(row, 0), counted[0])
            taps *= _taps_within(k, width, source.column(column, 0), counted[1])
            share = 1.0 / taps.to(element)
        for channel, mask in each_vector(k, region.channels, lanes):
            total = Variable(k.constant(identity, element.times(lanes)))
            for i, j in window.each_tap(k, height.kernel, width.kernel):
                x = source.pixel(image, source.row(row, i), source.column(column, j)) + channel
                total.set(
                    FUNCTIONS[combine](VectorMath(k), total.get(), as_float(x.load(lanes, mask)))
                )
            result = total.get() if counted is None else total.get() * share
            Finisher(k, epilogue, channel, mask).store(result, pixel)


class TapTables(NamedTuple):
    """`indices[0, 0, output, tap]` and the weights beside them."""

    indices: Tensor
    weights: Tensor


def resample(
    k: Builder,
    region: Region,
    *,
    x: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    window: Unrolled,
    down: TapTables,
    across: TapTables,
) -> None:
    """Each output is a weighted sum of pixels, whose rows and columns two tables give."""
    element = working_type(y.element)
    lanes = k.lanes(element)
    for image, row, column in each_pixel(k, region):
        pixel = [tensor.at(image, row, column) for tensor in pixel_tensors(y, epilogue)]
        rows, row_weights = (table.at(0, 0, row) for table in down)
        columns, column_weights = (table.at(0, 0, column) for table in across)
        for channel, mask in each_vector(k, region.channels, lanes):
            total = Variable(k.constant(0, element.times(lanes)))
            for i, j in window.each_tap(k, down.indices.shape[3], across.indices.shape[3]):
                value = as_float((x.at(image, rows[i], columns[j]) + channel).load(lanes, mask))
                if window != Unrolled(1, 1):
                    value = k.multiply_add(value, row_weights[i] * column_weights[j], total.get())
                total.set(value)
            Finisher(k, epilogue, channel, mask).store(total.get(), pixel)
