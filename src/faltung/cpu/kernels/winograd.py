"""Fused Winograd convolution.

A thread takes a block of tiles through the input transform, one matrix product for each position
of the tile, and the output transform. The block lives in `positions + 1` slots: the inputs of
position `p` are in slot `p + 1`, and its products overwrite slot `p`, whose inputs were used just
before and are still in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import FLOAT32, INT32, Pointer, Type, Value
from faltung.cpu.kernels.addresses import Source, group_channels
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.kernels.fetching import Fetcher
from faltung.cpu.kernels.tile import Lookahead, each_tile
from faltung.cpu.kernels.transforms import (
    Corner,
    Tiling,
    each_corner,
    transform_input,
    transform_output,
)
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.schedule.records import Tile

_WORD, _UNSIGNED_WORD, _UNSIGNED_LANE = Type("i", 16), Type("u", 16), Type("u", 32)


class Block(NamedTuple):
    """Scratch for up to `capacity` tiles, `slots[slot][tile][channel]`, and its strides.

    The slots hold sums. `input_stride` counts factors, of which a fold fits the room of one sum.
    """

    capacity: Value
    slots: Pointer
    slot_stride: Value
    input_stride: Value
    product_stride: Value
    buffer: Pointer
    corners: Pointer
    lines: Pointer


class Groups(NamedTuple):
    """Channels in a group, and whether each count leaves a vector partly empty."""

    inputs: Value
    outputs: Value
    ragged_inputs: bool
    ragged_outputs: bool


class PackedWeights(NamedTuple):
    """`packed[position][panel][depth]`, of which `depth_block` steps are summed at a time."""

    packed: Tensor
    position_stride: Value
    depth: Value
    depth_block: Value
    full_pieces: tuple[Value, Value]  # down and across, those whose last tap is the kernel's


class Quantizer(NamedTuple):
    """The tables of calibrated Winograd, with a row for each position along their third axis.

    A row of `levels` is a 16-bit origin and a multiplier, each written twice so that it loads as
    one lane. `offsets` and `scales` run over the channels of all panels, and make sums real.
    """

    levels: Tensor
    offsets: Tensor
    scales: Tensor

    def level(self, position: Value, x: Value) -> Value:
        """`(x - origin) * multiplier >> 16`, held between 0 and 255."""
        k, row = x.builder, self.levels.at(0, 0, position).cast(INT32)
        origin, multiplier = (row[i].splat(k.lanes(INT32)).bitcast(_WORD) for i in range(2))
        a, b = (
            factor.bitcast(_UNSIGNED_WORD).to(_UNSIGNED_LANE)
            for factor in (k.maximum(x, origin) - origin, multiplier)
        )
        return k.minimum((a * b >> 16).to(_UNSIGNED_WORD), 255)


def _list_tiles(k: Builder, region: Region, down: Tiling, across: Tiling, into: Pointer) -> Value:
    count = k.counter()
    for corner in each_corner(k, region, down, across):
        for field, value in enumerate(corner):
            into[count.get() * 3 + field] = value
        count.set(count.get() + 1)
    return count.get()


def _each_block(
    k: Builder, weights: PackedWeights, tilings: tuple[Tiling, Tiling], position: Value
) -> Iterator[tuple[Span, Value, Value]]:
    """Loop over the blocks of a position's sum: its steps, the next one's start, and if it is last.

    The last position along an axis stands for a piece's last tap, so it skips the pieces that
    zeros have filled up.
    """
    columns, (down, across) = tilings[1].transform.size, (t.pieces.total for t in tilings)
    indices = position // columns, position % columns
    live_rows, live_columns = (
        k.where(index.eq(tiling.transform.size - 1), full, tiling.pieces.total)
        for index, tiling, full in zip(indices, tilings, weights.full_pieces, strict=True)
    )
    line = weights.depth // down  # the steps of one row of pieces
    end = line * live_rows
    length = k.where(live_columns < across, line // across * live_columns, end)
    stride = k.maximum(length, line)
    with (
        k.loop(0, end, stride, never_empty=True) as first,
        k.loop(first, first + length, weights.depth_block, never_empty=True) as start,
    ):
        stop = k.minimum(first + length, start + weights.depth_block)
        following = k.where(stop.eq(first + length), first + stride, stop)
        yield Span(start, stop), following, following >= end


def _multiply(
    k: Builder,
    tile: Tile,
    block: Block,
    tiles: Value,
    weights: PackedWeights,
    panels: Span,
    tilings: tuple[Tiling, Tiling],
    groups: Groups,
    quantizer: Quantizer | None,
) -> None:
    """`products[position] = inputs[position] @ weights[position]` for every position."""
    element, depth, factor = block.slots.element, weights.depth, weights.packed.element
    width = tile.width(k.lanes(factor))
    positions = tilings[0].transform.size * tilings[1].transform.size

    def panel_at(position: Value, panel: Value) -> Pointer:
        return weights.packed.base + position * weights.position_stride + panel * depth * width

    blocks = (depth + weights.depth_block - 1) // weights.depth_block
    bursts = positions * panels.size * blocks * ((tiles + (tile.rows - 1)) // tile.rows)
    fetcher = Fetcher(k, block.lines, bursts)
    with k.loop(0, positions) as position, k.loop(*panels, never_empty=True) as panel:
        current, next_position = panel_at(position, panel), (position + 1) % positions
        wraps = (panel + 1).eq(panels.stop)
        next_panel = k.choose(wraps, panel_at(next_position, panels.start), current + depth * width)
        inputs = (block.slots + (position + 1) * block.slot_stride).cast(factor)
        inputs += (panel - panels.start) * width // groups.outputs * groups.inputs
        products = block.slots + position * block.slot_stride + (panel - panels.start) * width
        for steps, following, is_last in _each_block(k, weights, tilings, position):
            next_block = k.choose(is_last, next_panel, current + following * width)
            ahead = Lookahead.of_block(k, tile, tiles, next_block)
            for first, sums in each_tile(k, tile, tiles, element):
                fetcher.burst()
                numbers = [first + r for r in range(sums.rows)]
                rows = [inputs + steps.start + r * block.input_stride for r in numbers]
                sums.add_products(rows, current + steps.start * width, steps.size, ahead)
                cells = [products + r * block.product_stride for r in numbers]
                with k.when(steps.start > 0):
                    sums.add_from(cells)
                if quantizer:
                    with k.when(is_last):
                        sums.rescale(*(t.at(0, 0, position) + panel * width for t in quantizer[1:]))
                sums.store(cells)


def winograd(
    k: Builder,
    region: Region,
    *,
    source: Source,
    weights: PackedWeights,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    down: Tiling,
    across: Tiling,
    groups: Groups,
    tile: Tile,
    block: Block,
    quantizer: Quantizer | None,
) -> None:
    """`y = epilogue(x * w)` for a region that starts at a tile and a panel.

    It lies within one group, or holds several whose outputs are whole panels and inputs one piece.
    Channels are innermost in all tensors, and `y` overlaps nothing that is read.
    """
    factor = weights.packed.element
    width = tile.width(k.lanes(factor))
    group = region.channels.start // groups.outputs
    inputs = group_channels(region.channels, groups.inputs, groups.outputs)
    first_panel = group * ((groups.outputs + (width - 1)) // width)
    first_panel += region.channels.start % groups.outputs // width
    panels = Span(first_panel, first_panel + (region.channels.size + (width - 1)) // width)

    # The types in which the two transforms compute.
    entering, leaving = (_WORD, FLOAT32) if quantizer else (factor, block.slots.element)

    def corner(number: Value) -> Corner:
        return Corner(*(block.corners[number * 3 + field] for field in range(3)))

    total = _list_tiles(k, region, down, across, block.corners)
    blocks = (total + block.capacity - 1) // block.capacity
    with k.loop(0, blocks) as number:
        first = total * number // blocks
        tiles = total * (number + 1) // blocks - first
        with k.subroutine("input"), k.loop(0, tiles, never_empty=True) as t:
            target = (block.slots + block.slot_stride).cast(factor) + t * block.input_stride
            transform_input(
                k,
                source,
                down,
                across,
                corner(first + t),
                inputs,
                block.buffer.cast(entering),
                target,
                block.slot_stride * tile.fold,
                ragged=groups.ragged_inputs,
                requantize=quantizer.level if quantizer else None,
            )
        with k.subroutine("multiply"):
            _multiply(k, tile, block, tiles, weights, panels, (down, across), groups, quantizer)
        with k.subroutine("output"), k.loop(0, tiles, never_empty=True) as t:
            products = block.slots.cast(leaving) + t * block.product_stride
            transform_output(
                k,
                products,
                block.slot_stride,
                block.buffer.cast(leaving),
                down,
                across,
                corner(first + t),
                region,
                y,
                epilogue,
                ragged=groups.ragged_outputs,
            )
