"""Convolution whose groups are narrower than a vector, of which depthwise is the usual case.

Each lane is one output channel, and a vector holds as many whole groups as fit. A constant shuffle
brings each lane the inputs of its group.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import INDEX, Pointer, Value
from faltung.cpu.kernels.addresses import Source, each_row
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, channel_mask, pixel_tensors
from faltung.cpu.linkage import Region, Tensor


@dataclass(frozen=True)
class Strip:
    """A run of `pixels` outputs in a row, the window along it, and the channels of a group."""

    pixels: int
    kernel: int
    stride: int
    dilation: int
    group_inputs: int
    group_outputs: int

    def groups(self, lanes: int) -> int:
        """The number of groups in a vector."""
        return lanes // max(self.group_inputs, self.group_outputs)

    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each input column that is read, the outputs and taps that read it."""
        readers = defaultdict(list)
        for pixel in range(self.pixels):
            for tap in range(self.kernel):
                readers[pixel * self.stride + tap * self.dilation].append((pixel, tap))
        return dict(sorted(readers.items()))


def depthwise(
    k: Builder,
    region: Region,
    *,
    source: Source,
    packed: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    strip: Strip,
    ragged: bool,
    table: Pointer,
) -> None:
    """`y = epilogue(x * w)`, with weights packed as `[vector][tap][input]`.

    Channels are innermost in all tensors. `table` is scratch for the addresses under a strip.
    """
    lanes, readers, height = k.lanes(y.element), strip.readers(), source.height
    groups, columns = strip.groups(lanes), list(readers)
    inputs, outputs = groups * strip.group_inputs, groups * strip.group_outputs
    picks = [min(lane // strip.group_outputs, groups - 1) * strip.group_inputs for lane in range(lanes)]
    row_weights = strip.kernel * strip.group_inputs * lanes

    for image, row in each_row(k, region):
        with k.loop(*region.columns, strip.pixels) as first:
            with k.loop(0, height.kernel, never_empty=True) as i:
                for j in range(0, len(columns), 4):
                    under = k.vector((columns + columns[:3])[j : j + 4], INDEX) + source.column(first, 0)
                    entries = source.addresses(image, source.row(row, i), under)
                    (table + i * len(columns) + j).store(entries)
            # Outputs past the edge are written onto the last one inside, which then follows.
            targets = [k.minimum(first + p, region.columns.stop - 1) for p in range(strip.pixels)]
            pixels = [[t.at(image, row, at) for t in pixel_tensors(y, epilogue)] for at in targets]

            with k.loop(*region.channels, outputs, never_empty=True) as channel:
                vector, count = channel // outputs, k.minimum(region.channels.stop - channel, outputs)
                present = count // strip.group_outputs * strip.group_inputs
                mask = channel_mask(k, present, lanes, ragged=ragged)
                sums = [Variable(k.constant(0, y.element.times(lanes))) for _ in targets]
                with k.loop(0, height.kernel, never_empty=True) as i:
                    weights = packed.base + (vector * height.kernel + i) * row_weights
                    for j, uses in enumerate(readers.values()):
                        pixel = (table + i * len(columns) + j).load_pointer(y.element)
                        loaded = (pixel + vector * inputs).load(lanes, mask)
                        for c in range(strip.group_inputs):
                            x = loaded.shuffle([pick + c for pick in picks])
                            for p, tap in uses:
                                w = (weights + (tap * strip.group_inputs + c) * lanes).load(lanes)
                                sums[p].set(k.multiply_add(x, w, sums[p].get()))
                mask = channel_mask(k, count, lanes, ragged=ragged)
                finisher = Finisher(k, epilogue, channel, mask)
                for total, output in reversed(list(zip(sums, pixels, strict=True))):
                    finisher.store(total.get(), output)
