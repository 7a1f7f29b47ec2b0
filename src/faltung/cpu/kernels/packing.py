"""Kernels that lay weights out, from any strides, in the order in which they will be read.

Their regions range over input channels in place of columns, and over output channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder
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
        self, k: Builder, panel: Panel, width: int
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over a panel's vectors, yielding each one's first lane and its offsets in `w`."""
        lanes = k.lanes(self.w.element)
        offsets = k.stack(INDEX, lanes)
        with k.loop(0, width, lanes) as first:
            with k.loop(0, lanes) as lane:
                channel = panel.channel + k.minimum(first + lane, panel.channels - 1)
                group, within = channel // self.group_outputs, channel % self.group_outputs
                offsets[lane] = group * self.group_stride + within * self.w.strides[0]
            yield first, [offsets[lane] for lane in range(lanes)]


def _pack_block(
    k: Builder, weights: Filter, panel: Panel, width: int, taps: Span, inputs: Span, block: Pointer
) -> None:
    """Write `block[tap - taps.start][input - inputs.start]`, at the strides of a whole panel."""
    w = weights.w
    for lane, offsets in weights.each_vector(k, panel, width):
        with k.loop(*taps) as tap, k.loop(*inputs) as channel:
            vector = w.at(0, tap // w.shape[2], tap % w.shape[2], channel).gather(offsets)
            step = (tap - taps.start) * w.shape[3] + channel - inputs.start
            (block + step * width + lane).store(vector)


def packer(
    k: Builder, weights: Filter, tile: Tile, block: Pointer
) -> Callable[[Panel, Value, Span], Pointer]:
    """A `fetch` for `convolve` that packs part of one tap into `block` just before its use."""

    def fetch(panel: Panel, tap: Value, inputs: Span) -> Pointer:
        width = tile.vectors * k.lanes(block.element)
        _pack_block(k, weights, panel, width, Span(tap, tap + 1), inputs, block)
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
) -> None:
    """`packed[panel][tap][input]`, with `panel_outputs` channels in the lanes of a panel."""
    w = weights.w
    width = tile.vectors * k.lanes(w.element)
    taps, inputs = Span(k.index(0), w.shape[1] * w.shape[2]), region.columns
    for panel in each_panel(k, region.channels, group_outputs, panel_outputs):
        block = packed.base + (panel.number * taps.stop * w.shape[3] + inputs.start) * width
        _pack_block(k, weights, panel, width, taps, inputs, block)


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
    w = weights.w
    width = tile.vectors * k.lanes(w.element)
    pieces = down.pieces.total * across.pieces.total
    rows, columns, lanes = down.transform.r, across.transform.r, k.lanes(w.element)
    taps = k.stack(w.element.times(lanes), rows * columns)

    for panel in each_panel(k, region.channels, weights.group_outputs, width):
        with k.loop(0, pieces) as piece, k.loop(*region.columns, _CHANNEL_BLOCK) as first:
            top = down.pieces.first_tap(piece // across.pieces.total)
            left = across.pieces.first_tap(piece % across.pieces.total)
            start = packed.base + (panel.number * pieces + piece) * w.shape[3] * width
            for lane, offsets in weights.each_vector(k, panel, width):
                with k.loop(
                    first, k.minimum(first + _CHANNEL_BLOCK, region.columns.stop)
                ) as channel:
                    step = start + channel * width
                    with k.loop(0, rows) as i, k.loop(0, columns) as j:
                        row, column = (
                            top + i * down.pieces.tap_step,
                            left + j * across.pieces.tap_step,
                        )
                        inside = (row < w.shape[1]) & (column < w.shape[2])
                        tap = k.choose(inside, w.at(0, row, column, channel), w.base).gather(
                            offsets
                        )
                        (taps + (i * columns + j) * lanes).store(k.where(inside, tap, 0.0))
                    lines = [
                        [(taps + (r * columns + c) * lanes).load(lanes) for c in range(columns)]
                        for r in range(rows)
                    ]
                    half = [apply(k, across.algorithm.weight, line) for line in lines]
                    for c, line in enumerate(zip(*half, strict=True)):
                        for r, value in enumerate(apply(k, down.algorithm.weight, line)):
                            position = r * across.transform.size + c
                            (step + position * position_stride + lane).store(value)
