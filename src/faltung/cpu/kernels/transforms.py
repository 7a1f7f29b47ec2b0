"""The geometry of Winograd tiles, and the transforms into and out of their domain.

A transform runs along the rows of a tile into a buffer that stays in the first cache, and then
down its columns. Channels are the innermost loop of both passes, so addresses are worked out once
for several vectors and memory is read in runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from faltung import winograd
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import Index, Pointer, Value
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, channel_mask, pixel_tensors
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.decomposition import Pieces
from faltung.schedule.records import Transform
from faltung.winograd.integer import integer_algorithm

# Channels are transformed this many bytes at a time: with 8x8 tiles the buffer takes 16 KiB.
CHUNK_BYTES = 256


class Tiling(NamedTuple):
    """The tiles of one axis. A tile holds `m` outputs that lie `pieces.output_step` apart.

    For a weight gradient, F(r, m) takes a tile of inputs and, in the place of a kernel, a tile of
    the output's gradient.
    """

    transform: Transform
    pieces: Pieces
    role: Literal["forward", "integer", "gradient", "output gradient"] = "forward"

    @property
    def algorithm(self) -> Any:
        """The programs of the transform."""
        m, r = self.transform.m, self.transform.r
        if self.role == "integer":
            return integer_algorithm(m, r)
        return winograd.algorithm(m, r) if self.role == "forward" else winograd.algorithm(r, m)

    @property
    def entry(self) -> winograd.Program:
        """The program that takes a tile into the transformed domain."""
        name = "weight" if self.role == "output gradient" else "input"
        program: winograd.Program = getattr(self.algorithm, name)
        return program

    def most_tiles(self, outputs: int) -> int:
        """The tiles of the periods that hold some consecutive outputs."""
        return -(-outputs // self.period) * self.pieces.output_step

    @property
    def period(self) -> int:
        """The number of consecutive outputs that interleaved tiles cover between them."""
        return self.transform.m * self.pieces.output_step

    def round_up(self, outputs: Span) -> Value:
        """Where the tiles of a range that starts a period end."""
        return outputs.stop + (self.period - 1) - (outputs.size - 1) % self.period

    def each_tile(self, k: Builder, outputs: Span) -> Iterator[Value]:
        """Loop over the first outputs of the tiles in a range that starts a period."""
        with k.loop(*outputs, self.period) as start:
            phases = k.minimum(start + self.pieces.output_step, outputs.stop)
            with k.loop(start, phases, never_empty=True) as first:
                yield first


class Corner(NamedTuple):
    """The first output pixel of a tile."""

    image: Value
    row: Value
    column: Value


def each_corner(k: Builder, region: Region, down: Tiling, across: Tiling) -> Iterator[Corner]:
    """Loop over the tiles of a region."""
    with k.loop(*region.images) as image:
        for row in down.each_tile(k, region.rows):
            for column in across.each_tile(k, region.columns):
                yield Corner(image, row, column)


def apply(k: Builder, program: winograd.Program, values: Sequence[Value]) -> list[Value]:
    """Emit a transform along one axis."""
    return program(values, k.multiply_add)


def _each_chunk(k: Builder, channels: Index, buffer: Pointer) -> Iterator[tuple[Value, Value, int]]:
    chunk = CHUNK_BYTES * 8 // buffer.element.bits
    with k.loop(0, channels, chunk, never_empty=True) as start:
        yield start, k.minimum(channels - start, chunk), chunk


def transform_input(
    k: Builder,
    source: Source,
    down: Tiling,
    across: Tiling,
    corner: Corner,
    channels: Span,
    buffer: Pointer,
    target: Pointer,
    stride: Value,
    *,
    ragged: bool,
    requantize: Callable[[Value, Value], Value] | None = None,
) -> None:
    """Transform a tile's inputs to `target[position * stride + piece * channels + channel]`.

    The last vector of each position is written whole. Unsigned bytes lose 128 on the way.
    What is stored is `requantize(position, vector)`, if that is given.
    """
    lanes, rows, columns = k.lanes(buffer.element), down.entry.inputs, across.transform.size
    fold = 1 if target.element.is_float else 32 // target.element.bits
    length = channels.size + (fold - 1) & -fold
    with (
        k.loop(0, down.pieces.total, never_empty=True) as row_piece,
        k.loop(0, across.pieces.total, never_empty=True) as column_piece,
    ):
        top = source.row(corner.row, down.pieces.first_tap(row_piece))
        left = source.column(corner.column, across.pieces.first_tap(column_piece))
        piece = target + (row_piece * across.pieces.total + column_piece) * length
        for start, count, chunk in _each_chunk(k, channels.size, buffer):
            with k.loop(0, rows) as i:
                row = top + i * down.pieces.input_step
                pixels = [
                    source.pixel(corner.image, row, left + j * across.pieces.input_step)
                    for j in range(across.entry.inputs)
                ]
                with k.loop(0, count, lanes, never_empty=True) as c:
                    mask = channel_mask(k, count - c, lanes, ragged=ragged)
                    line = [
                        (pixel + (channels.start + start + c)).load(lanes, mask) for pixel in pixels
                    ]
                    if not buffer.element.is_float:
                        line = [value.to(buffer.element) - 128 for value in line]
                    for n, value in enumerate(apply(k, across.entry, line)):
                        (buffer + (n * rows + i) * chunk + c).store(value)
            with k.loop(0, columns) as j, k.loop(0, count, lanes, never_empty=True) as c:
                line = [(buffer + (j * rows + n) * chunk + c).load(lanes) for n in range(rows)]
                for n, value in enumerate(apply(k, down.entry, line)):
                    position = n * columns + j
                    stored = requantize(position, value).to(target.element) if requantize else value
                    (piece + position * stride + start + c).store(stored)


def _unscaled(values: list[Value], scale: int) -> list[Value]:
    """Divide exact multiples of `scale`, which may have wrapped."""
    twos = (scale & -scale).bit_length() - 1
    return [value * pow(scale >> twos, -1, 2**32) >> twos for value in values]


def transform_output(
    k: Builder,
    products: Pointer,
    stride: Value,
    buffer: Pointer,
    down: Tiling,
    across: Tiling,
    corner: Corner,
    region: Region,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    *,
    ragged: bool,
) -> None:
    """Finish a tile's outputs in the region from `products[position * stride + channel]`."""
    lanes, rows, columns = k.lanes(buffer.element), down.transform.size, across.transform.size
    row_step, column_step = down.pieces.output_step, across.pieces.output_step
    for start, count, chunk in _each_chunk(k, region.channels.size, buffer):
        with k.loop(0, columns) as j, k.loop(0, count, lanes, never_empty=True) as c:
            cell = products + j * stride + start + c
            line = [(cell + i * columns * stride).load(lanes) for i in range(rows)]
            for n, value in enumerate(apply(k, down.algorithm.output, line)):
                (buffer + (n * columns + j) * chunk + c).store(value)
        with k.loop(0, down.transform.m) as i:
            row = corner.row + i * row_step
            with k.when(row < region.rows.stop), k.loop(0, count, lanes, never_empty=True) as c:
                line = [
                    (buffer + (i * columns + j) * chunk + c).load(lanes) for j in range(columns)
                ]
                mask = channel_mask(k, count - c, lanes, ragged=ragged)
                finisher = Finisher(k, epilogue, region.channels.start + start + c, mask)
                # Outputs past the edge are written onto the last one inside, which then follows.
                totals = apply(k, across.algorithm.output, line)
                if not buffer.element.is_float:
                    totals = _unscaled(totals, down.algorithm.scale * across.algorithm.scale)
                last = (region.columns.stop - 1 - corner.column) // column_step
                for n, total in reversed(list(enumerate(totals))):
                    column = corner.column + k.minimum(last, n) * column_step
                    pixel = [t.at(corner.image, row, column) for t in pixel_tensors(y, epilogue)]
                    finisher.store(total, pixel)
