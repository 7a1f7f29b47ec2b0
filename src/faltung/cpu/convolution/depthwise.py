"""Depthwise and other narrow-group convolution as stages."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from faltung.cpu.convolution.base import Algorithm, Operands, RawWeights, address_table, source_of
from faltung.cpu.kernels import depthwise, packing
from faltung.cpu.plan import Stage
from faltung.cpu.views import View
from faltung.regions import Regions, ceil_div, split
from faltung.schedule import Schedule
from faltung.schedule.candidates import output_spacing
from faltung.workload import Workload


def patch_of(
    workload: Workload, schedule: Schedule, spacings: tuple[int, int] = (1, 1)
) -> depthwise.Patch:
    """The outputs and taps that the kernel unrolls."""
    height, width = workload.height, workload.width
    down = depthwise.Side(1, 1, 1, 1)
    if schedule.unrolled_rows:
        down = depthwise.Side(
            schedule.unrolled_rows, height.kernel, height.stride, height.dilation, spacings[0]
        )
    across = depthwise.Side(
        schedule.tile.rows, width.kernel, width.stride, width.dilation, spacings[1]
    )
    return depthwise.Patch(down, across, workload.group_inputs, workload.group_outputs)


class Depthwise(Algorithm):
    """A panel is one vector of whole groups."""

    fetches_ahead = False  # with so few products, that takes 1.5 times as long (Zen 5)

    @functools.cached_property
    def _patch(self) -> depthwise.Patch:
        spacings = output_spacing(self.workload.height), output_spacing(self.workload.width)
        return patch_of(self.workload, self.schedule, spacings)

    @property
    def panel_outputs(self) -> int:
        return self._patch.groups(self.lanes) * self.workload.group_outputs

    @property
    def packing(self) -> Hashable:
        return "depthwise"

    @property
    def packed_count(self) -> int:
        return self.load.panels * self.lanes * self.workload.taps * self.workload.group_inputs

    def pack(self, w: RawWeights, packed: View, threads: int) -> list[Stage]:
        workload = self.workload
        parts = min(threads, ceil_div(self.packed_count, 8192))
        channels = split(workload.out_channels, parts, self.panel_outputs)
        stage = Stage(
            packing.pack_direct,
            Regions([(0, 1)], [(0, 1)], [(0, workload.group_inputs)], channels),
            weights=self.filter(w),
            packed=packed,
            tile=self.schedule.tile,
            group_outputs=workload.out_channels,
            panel_outputs=self.panel_outputs,
        )
        return [stage]

    def regions(self, threads: int, unit: tuple[int, int] = (1, 1)) -> Regions:
        down, across = self._patch.down, self._patch.across
        pixels, parts = self.cut_pixels(
            threads, unit, (down.outputs * down.spacing, across.outputs * across.spacing)
        )
        return Regions._make(
            [*pixels, split(self.workload.out_channels, parts, self.panel_outputs)]
        )

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        workload, patch = self.workload, self._patch
        stage = Stage(
            depthwise.depthwise,
            regions,
            source=source_of(workload, operands.x, operands.padding),
            packed=operands.packed,
            y=operands.y,
            epilogue=operands.epilogue,
            patch=patch,
            ragged=patch.is_ragged(workload.groups, self.lanes),
            table=address_table(
                workload.height.kernel * patch.down.outputs, len(patch.across.readers())
            ),
        )
        return [stage]
