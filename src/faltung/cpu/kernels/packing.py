"""Kernels that lay weights out, from any strides, in the order in which they will be read.

Their regions range over input channels in place of columns, and over output channels.
"""

from __future__ import annotations

from collections.abc import Iterator

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import Pointer, Value
from faltung.cpu.kernels.tile import Panel, each_panel
from faltung.cpu.kernels.transforms import Tiling, apply
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.schedule.records import Tile


def each_vector(
    k: Builder, w: Tensor, panel: Panel, width: int
) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over a panel's vectors, yielding each one's first lane and its offsets in `w`."""
    lanes = k.lanes(w.element)
    with k.loop(0, width, lanes) as first:
        channels = (k.minimum(first + lane, panel.channels - 1) for lane in range(lanes))
        yield first, [(panel.channel + channel) * w.strides[0] for channel in channels]


def pack_block(
    k: Builder, w: Tensor, panel: Panel, width: int, taps: Span, inputs: Span, block: Pointer
) -> None:
    """Write `block[tap - taps.start][input - inputs.start]`, at the strides of a whole panel."""
    for lane, offsets in each_vector(k, w, panel, width):
        with k.loop(*taps) as tap, k.loop(*inputs) as channel:
            weights = w.at(0, tap // w.shape[2], tap % w.shape[2], channel).gather(offsets)
            step = (tap - taps.start) * w.shape[3] + channel - inputs.start
            (block + step * width + lane).store(weights)


def pack_direct(
    k: Builder,
    region: Region,
    *,
    w: Tensor,
    packed: Tensor,
    tile: Tile,
    group_outputs: Value,
    panel_outputs: Value,
) -> None:
    """`packed[panel][tap][input]`, with `panel_outputs` channels in the lanes of a panel."""
    width = tile.vectors * k.lanes(w.element)
    taps, inputs = Span(k.index(0), w.shape[1] * w.shape[2]), region.columns
    for panel in each_panel(k, region.channels, group_outputs, panel_outputs):
        block = packed.base + (panel.number * taps.stop * w.shape[3] + inputs.start) * width
        pack_block(k, w, panel, width, taps, inputs, block)


def pack_winograd(
    k: Builder,
    region: Region,
    *,
    w: Tensor,
    packed: Tensor,
    tile: Tile,
    group_outputs: Value,
    down: Tiling,
    across: Tiling,
    position_stride: Value,
) -> None:
    """`packed[position][panel][piece][input]`: each piece's weights, transformed."""
    width = tile.vectors * k.lanes(w.element)
    pieces = down.pieces.total * across.pieces.total
    rows, columns, lanes = down.transform.r, across.transform.r, k.lanes(w.element)
    taps = k.stack(w.element.times(lanes), rows * columns)

    for panel in each_panel(k, region.channels, group_outputs, width):
        with k.loop(0, pieces) as piece, k.loop(*region.columns) as channel:
            top = down.pieces.first_tap(piece // across.pieces.total)
            left = across.pieces.first_tap(piece % across.pieces.total)
            step = packed.base + ((panel.number * pieces + piece) * w.shape[3] + channel) * width
            for lane, offsets in each_vector(k, w, panel, width):
                with k.loop(0, rows) as i, k.loop(0, columns) as j:
                    row, column = top + i * down.pieces.tap_step, left + j * across.pieces.tap_step
                    inside = (row < w.shape[1]) & (column < w.shape[2])
                    tap = k.choose(inside, w.at(0, row, column, channel), w.base).gather(offsets)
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
