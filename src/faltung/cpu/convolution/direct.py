"""Direct, narrow and im2col convolution as stages."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from faltung.cpu.convolution.base import (
    Algorithm,
    Operands,
    RawWeights,
    address_table,
    source_of,
)
from faltung.cpu.kernels import copy, direct, narrow, packing
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.kernels.product import Product
from faltung.cpu.plan import Stage
from faltung.cpu.views import Scratch, View
from faltung.regions import Regions, ceil_div, round_up
from faltung.schedule.partition import panel_ranges
from faltung.schedule.records import Tile
from faltung.workload import Axis


def product(
    tile: Tile,
    lanes: int,
    outputs: int,
    steps: tuple[int, int],
    depth: int,
    capacity: int,
    dtype: np.dtype[Any],
    epilogue: Epilogue[View],
    skips: bool = False,
) -> Product:
    """A sum over `steps`, which is (taps, inputs under each), about `depth` at a time.

    `lanes` and `dtype` are those of the sums.
    """
    taps, run = steps[0], round_up(steps[1], tile.fold)
    tap_block = max(min(round(depth / run), taps), 1)
    run_block = round_up(ceil_div(run, max(round(run / depth), 1)), tile.fold)
    table = address_table(taps + 1 + len(epilogue.pixel_tensors), capacity)
    partial = Scratch(
        (capacity + tile.rows) * tile.vectors * lanes * (tile.sweep_panels if skips else 1), dtype
    )
    width = tile.width(lanes * (1 if dtype.kind == "f" else tile.fold))
    sizes = steps[1], outputs, taps, run, tap_block, run_block, capacity
    ragged = outputs % width != 0 or width % lanes != 0
    return Product._make((tile, ragged, skips, *sizes, table, partial))


def dense_rows(
    height: Axis, width: Axis, regions: Regions, x: View, padding: View, spare: int = 0
) -> tuple[Stage, View, Axis, Axis]:
    """A stage that packs the inputs of some regions densely, with their padding, and the result.

    Under the two axes that go with it, a whole row of the kernel is one tap. `spare` elements
    more can be read.
    """
    window = regions.windows(height, width, clip=False)
    staged = View.private(window, x.shape, x.dtype, spare)
    fill = Stage(
        copy.copy_with_border,
        window,
        x=x,
        y=staged,
        method=copy.Method.between(x, staged),
        padding=padding,
    )
    # In coordinates that start at the padding, every pixel that is read exists.
    padded = staged.sliced(1, -height.before, 1).sliced(2, -width.before, 1)
    rows = Axis(height.size + height.before + height.after, height.kernel, height.stride)
    return fill, padded, rows, Axis(width.size + width.before + width.after, 1, width.stride)


class Direct(Algorithm):
    """Reads each tap's inputs where they lie."""

    @property
    def runs(self) -> tuple[int, int]:
        """The number of runs of consecutive inputs in one sum, and their length."""
        return self.workload.taps, self.workload.group_inputs

    @property
    def packing(self) -> Hashable:
        taps, run = self.runs
        return super().packing, self.schedule.skips, taps * round_up(run, self.schedule.tile.fold)

    @property
    def packed_count(self) -> int:
        taps, run = self.runs
        flags = self.schedule.skips  # one for each panel
        return self.panels * (self.width * taps * round_up(run, self.schedule.tile.fold) + flags)

    def pack(self, w: RawWeights, packed: View, threads: int) -> list[Stage]:
        regions, flags = self.packing_regions(w, threads), None
        if self.schedule.skips:
            regions = regions._replace(columns=[(0, self.workload.group_inputs)])
            flags = packed._replace(offset=packed.offset + self.packed_count - self.panels)
        stage = Stage(
            packing.pack_direct,
            regions,
            weights=self.filter(w),
            packed=packed,
            tile=self.schedule.tile,
            group_outputs=self.workload.group_outputs,
            panel_outputs=self.width,
            flags=flags,
        )
        return [stage]

    def regions(self, threads: int, unit: tuple[int, int] = (1, 1)) -> Regions:
        workload, (pixels, parts) = self.workload, self.cut_pixels(threads, unit, (1, 1))
        width = self.width * (self.schedule.tile.sweep_panels if self.schedule.skips else 1)
        if ceil_div(workload.group_outputs, width) < parts:
            width = self.width
        channels = panel_ranges(workload.groups, workload.group_outputs, width, parts)
        return Regions._make([*pixels, channels])

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        workload = self.workload
        return [self._sum(regions, operands, operands.x, workload.height, workload.width)]

    def _sum(
        self, regions: Regions, operands: Operands, x: View, height: Axis, width: Axis
    ) -> Stage:
        fields = product(
            self.schedule.tile,
            self.sum_lanes,
            self.workload.group_outputs,
            self.runs,
            self.schedule.depth,
            regions.pixels,
            self.sum_type,
            operands.epilogue,
            self.schedule.skips,
        )
        return Stage(
            direct.direct,
            regions,
            source=Source._make((x, height, width, operands.padding)),
            packed=operands.packed,
            y=operands.y,
            epilogue=operands.epilogue,
            product=fields,
            lines=operands.lines,
        )


class Narrow(Direct):
    """For a few input channels: with a region's inputs packed densely, a row of taps is one run."""

    reads_any_layout = True

    @property
    def runs(self) -> tuple[int, int]:
        return self.workload.height.kernel, self.workload.width.kernel * self.workload.in_channels

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        height, width, boxes = self.workload.height, self.workload.width, self.group_inputs(regions)
        tile, step = self.schedule.tile, width.stride * self.workload.in_channels
        fill, x, _, _ = dense_rows(
            height, width, boxes, operands.x, operands.padding, tile.rows * step
        )
        ragged = self.workload.out_channels % self.width != 0 or self.width % self.sum_lanes != 0
        stage = Stage(
            narrow.narrow,
            regions,
            x=x,
            height=height,
            run=round_up(self.runs[1], tile.fold),
            packed=operands.packed,
            y=operands.y,
            epilogue=operands.epilogue,
            strip=narrow.Strip(tile, step, ragged),
            lines=operands.lines,
        )
        return [fill, stage]


class Im2col(Direct):
    """Copies a region's windows into scratch, and runs a 1x1 convolution over that."""

    @property
    def runs(self) -> tuple[int, int]:
        return 1, self.workload.taps * self.workload.group_inputs

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        workload, run = self.workload, self.runs[1]
        images, rows, columns, _ = workload.output_shape
        boxes, shape = (
            self.group_inputs(regions, run),
            (images, rows, columns, run * workload.groups),
        )
        patches = View.private(boxes, shape, operands.x.dtype)
        source = source_of(workload, operands.x, operands.padding)
        gather = Stage(
            copy.gather_patches, boxes, source=source, y=patches, run=workload.group_inputs
        )
        return [gather, self._sum(regions, operands, patches, Axis(rows), Axis(columns))]
