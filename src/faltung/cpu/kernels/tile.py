"""The register tile: the one inner loop behind direct, im2col and Winograd convolution.

Weights are packed in *panels* of `tile.vectors` vectors of output channels, in reading order:

    panel[d][v][lane]    for each step d of the sum

Under a fold, `fold` steps share the vectors, and a channel's steps lie in neighbouring lanes.
A group whose output channels do not fill its last panel repeats its last channel there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import BYTE, FLOAT32, INT32, Index, Pointer, Type, Value
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, channel_mask
from faltung.cpu.linkage import Span, Tensor
from faltung.cpu.views import CACHE_LINE_BYTES
from faltung.schedule.records import Tile


class Panel(NamedTuple):
    """A panel's number among all, its group, its first output channel and how many it has."""

    number: Value
    group: Value
    channel: Value
    channels: Value


def each_panel(k: Builder, channels: Span, group_outputs: Value, width: Index) -> Iterator[Panel]:
    """Loop over the panels of `width` in a range of output channels that starts at one."""
    per_group = (group_outputs + (width - 1)) // width
    position = Variable(channels.start)
    with k.repeat() as stop_if:
        channel = position.get()
        stop_if(channel >= channels.stop)
        group, within = channel // group_outputs, channel % group_outputs
        count = k.minimum(k.minimum(group_outputs - within, channels.stop - channel), width)
        yield Panel(group * per_group + within // width, group, channel, count)
        position.set(channel + count)


class Lookahead:
    """Fetches streams of memory at an even pace: from each start, some bytes a step of the sum."""

    def __init__(self, streams: Sequence[tuple[Pointer, Value]], fetches: int = 1) -> None:
        self._streams = [(Variable(start.cast(BYTE)), pace) for start, pace in streams]
        self._fetches = fetches

    @staticmethod
    def of_block(k: Builder, tile: Tile, count: Value, block: Pointer) -> Lookahead:
        """Fetches the next block of weights while `count` rows go through this one."""
        step_bytes = tile.vectors * k.target.vector_bytes
        fetches = 2 if step_bytes > 2 * CACHE_LINE_BYTES else 1
        shares = (count + (tile.rows - 1)) // tile.rows * fetches
        return Lookahead([(block, (shares + (step_bytes - 1)) // shares)], fetches)

    def step(self) -> None:
        """Keep up with one step of the sum."""
        for position, pace in self._streams * self._fetches:
            position.get().prefetch(level=2)
            position.set(position.get() + pace)


def _spread(inputs: Pointer, fold: int, lanes: int) -> Value:
    """The next `fold` inputs, repeated to fill a vector."""
    if inputs.element.is_float:
        return inputs.load(fold).splat(lanes)
    return inputs.load(fold).bitcast(INT32).splat(lanes // fold).bitcast(inputs.element)


def sum_type(factor: Type) -> Type:
    """The type in which products are added up."""
    return factor if factor.is_float else INT32


def add_product(k: Builder, total: Value, x: Value, w: Value) -> Value:
    """`total + x * w`. An integer lane takes the products of all the numbers in it."""
    return k.multiply_add(x, w, total) if total.type.is_float else k.dot(total, x, w)


class Sums:
    """The sums of `rows` rows of a tile, in registers, which start at zero."""

    def __init__(self, k: Builder, tile: Tile, rows: int, element: Type) -> None:
        self._k, self._tile, self.rows, self.lanes = k, tile, rows, k.lanes(element)
        zero = k.constant(0, element.times(self.lanes))
        self._sums = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(rows)]

    def channels(self, row: int) -> list[Value]:
        """A row's sums with one channel a lane: the lanes of a fold are added up."""
        vectors = [total.get() for total in self._sums[row]]
        even, odd = (list(range(first, 2 * self.lanes, 2)) for first in (0, 1))
        for _ in range(self._tile.fold.bit_length() - 1 if vectors[0].type.is_float else 0):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
        return vectors

    def _cells(self, rows: Sequence[Pointer]) -> Iterator[tuple[Variable[Value], Pointer]]:
        for sums, row in zip(self._sums, rows, strict=True):
            for v, total in enumerate(sums):
                yield total, row + v * self.lanes

    def add_products(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        depth: Index,
        ahead: Lookahead | None,
        strides: tuple[Index, Index] | None = None,
    ) -> None:
        """`sums[r][v] += rows[r][d] * panel[d][v]` for each d below `depth`, at least 1.

        `strides` are those of d in the rows and the panel, where these are not packed.
        """
        k, tile = self._k, self._tile
        lanes = k.lanes(panel.element)
        row_stride, panel_stride = strides or (1, tile.width(lanes))
        with k.loop(0, depth, tile.fold, never_empty=True) as d:
            step = panel + d * panel_stride
            weights = [(step + v * lanes).load(lanes) for v in range(tile.vectors)]
            if ahead is not None:
                ahead.step()
            for sums, row in zip(self._sums, rows, strict=True):
                x = _spread(row + d * row_stride, tile.fold, lanes)
                for total, w in zip(sums, weights, strict=True):
                    total.set(add_product(k, total.get(), x, w))

    def finish(
        self, panel: Panel, epilogue: Epilogue[Tensor], pixels: list[list[Pointer]], *, ragged: bool
    ) -> None:
        """Store each row through an epilogue, the first row last."""
        rows = [self.channels(row) for row in range(self.rows)]
        for v, totals in enumerate(zip(*rows, strict=True)):
            mask = channel_mask(self._k, panel.channels - v * self.lanes, self.lanes, ragged=ragged)
            finisher = Finisher(self._k, epilogue, panel.channel + v * self.lanes, mask)
            for total, pixel in reversed(list(zip(totals, pixels, strict=True))):
                finisher.store(total, pixel)

    def prefetch(self, rows: Sequence[Pointer]) -> None:
        """Start fetching the memory of partial sums."""
        for _, cell in self._cells(rows):
            cell.prefetch(write=True)

    def load(self, rows: Sequence[Pointer]) -> None:
        """Carry on from partial sums in memory."""
        for total, cell in self._cells(rows):
            total.set(cell.load(self.lanes))

    def add_from(self, rows: Sequence[Pointer]) -> None:
        """Add partial sums from memory."""
        for total, cell in self._cells(rows):
            total.set(total.get() + cell.load(self.lanes))

    def rescale(self, offsets: Pointer, scales: Pointer) -> None:
        """Replace integer sums with the bits of `(sum + offset) * scale` in float32, by channel."""
        for v, totals in enumerate(zip(*self._sums, strict=True)):
            offset, scale = ((row + v * self.lanes).load(self.lanes) for row in (offsets, scales))
            for total in totals:
                total.set(((total.get() + offset).to(FLOAT32) * scale).bitcast(INT32))

    def store(self, rows: Sequence[Pointer]) -> None:
        """Write the sums as whole vectors."""
        for total, cell in self._cells(rows):
            cell.store(total.get())


def each_tile(k: Builder, tile: Tile, count: Value, element: Type) -> Iterator[tuple[Value, Sums]]:
    """Loop over `count` rows in tiles, yielding the first row of each and its sums.

    The body is generated twice, for `tile.rows` and for one row fewer, which between them make up
    all but a few small counts exactly. For those, up to `tile.rows - 2` rows past the end are run.
    """
    tiles = (count + (tile.rows - 1)) // tile.rows
    boundary = k.maximum(count - tiles * (tile.rows - 1), 0) * tile.rows
    for rows, start, stop in (tile.rows, k.index(0), boundary), (tile.rows - 1, boundary, count):
        with k.loop(start, stop, rows) as first:
            yield first, Sums(k, tile, rows, element)
