"""The weight gradient: `sums[input][output] += x[pixel][input] * dy[pixel][output]`.

A work item is a run of boxes of pixels. Its sums go to its own part of `partial`, which is
`[part][group][tap * inputs + input][output]`, with room for whole panels of outputs.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import INDEX, Pointer, Type, Value
from faltung.cpu.kernels.addresses import Source, each_row
from faltung.cpu.kernels.depthwise import Patch, Side
from faltung.cpu.kernels.epilogue import channel_mask
from faltung.cpu.kernels.fetching import Fetcher
from faltung.cpu.kernels.tile import Lookahead, each_tile
from faltung.cpu.kernels.transforms import Tiling, apply, each_corner, transform_input
from faltung.cpu.linkage import Box, Region, Span, Tensor, Turn
from faltung.schedule.records import Tile


class Matrix(NamedTuple):
    """Rows of consecutive elements that lie `stride` apart."""

    start: Pointer
    stride: Value


def _tile_count(k: Builder, tile: Tile, rows: Value, columns: Value, element: Type) -> Value:
    width = tile.width(k.lanes(element))
    return (rows + (tile.rows - 1)) // tile.rows * ((columns + (width - 1)) // width)


def _accumulate(
    k: Builder,
    tile: Tile,
    factors: tuple[Matrix, Matrix],
    sizes: tuple[Value, ...],
    total: Matrix,
    fetcher: Fetcher,
    ahead: Lookahead | None = None,
) -> None:
    """`total += left.T @ right` for (depth, rows, columns), in whole panels of columns.

    In an item's first box, `total` is overwritten.
    """
    (left, right), (depth, rows, columns), element = factors, sizes, total.start.element
    with k.loop(0, columns, tile.width(k.lanes(element)), never_empty=True) as column:
        for first, sums in each_tile(k, tile, rows, element):
            # A tile that runs past the end repeats the last row.
            numbers = [k.minimum(first + r, rows - 1) for r in range(sums.rows)]
            cells = [total.start + number * total.stride + column for number in numbers]
            fetcher.burst()
            sums.prefetch(cells)
            inputs = [left.start + number for number in numbers]
            sums.add_products(
                inputs, right.start + column, depth, ahead, (left.stride, right.stride)
            )
            with k.when(~Turn.of(k).first):
                sums.add_from(cells)
            sums.store(cells)


def direct_gradient(
    k: Builder,
    region: Region,
    *,
    patches: Tensor,
    dy: Tensor,
    partial: Tensor,
    inputs: Box,
    group_outputs: Value,
    tile: Tile,
    lines: Pointer,
) -> None:
    """The products of the `inputs` of patches with the region of `dy`, within one group.

    A box's pixels are evenly spaced in both, and `dy` can be read in whole panels.
    """
    first, rows = [span.start for span in region[:3]], inputs.region.channels
    group, column = region.channels.start // group_outputs, region.channels.start % group_outputs
    left = Matrix(patches.at(*first, rows.start), patches.strides[2])
    right = Matrix(dy.at(*first, region.channels.start), dy.strides[2])
    total = partial.at(Turn.of(k).part, group, rows.start % partial.shape[2], column)
    pixels = region.images.size * region.rows.size * region.columns.size
    sizes = pixels, rows.size, region.channels.size
    fetcher = Fetcher(k, lines, _tile_count(k, tile, *sizes[1:], dy.element))
    _accumulate(k, tile, (left, right), sizes, Matrix(total, partial.strides[2]), fetcher)


class Domain(NamedTuple):
    """Scratch of `[position][row][column]` in the transformed domain."""

    values: Pointer
    position_stride: Value
    stride: Value

    def matrix(self, position: Value | int) -> Matrix:
        """The rows of one position."""
        return Matrix(self.values + self.position_stride * position, self.stride)


def transform_tiles(
    k: Builder,
    region: Region,
    *,
    source: Source,
    down: Tiling,
    across: Tiling,
    ragged: bool,
    buffer: Pointer,
    target: Domain,
    count: Pointer,
) -> None:
    """Transform the source's channels under each tile of a region of outputs, and count them."""
    tiles = k.counter()
    for corner in each_corner(k, region, down, across):
        row = target.values + tiles.get() * target.stride
        arguments = corner, region.channels, buffer, row, target.position_stride
        transform_input(k, source, down, across, *arguments, ragged=ragged)
        tiles.set(tiles.get() + 1)
    count[0] = tiles.get()


def multiply_tiles(
    k: Builder,
    region: Region,
    *,
    x: Domain,
    dy: Domain,
    sums: Domain,
    count: Pointer,
    inputs: Box,
    pieces: Value,
    positions: Value,
    tile: Tile,
    lines: Pointer,
) -> None:
    """At each position, add the products of all tiles to the sums."""
    sizes = count[0], inputs.region.channels.size * pieces, region.channels.size
    tiles = _tile_count(k, tile, *sizes[1:], x.values.element)
    fetcher, itemsize = Fetcher(k, lines, tiles * positions), x.values.element.bits // 8
    with k.loop(0, positions) as position:
        streams = [
            (f.matrix(position + 1).start, (f.stride * itemsize + tiles - 1) // tiles)
            for f in (x, dy)
        ]
        factors = x.matrix(position), dy.matrix(position)
        _accumulate(k, tile, factors, sizes, sums.matrix(position), fetcher, Lookahead(streams))


class Alarm(NamedTuple):
    """A flag, the loss of energy that raises it, and scratch for each channel's energies."""

    flag: Tensor
    limit: Value
    by_input: Pointer
    by_output: Pointer


def _usual(k: Builder, after: Pointer, count: Value) -> Value:
    """About the geometric mean of the energies that are not zero."""
    element, integer = after.element, Type("i", after.element.bits)
    logs, nonzero = k.counter(), k.counter()
    with k.loop(0, count) as i:
        logs.set(logs.get() + (after[i].bitcast(integer).to(INDEX) >> element.bits - 16))
        nonzero.set(nonzero.get() + k.where(after[i].ne(0.0), 1, 0))
    mean = logs.get() // k.maximum(nonzero.get(), 1) << element.bits - 16
    return mean.to(integer).bitcast(element)


def _check(k: Builder, alarm: Alarm, *sides: tuple[Pointer, Pointer, Value]) -> None:
    """Raise the flag if some channel's energy collapsed in the transform, or is not finite.

    That is the mark of an outlier which the weakest tap should not see. A channel is excused if
    its energy was small beside the usual result. An outlier in one input channel swells that of
    every output channel and the reverse, so the lesser side says what is usual.
    """
    element = alarm.by_input.element
    totals = (_usual(k, after, count) * count.to(element) for _, after, count in sides)
    total, limit = k.minimum(*totals), alarm.limit.to(element)
    for before, after, count in sides:
        usual = total / count.to(element)
        with k.loop(0, count) as i:
            safe = (before[i] < k.maximum(after[i], usual) * limit) | before[i].eq(0.0)
            with k.when(~safe):
                alarm.flag.base.store(1.0)


def finish_tiles(
    k: Builder,
    region: Region,
    *,
    sums: Domain,
    partial: Tensor,
    inputs: Box,
    kernel: tuple[Value, Value],
    group_inputs: Value,
    group_outputs: Value,
    down: Tiling,
    across: Tiling,
    alarm: Alarm,
) -> None:
    """After an item's last box, transform its sums into taps, and look for an outlier's trace."""
    with k.when(~Turn.of(k).last):
        k.leave()
    lanes, channels, outputs = (
        k.lanes(partial.element),
        inputs.region.channels,
        region.channels.size,
    )
    zero = k.constant(0, partial.element.times(lanes))
    group, column = region.channels.start // group_outputs, region.channels.start % group_outputs
    target = partial.at(Turn.of(k).part, group, channels.start % group_inputs, column)
    rows, columns, room = down.transform.size, across.transform.size, sums.stride
    cells = list(itertools.product(range(down.transform.r), range(across.transform.r)))
    half = k.stack(zero.type, down.transform.r * columns)

    def transform(row: Value, first: Value) -> tuple[Value, list[Value]]:
        """The energy of one vector of sums, and its taps."""
        energy = Variable(zero)
        with k.loop(0, columns) as j:
            at = (
                sums.matrix(j + i * columns).start + row * sums.stride + first for i in range(rows)
            )
            line = [cell.load(lanes) for cell in at]
            energy.set(energy.get() + sum((value * value for value in line[1:]), line[0] * line[0]))
            for i, value in enumerate(apply(k, down.algorithm.output, line)):
                (half + (j + i * columns) * lanes).store(value)
        lines = (
            [(half + (j + i * columns) * lanes).load(lanes) for j in range(columns)]
            for i in range(down.transform.r)
        )
        return energy.get(), [
            tap for line in lines for tap in apply(k, across.algorithm.output, line)
        ]

    with k.loop(0, down.pieces.total) as row_piece, k.loop(0, across.pieces.total) as column_piece:
        top, left = down.pieces.first_tap(row_piece), across.pieces.first_tap(column_piece)
        places = [
            (top + i * down.pieces.tap_step, left + j * across.pieces.tap_step) for i, j in cells
        ]
        real = [(i < kernel[0]) & (j < kernel[1]) for i, j in places]
        with k.loop(0, (len(cells) + 1) * room, lanes) as cell:
            (alarm.by_output + cell).store(zero)
        with k.loop(0, channels.size) as c:
            energies = [Variable(zero) for _ in range(len(cells) + 1)]
            row = (row_piece * across.pieces.total + column_piece) * channels.size + c
            with k.loop(0, outputs, lanes) as first:
                energy, taps = transform(row, first)
                for (i, j), exists, tap in zip(places, real, taps, strict=True):
                    with k.when(exists):
                        line = (i * kernel[1] + j) * group_inputs + c
                        (target + line * partial.strides[2] + first).store(tap)
                for n, square in enumerate([energy, *(tap * tap for tap in taps)]):
                    energies[n].set(energies[n].get() + square)
                    cell_at = alarm.by_output + n * room + first
                    cell_at.store(cell_at.load(lanes) + square)
            total, *by_tap = (k.reduce_each([energy.get()], operator.add) for energy in energies)
            alarm.by_input[c] = total
            alarm.by_input[channels.size + c] = _weakest(k, by_tap, real)
        with k.loop(0, outputs, lanes) as first:
            by_tap = [
                (alarm.by_output + (n + 1) * room + first).load(lanes) for n in range(len(cells))
            ]
            (alarm.by_output + room + first).store(_weakest(k, by_tap, real))
        by_input = alarm.by_input, alarm.by_input + channels.size, channels.size
        _check(k, alarm, by_input, (alarm.by_output, alarm.by_output + room, outputs))


def _weakest(k: Builder, energies: list[Value], real: list[Value]) -> Value:
    """The least energy of the taps that the kernel has, of which the first is always one."""
    least = energies[0]
    for energy, exists in zip(energies[1:], real[1:], strict=True):
        least = k.where(exists, k.minimum(least, energy), least)
    return least


def depthwise_gradient(
    k: Builder,
    region: Region,
    *,
    source: Source,
    dy: Tensor,
    partial: Tensor,
    patch: Patch,
    ragged: bool,
    lines: Pointer,
) -> None:
    """The gradient for groups narrower than a vector, with the lanes of `depthwise`.

    `partial` is `[part][0][tap * inputs + input][output]`.
    """
    lanes, across = k.lanes(dy.element), patch.across
    groups, picks = patch.groups(lanes), patch.picks(lanes)
    inputs, outputs = groups * patch.group_inputs, groups * patch.group_outputs
    cells = list(
        itertools.product(range(patch.down.kernel), range(across.kernel), range(patch.group_inputs))
    )
    zero = k.constant(0, dy.element.times(lanes))

    strips = (region.columns.size + (across.outputs - 1)) // across.outputs * region.rows.size
    vectors = (region.channels.size + (outputs - 1)) // outputs
    fetcher = Fetcher(k, lines, strips * vectors * region.images.size)

    def add_strip(image: Value, row: Value, column: Value, side: Side) -> None:
        at = (dy.at(image, row, column + p) + channel for p in range(side.outputs))
        gradients = [pixel.load(lanes, mask) for pixel in at]
        for i, (offset, uses) in itertools.product(
            range(patch.down.kernel), side.readers().items()
        ):
            pixel = source.pixel(
                image, source.row(row, first_tap + i), source.column(column, 0) + offset
            )
            loaded = (pixel + channel // outputs * inputs).load(lanes, input_mask)
            for c, (p, j) in itertools.product(range(patch.group_inputs), uses):
                x, total = loaded.shuffle([pick + c for pick in picks]), sums[i, j, c]
                total.set(k.in_order(k.multiply_add(x, gradients[p], total.get())))

    with k.loop(*region.channels, outputs) as channel:
        count = k.minimum(region.channels.stop - channel, outputs)
        present = count // patch.group_outputs * patch.group_inputs
        mask, input_mask = (channel_mask(k, n, lanes, ragged=ragged) for n in (count, present))
        with k.loop(0, patch.height(source), patch.down.kernel, never_empty=True) as first_tap:
            sums = {cell: Variable(zero) for cell in cells}
            whole = region.columns.stop - region.columns.size % across.outputs
            parts = (
                (Span(region.columns.start, whole), across),
                (Span(whole, region.columns.stop), across.single),
            )
            for image, row in each_row(k, region):
                for columns, side in parts:
                    with k.loop(*columns, side.outputs) as column:
                        fetcher.burst()
                        add_strip(image, row, column, side)
            for (i, j, c), total in sums.items():
                line = ((first_tap + i) * across.kernel + j) * patch.group_inputs + c
                cell = partial.at(Turn.of(k).part, 0, line, channel)
                before = k.where(Turn.of(k).first, zero, cell.load(lanes, mask))
                cell.store(before + total.get(), mask)
