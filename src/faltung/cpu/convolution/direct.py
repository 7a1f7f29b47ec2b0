"""Direct and im2col convolution as stages."""

from __future__ import annotations

from typing import Any

from faltung.cpu.convolution.base import Algorithm, Operands, address_table, zeros
from faltung.cpu.kernels import copy, direct, packing
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.plan import Stage
from faltung.cpu.views import Scratch, View
from faltung.regions import Regions, ceil_div, split
from faltung.schedule.partition import panel_ranges, partition
from faltung.schedule.records import Tile
from faltung.workload import Axis


def product(
    algorithm: Algorithm, tile: Tile, taps: int, run: int, depth: int, capacity: int
) -> tuple[Any, ...]:
    """The fields of a `direct.Product` that sums `depth` steps at a time, or about that."""
    outputs, width = algorithm.workload.group_outputs, tile.vectors * algorithm.lanes
    tap_block = max(min(round(depth / run), taps), 1)
    run_block = ceil_div(run, max(round(run / depth), 1))
    table = address_table(taps + 2, capacity)
    partial = Scratch((capacity + tile.rows) * width, algorithm.dtype)
    ragged = outputs % width != 0
    return tile, ragged, outputs, taps, run, tap_block, run_block, capacity, table, partial


class Direct(Algorithm):
    """Reads each tap's inputs where they lie."""

    @property
    def packed_count(self) -> int:
        return self.panels * self.width * self.workload.taps * self.workload.group_inputs

    def pack(self, w: View, packed: View, threads: int) -> Stage:
        return Stage(
            packing.pack_direct,
            self.packing_regions(threads),
            w=w,
            packed=packed,
            tile=self.schedule.tile,
            group_outputs=self.workload.group_outputs,
            panel_outputs=self.width,
        )

    def regions(self, threads: int) -> Regions:
        workload, load = self.workload, self.load
        sizes = workload.output_shape[:3]
        parts, panel_parts = partition(sizes, load.capacity, load.panels, load.costs, threads)
        channels = panel_ranges(workload.groups, workload.group_outputs, self.width, panel_parts)
        return Regions._make([*map(split, sizes, parts), channels])

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        workload = self.workload
        run = workload.group_inputs
        return [self._sum(regions, operands, operands.x, workload.height, workload.width, run)]

    def _sum(
        self, regions: Regions, operands: Operands, x: View, height: Axis, width: Axis, run: int
    ) -> Stage:
        taps, schedule = height.kernel * width.kernel, self.schedule
        fields = product(self, schedule.tile, taps, run, schedule.depth, regions.pixels)
        padding = zeros(run * self.workload.groups if height.padded or width.padded else 0, x.dtype)
        return Stage(
            direct.direct,
            regions,
            source=Source._make((x, height, width, padding)),
            packed=operands.packed,
            y=operands.y,
            epilogue=operands.epilogue,
            product=direct.Product._make(fields),
        )


class Narrow(Direct):
    """For a few input channels: with a region's inputs packed densely, a row of taps is one run."""

    reads_any_layout = True

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        height, width, x = self.workload.height, self.workload.width, operands.x
        window = self.group_inputs(regions).windows(height, width, clip=False)
        staged = View.private(window, x.shape, x.dtype)
        method = copy.Method.between(x, staged)
        fill = Stage(copy.copy_with_border, window, x=x, y=staged, method=method)
        # In coordinates that start at the padding, every pixel that is read exists.
        padded = staged.sliced(1, -height.before, 1).sliced(2, -width.before, 1)
        rows = Axis(height.size + height.before + height.after, height.kernel, height.stride)
        columns = Axis(width.size + width.before + width.after, 1, width.stride)
        run = width.kernel * self.workload.in_channels
        return [fill, self._sum(regions, operands, padded, rows, columns, run)]


class Im2col(Direct):
    """Copies a region's windows into scratch, and runs a 1x1 convolution over that."""

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        workload = self.workload
        run = workload.taps * workload.group_inputs
        *pixels, _ = workload.output_shape
        boxes = self.group_inputs(regions, run)
        patches = View.private(boxes, (*pixels, run * workload.groups), self.dtype)
        gather = Stage(
            copy.gather_patches,
            boxes,
            source=Source._make(self.source(operands.x)),
            y=patches,
            group_inputs=workload.group_inputs,
        )
        return [
            gather,
            self._sum(regions, operands, patches, Axis(pixels[1]), Axis(pixels[2]), run),
        ]
