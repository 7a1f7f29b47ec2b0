"""Tables of pixel addresses, through which kernels see padding and strides without a copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import INDEX, Index, Pointer, Value
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.workload import Axis

# Tables are written in vectors, and tiles may overrun a short one: each row has this much room.
SPARE_ENTRIES = 16


class Source(NamedTuple):
    """An input with its window, and a run of zeros as long as a pixel that stands for padding."""

    x: Tensor
    height: Axis
    width: Axis
    zeros: Tensor

    def row(self, output: Index, tap: Index) -> Value:
        """The input row that a tap reads for an output row."""
        return _position(self.height, output, tap)

    def column(self, output: Index, tap: Index) -> Value:
        """The input column that a tap reads for an output column."""
        return _position(self.width, output, tap)

    def within(self, k: Builder, region: Region) -> Source:
        """The source with padding after the pixels that a region reads, which a copy may lack."""
        height, width = (
            Axis._make(
                (
                    k.minimum(
                        k.maximum(_position(axis, span.stop - 1, axis.kernel - 1) + 1, 0), axis.size
                    ),
                    *axis[1:],
                )
            )
            for axis, span in ((self.height, region.rows), (self.width, region.columns))
        )
        return self._replace(height=height, width=width)

    def holds(self, row: Value, column: Value) -> Value:
        """Whether a position lies in the image."""
        return row.within(self.height.size) & column.within(self.width.size)

    def pixel(self, image: Value, row: Value, column: Value) -> Pointer:
        """The address of a pixel, or of the zeros."""
        inside = self.x.at(image, row, column)
        return row.builder.choose(self.holds(row, column), inside, self.zeros.base)

    def addresses(self, image: Value, row: Value, columns: Value) -> Value:
        """Table entries for one or a vector of pixels in a row."""
        inside = self.x.at(image, row).address(columns * self.x.strides[2])
        return row.builder.where(self.holds(row, columns), inside, self.zeros.base.address())


def _position(axis: Axis, output: Index, tap: Index) -> Value:
    position = output * axis.stride + tap * axis.dilation - axis.before
    assert isinstance(position, Value)  # an axis holds run-time values inside a kernel
    return position


def group_channels(outputs: Span, group_inputs: Value, group_outputs: Value) -> Span:
    """The input channels of the groups that a range of output channels belongs to."""
    last = (outputs.stop - 1) // group_outputs
    return Span(outputs.start // group_outputs * group_inputs, (last + 1) * group_inputs)


def each_row(k: Builder, region: Region) -> Iterator[tuple[Value, Value]]:
    """Loop over the images and rows of a region."""
    with k.loop(*region.images) as image, k.loop(*region.rows) as row:
        yield image, row


def each_pixel(k: Builder, region: Region) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the images, rows and columns of a region."""
    for image, row in each_row(k, region):
        with k.loop(*region.columns) as column:
            yield image, row, column


def each_vector(k: Builder, span: Span, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Loop over a range in whole vectors, and then over the rest under a mask."""
    whole = span.start + (span.size & -lanes)
    with k.loop(span.start, whole, lanes) as start:
        yield start, None
    with k.when(whole < span.stop):
        yield whole, k.first_lanes(span.stop - whole, lanes)


class PixelTable:
    """For a list of output pixels, their addresses in the outputs and under each tap.

    `entries[line][pixel]` has a line for each output tensor, then one for each tap.
    """

    def __init__(
        self, k: Builder, entries: Pointer, capacity: Value, source: Source, outputs: list[Tensor]
    ) -> None:
        self._k, self._entries, self._source, self._outputs = k, entries, source, outputs
        self._stride = capacity + SPARE_ENTRIES
        self._count = k.counter()

    def _append(self, image: Value, row: Value, columns: Value) -> None:
        k, source, entry = self._k, self._source, self._entries + self._count.get()
        for tensor in self._outputs:
            entry.store(tensor.at(image, row).address(columns * tensor.strides[2]))
            entry += self._stride
        with k.loop(0, source.height.kernel, never_empty=True) as i:
            line = entry + i * source.width.kernel * self._stride
            with k.loop(0, source.width.kernel, never_empty=True) as j:
                found = source.addresses(image, source.row(row, i), source.column(columns, j))
                (line + j * self._stride).store(found)

    def add_pixel(self, image: Value, row: Value, column: Value) -> None:
        """List one pixel."""
        self._append(image, row, column)
        self._count.set(self._count.get() + 1)

    def add_region(self, region: Region) -> None:
        """List all pixels of a region."""
        k, lanes = self._k, self._k.lanes(INDEX)
        for image, row in each_row(k, region):
            with k.loop(*region.columns, lanes) as column:
                self._append(image, row, k.vector(range(lanes), INDEX) + column)
                self._count.set(self._count.get() + k.minimum(region.columns.stop - column, lanes))

    def close(self, tile_rows: int) -> Value:
        """Return the number of pixels, and repeat the last one for tiles that may run past it."""
        k, count, source = self._k, self._count.get(), self._source
        lines = len(self._outputs) + source.height.kernel * source.width.kernel
        with k.when((count - 1).within(tile_rows * tile_rows)), k.loop(0, lines) as line:
            end = self._entries + line * self._stride + count
            end.store(end[-1].splat(8))
        return count

    def inputs(self, tap: Value, pixel: Value) -> Pointer:
        """The address of the input under a tap."""
        entry = self._entries + (tap + len(self._outputs)) * self._stride + pixel
        return entry.load_pointer(self._source.x.element)

    def outputs(self, pixel: Value) -> list[Pointer]:
        """The pixel's address in each output tensor."""
        return [
            (self._entries + line * self._stride + pixel).load_pointer(tensor.element)
            for line, tensor in enumerate(self._outputs)
        ]
