"""The gradient of max pooling: find each window's winner, then let each input gather its share."""

from __future__ import annotations

import math

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.kernels.addresses import Source, each_pixel, each_vector
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, pixel_tensors
from faltung.cpu.kernels.windows import TapTables, Unrolled
from faltung.cpu.linkage import Region, Tensor


def winners(k: Builder, region: Region, *, source: Source, y: Tensor, window: Unrolled) -> None:
    """The number of each window's first largest tap, or of its last NaN, as a float.

    Taps are numbered row by row, and none in the padding wins.
    """
    lanes, columns = k.lanes(y.element), source.width.kernel
    vector = y.element.times(lanes)
    for image, row, column in each_pixel(k, region):
        for channel, mask in each_vector(k, region.channels, lanes):
            best, winner = (Variable(k.constant(first, vector)) for first in (-math.inf, -1))
            for i, j in window.each_tap(k, source.height.kernel, columns):
                down, across = source.row(row, i), source.column(column, j)
                with k.when(source.holds(down, across)):
                    x = (source.x.at(image, down, across) + channel).load(lanes, mask)
                    wins = (x > best.get()) | x.ne(x) | (winner.get() < 0.0)
                    best.set(k.where(wins, x, best.get()))
                    number = k.index(i * (window.columns or columns) + j).to(y.element)
                    winner.set(k.where(wins, number, winner.get()))
            (y.at(image, row, column) + channel).store(winner.get(), mask)


def unpool(
    k: Builder,
    region: Region,
    *,
    dy: Tensor,
    won: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    window: Unrolled,
    down: TapTables,
    across: TapTables,
) -> None:
    """Each output is the sum of `dy` over the windows in which `won` is its own tap's number.

    The tables list those windows, and their two weights add up to the number.
    """
    lanes = k.lanes(y.element)
    for image, row, column in each_pixel(k, region):
        pixel = [tensor.at(image, row, column) for tensor in pixel_tensors(y, epilogue)]
        rows, row_taps = (table.at(0, 0, row) for table in down)
        columns, column_taps = (table.at(0, 0, column) for table in across)
        for channel, mask in each_vector(k, region.channels, lanes):
            total = Variable(k.constant(0, y.element.times(lanes)))
            for i, j in window.each_tap(k, down.indices.shape[3], across.indices.shape[3]):
                share, winner = (
                    (tensor.at(image, rows[i], columns[j]) + channel).load(lanes, mask)
                    for tensor in (dy, won)
                )
                total.set(total.get() + k.where(winner.eq(row_taps[i] + column_taps[j]), share, 0))
            Finisher(k, epilogue, channel, mask).store(total.get(), pixel)
