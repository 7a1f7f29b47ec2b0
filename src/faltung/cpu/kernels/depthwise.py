"""Convolution whose groups are narrower than a vector, of which depthwise is the usual case.

Each lane is one output channel, and a vector holds as many whole groups as fit. A constant shuffle
brings each lane the inputs of its group.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import INDEX, Pointer, Type, Value
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, channel_mask, pixel_tensors
from faltung.cpu.linkage import Region, Span, Tensor


@dataclass(frozen=True)
class Side:
    """`outputs` along an axis that lie `spacing` apart, and the taps of their window."""

    outputs: int
    kernel: int
    stride: int
    dilation: int
    spacing: int = 1

    def each_first(self, k: Builder, outputs: Span) -> Iterator[Value]:
        """Loop over the first outputs of the patches, which interleave, in a range."""
        with k.loop(*outputs, self.outputs * self.spacing) as start:
            if self.spacing == 1:
                yield start
            else:
                with k.loop(start, k.minimum(start + self.spacing, outputs.stop)) as first:
                    yield first

    def place(self, k: Builder, first: Value, output: int, outputs: Span) -> Value:
        """Where an output goes: past the end of the range, onto the first, which then follows."""
        position = first + output * self.spacing
        return k.where(position < outputs.stop, position, first)

    @property
    def single(self) -> Side:
        """The window of one output."""
        return dataclasses.replace(self, outputs=1)

    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each input position that is read, the outputs and taps that read it."""
        readers = defaultdict(list)
        for output in range(self.outputs):
            for tap in range(self.kernel):
                readers[output * self.spacing * self.stride + tap * self.dilation].append(
                    (output, tap)
                )
        return dict(sorted(readers.items()))


@dataclass(frozen=True)
class Patch:
    """The outputs whose sums stay in registers, and the channels of a group.

    `down` covers either the window's whole height, or one row of it, which a loop then repeats.
    """

    down: Side
    across: Side
    group_inputs: int
    group_outputs: int

    def height(self, source: Source) -> int:
        """The window's height, as a constant if the patch covers it."""
        return self.down.kernel if self.down.kernel > 1 else source.height.kernel

    def groups(self, lanes: int) -> int:
        """The number of groups in a vector."""
        return lanes // max(self.group_inputs, self.group_outputs)

    def picks(self, lanes: int) -> list[int]:
        """For each lane of outputs, the lane of its group's first input."""
        last = self.groups(lanes) - 1
        return [min(lane // self.group_outputs, last) * self.group_inputs for lane in range(lanes)]

    def is_ragged(self, groups: int, lanes: int) -> bool:
        """Whether some vector of inputs or outputs is not full."""
        each = self.groups(lanes)
        return groups % each != 0 or each * min(self.group_inputs, self.group_outputs) != lanes


def _add_product(k: Builder, total: Value, x: Value, w: Value) -> Value:
    """`total + x * w`, where an integer `x` has nothing in the upper half of its lanes."""
    if total.type.is_float:
        return k.multiply_add(x, w, total)
    if k.target.is_x86:  # which is quicker at 16-bit products than at 32-bit ones
        return k.dot(total, x.bitcast(Type("i", 16)), w.bitcast(Type("i", 16)))
    return total + x * w


def _list_inputs(
    k: Builder, source: Source, patch: Patch, corner: tuple[Value, Value, Value], table: Pointer
) -> None:
    """Fill `table[row][column]` with the addresses of the inputs under a patch."""
    image, row, column = corner
    lanes, columns = k.lanes(INDEX), list(patch.across.readers())
    left = source.column(column, 0)
    with k.loop(0, patch.height(source), patch.down.kernel, never_empty=True) as first_tap:
        for i, offset in enumerate(patch.down.readers()):
            for j in range(0, len(columns), lanes):
                under = k.vector((columns * lanes)[j : j + lanes], INDEX) + left
                entries = source.addresses(image, source.row(row, first_tap) + offset, under)
                (table + (first_tap + i) * len(columns) + j).store(entries)


def depthwise(
    k: Builder,
    region: Region,
    *,
    source: Source,
    packed: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    patch: Patch,
    ragged: bool,
    table: Pointer,
) -> None:
    """`y = epilogue(x * w)`, with weights packed as `[vector][tap][input]`.

    Channels are innermost in all tensors. `table` is scratch for the addresses under a patch.
    """
    lanes, down, across = k.lanes(packed.element), patch.down, patch.across
    groups, rows, columns = patch.groups(lanes), down.readers(), across.readers()
    inputs, outputs = groups * patch.group_inputs, groups * patch.group_outputs
    picks = patch.picks(lanes)
    tap_stride = patch.group_inputs * lanes
    cells = list(itertools.product(range(down.outputs), range(across.outputs)))

    def add_products(vector: Value, first_tap: Value, mask: Value | None) -> None:
        weights = packed.base + (vector * source.height.kernel + first_tap) * (
            across.kernel * tap_stride
        )
        for (i, row_uses), (j, column_uses) in itertools.product(
            enumerate(rows.values()), enumerate(columns.values())
        ):
            pixel = (table + (first_tap + i) * len(columns) + j).load_pointer(source.x.element)
            loaded = (pixel + vector * inputs).load(lanes, mask)
            if not loaded.type.is_float:
                loaded = loaded.to(packed.element)
            for c in range(patch.group_inputs):
                x = loaded.shuffle([pick + c for pick in picks])
                for (p, row_tap), (q, column_tap) in itertools.product(row_uses, column_uses):
                    tap = (row_tap * across.kernel + column_tap) * tap_stride
                    w = (weights + tap + c * lanes).load(lanes)
                    sums[p, q].set(k.in_order(_add_product(k, sums[p, q].get(), x, w)))

    def each_patch() -> Iterator[tuple[Value, Value, Value]]:
        with k.loop(*region.images) as image:
            for row in down.each_first(k, region.rows):
                for column in across.each_first(k, region.columns):
                    yield image, row, column

    source = source.within(k, region)
    for image, row, column in each_patch():
        _list_inputs(k, source, patch, (image, row, column), table)
        pixels = {
            (p, q): [
                tensor.at(
                    image,
                    down.place(k, row, p, region.rows),
                    across.place(k, column, q, region.columns),
                )
                for tensor in pixel_tensors(y, epilogue)
            ]
            for p, q in reversed(cells)
        }
        vector = k.counter(region.channels.start // outputs)
        with k.loop(*region.channels, outputs, never_empty=True) as channel:
            count = k.minimum(region.channels.stop - channel, outputs)
            present = count // patch.group_outputs * patch.group_inputs
            sums = {cell: Variable(k.constant(0, packed.element.times(lanes))) for cell in cells}
            with k.loop(0, patch.height(source), down.kernel, never_empty=True) as first_tap:
                add_products(
                    vector.get(), first_tap, channel_mask(k, present, lanes, ragged=ragged)
                )
            finisher = Finisher(k, epilogue, channel, channel_mask(k, count, lanes, ragged=ragged))
            for cell, pixel in pixels.items():
                finisher.store(sums[cell].get(), pixel)
            vector.set(vector.get() + 1)
