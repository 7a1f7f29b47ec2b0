"""Winograd convolution as stages: survey the inputs, convolve, repair what an outlier spoiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np

from faltung.cpu.convolution.base import (
    ADDRESS,
    Algorithm,
    Operands,
    RawWeights,
    source_of,
    staggered,
)
from faltung.cpu.convolution.direct import product
from faltung.cpu.kernels import guard, packing, winograd
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.transforms import CHUNK_BYTES, Tiling
from faltung.cpu.plan import Stage
from faltung.cpu.views import Scratch, View
from faltung.decomposition import decompose
from faltung.regions import Regions, ceil_div, round_up, split
from faltung.schedule import Schedule, cost
from faltung.schedule.records import Tile
from faltung.workload import Workload

# The error that an outlier may cause elsewhere, over the largest output that it does not touch.
OUTLIER_ERROR = 1e-3
# Repairs are rare, so their tile is small and quick to compile.
_REPAIR_TILE = Tile(4, 2)
_REPAIR_PIXELS = 256
_REPAIR_DEPTH = 128


def tilings_of(
    workload: Workload, schedule: Schedule, role: Literal["forward", "integer", "gradient"]
) -> tuple[Tiling, ...]:
    """The tiles down and across."""
    axes = zip((workload.height, workload.width), schedule.transforms, strict=True)
    return tuple(Tiling(transform, decompose(axis, transform.r), role) for axis, transform in axes)


def outlier_headroom(schedule: Schedule, dtype: np.dtype[Any]) -> float:
    """How many times its usual energy a tile may hold before errors pass `OUTLIER_ERROR`."""
    return min(OUTLIER_ERROR / cost.relative_error(schedule, dtype.itemsize), 1e3) ** 2


def tile_inputs(
    workload: Workload, tilings: tuple[Tiling, ...], regions: Regions, *, clip: bool
) -> Regions:
    """The inputs of whole tiles, under a kernel that zeros have filled up to whole pieces."""
    rows, columns = (
        [(start, round_up(stop, tiling.period)) for start, stop in ranges]
        for ranges, tiling in zip(regions[1:3], tilings, strict=True)
    )
    height = workload.height._replace(kernel=tilings[0].pieces.kernel)
    width = workload.width._replace(kernel=tilings[1].pieces.kernel)
    return regions._replace(rows=rows, columns=columns).windows(height, width, clip=clip)


class Winograd(Algorithm):
    """A work item is a box of tiles and some panels of one group, or a bundle of narrow groups."""

    stores_early = False

    @functools.cached_property
    def _tilings(self) -> tuple[Tiling, ...]:
        return tilings_of(
            self.workload, self.schedule, "forward" if self.dtype.kind == "f" else "integer"
        )

    @functools.cached_property
    def _bundle(self) -> int:
        return cost.bundle(self.workload, self.schedule, self.dtype.itemsize, self.cpu)

    @property
    def _positions(self) -> int:
        return math.prod(transform.size for transform in self.schedule.transforms)

    @property
    def _steps(self) -> int:
        run = round_up(self.workload.group_inputs, self.schedule.tile.fold)
        return run * math.prod(tiling.pieces.total for tiling in self._tilings)

    @property
    def _position_stride(self) -> int:
        return staggered(self.panels * self.width * self._steps, self.dtype)

    @property
    def packed_count(self) -> int:
        return self._positions * self._position_stride

    def pack(self, w: RawWeights, packed: View, threads: int) -> list[Stage]:
        down, across = self._tilings
        stage = Stage(
            packing.pack_winograd,
            self.packing_regions(w, threads),
            weights=self.filter(w),
            packed=packed,
            tile=self.schedule.tile,
            down=down,
            across=across,
            position_stride=self._position_stride,
        )
        return [stage]

    @property
    def packing(self) -> Hashable:
        return self.width, self._tilings

    @property
    def period(self) -> tuple[int, int]:
        down, across = self._tilings
        return down.period, across.period

    def regions(self, threads: int, unit: tuple[int, int] = (1, 1)) -> Regions:
        workload = self.workload
        pixels, panel_parts = self.cut_pixels(
            threads, unit, self.period, workload.groups // self._bundle
        )
        outputs = workload.group_outputs * self._bundle
        # A bundle stays whole: the outlier guard must see the same inputs for any thread count.
        panel_parts = panel_parts if self._bundle == 1 else 1
        channels = [
            (first + start, first + stop)
            for first in range(0, workload.out_channels, outputs)
            for start, stop in split(outputs, panel_parts, self.width)
        ]
        return Regions._make([*pixels, channels])

    def inputs(self, regions: Regions) -> Regions:
        return tile_inputs(self.workload, self._tilings, self.group_inputs(regions), clip=True)

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        source = source_of(self.workload, operands.x, operands.padding)
        if self.dtype.kind != "f":  # exact, so there is nothing to guard
            return [self._convolve(regions, source, operands)]
        lists = (Scratch(3 * regions.pixels + 1, ADDRESS) for _ in range(2))
        findings = guard.Findings._make(guard.PixelList._make([words]) for words in lists)
        return [
            self._survey(regions, source, findings),
            self._convolve(regions, source, operands),
            self._repair(regions, source, findings, operands),
        ]

    def _survey(self, regions: Regions, source: Source, findings: guard.Findings) -> Stage:
        workload, (down, across) = self.workload, self._tilings
        _, rows, columns, _ = tile_inputs(workload, self._tilings, regions, clip=False).extent
        stride = round_up(columns + 4, 8)
        maps = (
            Scratch(lines * stride, np.dtype(np.float64)) for lines in (rows, down.transform.m + 2)
        )
        # The error estimate holds where all pixels have one energy, and grows with its root.
        usual = self._positions * down.pieces.total * across.pieces.total / workload.taps
        return Stage(
            guard.survey,
            regions,
            source=source,
            down=down,
            across=across,
            group_inputs=workload.group_inputs,
            group_outputs=workload.group_outputs,
            ragged=workload.group_inputs % self.lanes != 0,
            limit=usual * outlier_headroom(self.schedule, self.dtype),
            energy=guard.EnergyMap._make((*maps, stride)),
            findings=findings,
        )

    def _convolve(self, regions: Regions, source: Source, operands: Operands) -> Stage:
        workload, (down, across), tile = self.workload, self._tilings, self.schedule.tile
        images, rows, columns, channels = regions.extent
        tiles = images * down.most_tiles(rows) * across.most_tiles(columns)
        capacity = min(tiles, self.load.capacity)
        # A piece's last vector is written whole, so there is room for it after the last piece too.
        input_stride = self._row_stride(
            self._steps * self._bundle
            + self.lanes
            - 1
            - (workload.group_inputs * self._bundle - 1) % self.lanes,
            self.dtype,
        )
        product_stride = self._row_stride(round_up(channels, self.width), self.sum_type)
        rows_run = max(capacity + 1, ceil_div(capacity, tile.rows) * (tile.rows - 1))
        slot_stride = staggered(
            rows_run * max(input_stride // tile.fold, product_stride), self.sum_type
        )
        block = (
            capacity,
            Scratch((self._positions + 1) * slot_stride + tile.rows * input_stride, self.sum_type),
            slot_stride,
            input_stride,
            product_stride,
            Scratch(self._positions * CHUNK_BYTES // self.sum_type.itemsize, self.sum_type),
            Scratch(3 * tiles, ADDRESS),
            operands.lines,
        )
        counts = workload.group_inputs, workload.group_outputs
        full = down.pieces.full(workload.height.kernel), across.pieces.full(workload.width.kernel)
        weights = operands.packed, self._position_stride, self._steps, self.schedule.depth, full
        output_lanes = self.lanes // tile.fold
        input_lanes = output_lanes * min(tile.fold, 2)  # integers are transformed in 16 bits
        return Stage(
            winograd.winograd,
            regions,
            source=source,
            weights=winograd.PackedWeights._make(weights),
            y=operands.y,
            epilogue=operands.epilogue,
            down=down,
            across=across,
            groups=winograd.Groups._make(
                (*counts, counts[0] % input_lanes != 0, counts[1] % output_lanes != 0)
            ),
            tile=tile,
            block=winograd.Block._make(block),
            quantizer=self._quantizer(operands.packed),
        )

    def _quantizer(self, _packed: View) -> winograd.Quantizer | None:
        """The tables that take transformed inputs to 8 bits, if they are to go there."""
        return None

    def _row_stride(self, count: int, dtype: np.dtype[Any]) -> int:
        """Rows that lie a kilobyte or more apart would compete for a few cache sets."""
        if count * dtype.itemsize < 1024:
            return round_up(count, self.lanes * self.dtype.itemsize // dtype.itemsize)
        return staggered(count, dtype)

    def _repair(
        self, regions: Regions, source: Source, findings: guard.Findings, operands: Operands
    ) -> Stage:
        workload, width = self.workload, _REPAIR_TILE.vectors * self.lanes
        run = workload.group_inputs
        steps, depth = (workload.taps, run), min(run, _REPAIR_DEPTH)
        fields = product(
            _REPAIR_TILE,
            self.lanes,
            workload.group_outputs,
            steps,
            depth,
            _REPAIR_PIXELS,
            self.dtype,
            operands.epilogue,
        )
        return Stage(
            guard.repair,
            regions,
            source=source,
            weights=self.filter(operands.w),
            y=operands.y,
            epilogue=operands.epilogue,
            findings=findings,
            product=fields._replace(
                ragged=workload.group_outputs % width != 0 or self.width % width != 0
            ),
            block=Scratch(2 * _REPAIR_DEPTH * width, self.dtype),
        )
