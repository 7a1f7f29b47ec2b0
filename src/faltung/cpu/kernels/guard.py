"""Keeps an outlier from spoiling the Winograd outputs whose window does not hold it.

A tile's rounding error follows the energy (sum of squares) of all its inputs, while an output's
size follows the energy in its window. `survey` lists the pixels where the first is far above the
second, or not finite, and `repair` recomputes them directly once Winograd has run. A window of
zeros needs no products, so masks and black backgrounds cost little.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import Index, Pointer, Type, Value
from faltung.cpu.kernels.addresses import PixelTable, Source, group_channels
from faltung.cpu.kernels.direct import convolve
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, channel_mask, pixel_tensors
from faltung.cpu.kernels.packing import Filter, packer
from faltung.cpu.kernels.product import Product
from faltung.cpu.kernels.transforms import Corner, Tiling
from faltung.cpu.linkage import Region, Span, Tensor

# Energies are summed across their lanes this many pixels at a time.
_BATCH = 4
_ENERGY = Type("f", 64)


class PixelList(NamedTuple):
    """A count, then the image, row and column of that many pixels."""

    words: Pointer

    @property
    def length(self) -> Value:
        """The number of pixels."""
        return self.words[0]

    def pixel(self, number: Value) -> Corner:
        """One of the pixels."""
        return Corner(*(self.words[number * 3 + field + 1] for field in range(3)))

    def append(self, *pixel: Value) -> None:
        """Add a pixel."""
        count = self.length
        for field, value in enumerate(pixel):
            self.words[count * 3 + field + 1] = value
        self.words[0] = count + 1


class Findings(NamedTuple):
    """Pixels to recompute, and pixels whose window is all zero."""

    spoiled: PixelList
    blank: PixelList


class EnergyMap(NamedTuple):
    """Float64 scratch in rows of `stride`: for a region's inputs, and for one row of its tiles."""

    pixels: Pointer
    windows: Pointer
    stride: Value


def _energies(k: Builder, pixels: list[Pointer], channels: Span, *, ragged: bool) -> Value:
    """Each pixel's sum of squares, as a vector. It is zero only if the pixel is."""
    element = pixels[0].element
    lanes, bits = k.lanes(element), Type("i", element.bits)
    zero = k.constant(0, element.times(lanes))
    squares = [Variable(zero) for _ in pixels]
    seen = [Variable(zero.bitcast(bits)) for _ in pixels]
    with k.loop(*channels, lanes, never_empty=True) as c:
        mask = channel_mask(k, channels.stop - c, lanes, ragged=ragged)
        for pixel, total, union in zip(pixels, squares, seen, strict=True):
            x = (pixel + c).load(lanes, mask)
            total.set(k.multiply_add(x, x, total.get()))
            union.set(union.get() | x.bitcast(bits))
    tiny = float(np.finfo(f"f{element.bits // 8}").tiny)
    totals = [
        k.maximum(total.get(), k.where(union.get().bitcast(element).ne(0.0), zero + tiny, zero))
        for total, union in zip(squares, seen, strict=True)
    ]
    return k.reduce_each(totals, operator.add)


def _wide_energies(k: Builder, pixels: list[Pointer], channels: Span, *, ragged: bool) -> Value:
    """`_energies` in float64, summed again in that type where float32 squares are out of range."""
    narrow, lanes = _energies(k, pixels, channels, ragged=ragged), k.lanes(_ENERGY)
    if narrow.type.bits == _ENERGY.bits:
        return narrow
    result = Variable(narrow.to(_ENERGY))
    doubtful = ((narrow < 1e-25) & narrow.ne(0.0)) | narrow.eq(math.inf)
    with k.when(doubtful.bitcast(Type("u", len(pixels))).ne(0)):
        totals = [Variable(k.constant(0, _ENERGY.times(lanes))) for _ in pixels]
        with k.loop(*channels, lanes, never_empty=True) as c:
            mask = channel_mask(k, channels.stop - c, lanes, ragged=ragged)
            for pixel, total in zip(pixels, totals, strict=True):
                x = (pixel + c).load(lanes, mask).to(_ENERGY)
                total.set(k.multiply_add(x, x, total.get()))
        wide = k.reduce_each([total.get() for total in totals], operator.add)
        # Inputs of 1e30 could overflow in a transform, however evenly they are spread.
        result.set(k.where(doubtful, k.where(wide > 1e60, math.inf, wide), result.get()))
    return result.get()


def _fold(
    k: Builder,
    start: Pointer,
    count: Index,
    step: Index,
    lanes: int,
    combine: Callable[[Value, Value], Value] = operator.add,
) -> Value:
    """Combine `count` values that lie `step` apart."""
    total = Variable(start.load(lanes))
    with k.loop(1, count) as i:
        total.set(combine(total.get(), (start + i * step).load(lanes)))
    return total.get()


def _tile_sum(k: Builder, start: Pointer, tiling: Tiling, tap: Value, lanes: int) -> Value:
    """The sum over a tile's inputs along one axis, where taps lie `tap` apart."""
    pieces = tiling.pieces
    total = Variable(k.constant(0, start.element.times(lanes)))
    with k.loop(0, pieces.total, never_empty=True) as piece:
        first = start + pieces.first_tap(piece) * tap
        for i in range(tiling.transform.size):
            total.set(total.get() + (first + i * pieces.tap_step * tap).load(lanes))
    return total.get()


def _each_output(k: Builder, tiling: Tiling, first: Value, outputs: Span) -> Iterator[Value]:
    stop = k.minimum(first + tiling.period, outputs.stop)
    with k.loop(first, stop, tiling.pieces.output_step, never_empty=True) as output:
        yield output


def survey(
    k: Builder,
    region: Region,
    *,
    source: Source,
    down: Tiling,
    across: Tiling,
    group_inputs: Value,
    group_outputs: Value,
    ragged: bool,
    limit: Value,
    energy: EnergyMap,
    findings: Findings,
) -> None:
    """List the outputs whose tile has more than `limit` times the energy of their window."""
    height, width, lanes, stride = source.height, source.width, k.lanes(_ENERGY), energy.stride
    channels = group_channels(region.channels, group_inputs, group_outputs)
    top, left = source.row(region.rows.start, 0), source.column(region.columns.start, 0)
    bottom = source.row(down.round_up(region.rows) - 1, down.pieces.kernel - 1) + 1
    right = source.column(across.round_up(region.columns) - 1, across.pieces.kernel - 1) + 1
    bundled = channels.size > group_inputs
    tile_line, weakest_line = energy.windows, energy.windows + stride

    def window_sum(line: Pointer, column: Value) -> Value:
        return _fold(k, line + source.column(column, 0) - left, width.kernel, width.dilation, 1)

    for found in findings:
        found.words[0] = 0
    with k.when((region.rows.size * region.columns.size).eq(0)):
        k.leave()
    with k.loop(*region.images) as image:
        with k.loop(top, bottom) as row, k.loop(left, right, _BATCH) as column:
            columns = (k.minimum(column + j, right - 1) for j in range(_BATCH))
            pixels = [source.pixel(image, row, each) for each in columns]
            cell = energy.pixels + (row - top) * stride + column - left
            cell.store(_wide_energies(k, pixels, channels, ragged=ragged))

        for first_row in down.each_tile(k, region.rows):
            # Sum down each input column: over the tile, and over the window of each output row.
            with k.loop(0, right - left, lanes) as c:
                column_top = energy.pixels + c - top * stride
                tap = stride * height.dilation
                start = column_top + source.row(first_row, 0) * stride
                weakest = Variable(_tile_sum(k, start, down, tap, lanes))
                (tile_line + c).store(weakest.get())
                line = Variable(weakest_line + c)
                for row in _each_output(k, down, first_row, region.rows):
                    start = column_top + source.row(row, 0) * stride
                    window = _fold(k, start, height.kernel, tap, lanes)
                    weakest.set(k.minimum(weakest.get(), window))
                    line.set(line.get() + stride)
                    line.get().store(window)
                (weakest_line + c).store(weakest.get())

            for first_column in across.each_tile(k, region.columns):
                start = tile_line + source.column(first_column, 0) - left
                tile = _tile_sum(k, start, across, k.index(width.dilation), 1)
                for column in _each_output(k, across, first_column, region.columns):
                    doubtful = ~(tile < window_sum(weakest_line, column) * limit) & tile.ne(0.0)
                    with k.when(doubtful):
                        line = Variable(weakest_line)
                        for row in _each_output(k, down, first_row, region.rows):
                            line.set(line.get() + stride)
                            window = window_sum(line.get(), column)
                            # A window that holds a NaN gives NaN either way, in its own group.
                            with k.when(~(tile < window * limit) & (window.eq(window) | bundled)):
                                lists = (findings.blank.words, findings.spoiled.words)
                                PixelList(k.choose(window.eq(0.0), *lists)).append(
                                    image, row, column
                                )


def repair(
    k: Builder,
    region: Region,
    *,
    source: Source,
    weights: Filter,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    findings: Findings,
    product: Product,
    block: Pointer,
) -> None:
    """Recompute what `survey` listed, packing the raw weights into `block` as it goes."""
    lanes, tensors = k.lanes(block.element), pixel_tensors(y, epilogue)
    with k.loop(0, findings.blank.length) as number, k.loop(*region.channels, lanes) as c:
        mask = channel_mask(k, region.channels.stop - c, lanes, ragged=product.ragged)
        pixel = [tensor.at(*findings.blank.pixel(number)) for tensor in tensors]
        Finisher(k, epilogue, c, mask).store(k.constant(0, block.element.times(lanes)), pixel)

    fetch = packer(k, weights, product.tile, block)
    count = findings.spoiled.length
    with k.loop(0, count, product.capacity) as first:
        table = PixelTable(k, product.table, product.capacity, source, tensors)
        with k.loop(first, k.minimum(first + product.capacity, count)) as number:
            table.add_pixel(*findings.spoiled.pixel(number))
        convolve(
            k, region.channels, table, product, epilogue, fetch, table.close(product.tile.rows)
        )
