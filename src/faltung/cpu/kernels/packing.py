"""Kernels that lay weights out, from any strides, in the order in which they will be read.

Their regions range over input channels in place of columns, and over output channels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import INDEX, Pointer, Value
from faltung.cpu.kernels.tile import Panel, each_panel
from faltung.cpu.kernels.transforms import Tiling, apply
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.schedule.records import Tile

# Few enough input channels that the lines which one vector leaves half written stay in cache.
_CHANNEL_BLOCK = 16


class Filter(NamedTuple):
    """Raw weights in OHWI order, where each group starts `group_stride` after the one before.

    That lets a transposed convolution swap inputs and outputs within each group without a copy.
    """

    w: Tensor
    group_outputs: Value
    group_stride: Value

    def each_vector(
        self, k: Builder, panel: Panel, tile: Tile
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over a panel's vectors, yielding each one's first lane and its offsets in `w`."""
        lanes, strides = k.lanes(self.w.element), self.w.strides
        offsets = k.stack(INDEX, lanes)
        with k.loop(0, tile.vectors * lanes, lanes) as first:
            with k.loop(0, lanes) as lane:
                channel = panel.channel + k.minimum((first + lane) // tile.fold, panel.channels - 1)
                group, within = channel // self.group_outputs, channel % self.group_outputs
                step = lane % tile.fold * strides[3]
                offsets[lane] = group * self.group_stride + within * strides[0] + step
            yield first, [offsets[lane] for lane in range(lanes)]


def _pack_block(
    k: Builder, weights: Filter, panel: Panel, tile: Tile, taps: Span, inputs: Span, block: Pointer
) -> Value:
    """Write `block[tap - taps.start][input - inputs.start]`, at the strides of a whole panel.

    Returns a vector that is zero if all these weights are finite.
    """
    w, width = weights.w, tile.width(k.lanes(block.element))
    zero = Variable(k.constant(0, w.element.times(k.lanes(w.element))))
    for lane, offsets in weights.each_vector(k, panel, tile):
        with k.loop(*taps) as tap, k.loop(*inputs, tile.fold) as channel:
            vector = w.at(0, tap // w.shape[2], tap % w.shape[2], channel).gather(offsets)
            step = (tap - taps.start) * w.shape[3] + channel - inputs.start
            (block + step * width + lane).store(vector)
            zero.set(zero.get() + (vector - vector))
    return zero.get()


def packer(
    k: Builder, weights: Filter, tile: Tile, block: Pointer
) -> Callable[[Panel, Value, Span], Pointer]:
    """A `fetch` for `convolve` that packs part of one tap into `block` just before its use."""

    def fetch(panel: Panel, tap: Value, inputs: Span) -> Pointer:
        _pack_block(k, weights, panel, tile, Span(tap, tap + 1), inputs, block)
        return block

    return fetch


def pack_direct(
    k: Builder,
    region: Region,
    *,
    weights: Filter,
    packed: Tensor,
    tile: Tile,
    group_outputs: Value,
    panel_outputs: Value,
    flags: Tensor | None = None,
) -> None:
    """`packed[panel][tap][input]`, with `panel_outputs` channels in the lanes of a panel.

    A panel's flag is zero if its weights in the region are finite.
    """
    w = weights.w
    width = tile.width(k.lanes(w.element))
    taps, inputs = Span(k.index(0), w.shape[1] * w.shape[2]), region.columns
    for panel in each_panel(k, region.channels, group_outputs, panel_outputs):
        block = packed.base + (panel.number * taps.stop * w.shape[3] + inputs.start) * width
        zero = _pack_block(k, weights, panel, tile, taps, inputs, block)
        if flags is not None:
            flags.base[panel.number] = k.reduce_each([zero], operator.add)


def pack_winograd(
    k: Builder,
    region: Region,
    *,
    weights: Filter,
    packed: Tensor,
    tile: Tile,
    down: Tiling,
    across: Tiling,
    position_stride: Value,
) -> None:
    """`packed[position][panel][piece][input]`: each piece's weights, transformed."""
    w, lanes, pieces = weights.w, k.lanes(packed.element), down.pieces.total * across.pieces.total
    width, rows, columns = tile.width(lanes), down.transform.r, across.transform.r

    def gather(piece: Value, channel: Value, offsets: list[Value]) -> list[list[Value]]:
        top = down.pieces.first_tap(piece // across.pieces.total)
        left = across.pieces.first_tap(piece % across.pieces.total)
        taps = k.stack(w.element.times(lanes), rows * columns)
        with k.loop(0, rows) as i, k.loop(0, columns) as j:
            row, column = top + i * down.pieces.tap_step, left + j * across.pieces.tap_step
            inside = (row < w.shape[1]) & (column < w.shape[2])
            tap = k.choose(inside, w.at(0, row, column, channel), w.base).gather(offsets)
            (taps + (i * columns + j) * lanes).store(k.where(inside, tap, 0))
        cells = [(taps + n * lanes).load(lanes) for n in range(rows * columns)]
        return [cells[n : n + columns] for n in range(0, len(cells), columns)]

    def transform(taps: list[list[Value]], target: Pointer) -> None:
        half = [apply(k, across.algorithm.weight, line) for line in taps]
        for j, line in enumerate(zip(*half, strict=True)):
            for i, value in enumerate(apply(k, down.algorithm.weight, line)):
                (target + (i * across.transform.size + j) * position_stride).store(value)

    for panel in each_panel(k, region.channels, weights.group_outputs, width):
        with k.loop(0, pieces) as piece, k.loop(*region.columns, _CHANNEL_BLOCK) as first:
            start = packed.base + (panel.number * pieces + piece) * w.shape[3] * width
            stop = k.minimum(first + _CHANNEL_BLOCK, region.columns.stop)
            for lane, offsets in weights.each_vector(k, panel, tile):
                with k.loop(first, stop, tile.fold) as channel:
                    transform(gather(piece, channel, offsets), start + channel * width + lane)
