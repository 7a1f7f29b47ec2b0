"""A weight gradient's partial sums in Winograd's transformed domain."""

from __future__ import annotations

import functools
import math

from faltung.cpu.convolution.base import ADDRESS, source_of, staggered
from faltung.cpu.convolution.partial_sums import PartialSums, fetch_next
from faltung.cpu.convolution.winograd import outlier_headroom, tile_inputs, tilings_of
from faltung.cpu.kernels import gradient
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.transforms import CHUNK_BYTES, Tiling
from faltung.cpu.linkage import Box
from faltung.cpu.plan import Stage
from faltung.cpu.staging import Staging
from faltung.cpu.views import Scratch, View
from faltung.decomposition import Pieces
from faltung.regions import Regions, round_up
from faltung.workload import Axis, Workload


class WinogradSums(PartialSums):
    """Adds the products of transformed tiles of `x` and `dy`, and transforms back once a part."""

    @functools.cached_property
    def _tilings(self) -> tuple[Tiling, ...]:
        return tilings_of(self.workload, self.schedule, "gradient")

    @property
    def _positions(self) -> int:
        return math.prod(transform.size for transform in self.schedule.transforms)

    def _grain(self) -> tuple[tuple[int, int], int]:
        down, across = self._tilings
        interleaved = down.pieces.output_step * across.pieces.output_step
        return (down.period, across.period), self.schedule.depth // interleaved

    def _domain(self, height: int, length: int) -> gradient.Domain:
        """Scratch for a matrix at each position of the tile."""
        stride = staggered(length, self.dtype)
        position_stride = staggered(height * stride, self.dtype)
        values = Scratch(self._positions * position_stride, self.dtype)
        return gradient.Domain._make((values, position_stride, stride))

    def _alarm(self, flag: View, inputs: int, outputs: int) -> gradient.Alarm:
        """The outlier check of a work item with room for so many channels."""
        down, across = self._tilings
        usual = down.algorithm.energy_gain * across.algorithm.energy_gain
        limit = usual * outlier_headroom(self.schedule, self.dtype)
        taps = down.transform.r * across.transform.r
        counts = 2 * inputs, (taps + 1) * staggered(outputs, self.dtype)
        return gradient.Alarm._make((flag, limit, *(Scratch(n, self.dtype) for n in counts)))

    def _stages(self, x: View, dy: View, partial: View, flag: View) -> list[Stage]:
        workload, staging, (down, across) = self.workload, Staging(), self._tilings
        inputs, regions = self._regions(workload.group_inputs, self.lanes)
        pieces = down.pieces.total * across.pieces.total
        images, rows, columns, outputs = regions.extent
        tiles = images * down.most_tiles(rows) * across.most_tiles(columns)
        channels, room = inputs.extent[3], round_up(outputs, self.width)
        count = Scratch(1, ADDRESS)
        buffer = Scratch(self._positions * CHUNK_BYTES // self.dtype.itemsize, self.dtype)

        def transform(
            boxes: Regions, source: Source, tilings: tuple[Tiling, ...], target: gradient.Domain
        ) -> Stage:
            return Stage(
                gradient.transform_tiles,
                boxes,
                source=source,
                down=tilings[0],
                across=tilings[1],
                ragged=any((stop - start) % self.lanes for start, stop in boxes.channels),
                buffer=buffer,
                target=target,
                count=count,
            )

        left = self._domain(tiles, pieces * channels + -workload.group_inputs % self.lanes)
        right, sums = self._domain(tiles, room), self._domain(pieces * channels, room)
        read = x, tile_inputs(workload, self._tilings, inputs, clip=True)
        x, (listing, lines) = staging.read(*read), fetch_next(read, (dy, regions))
        plain = Workload(images, dy.shape[3], dy.shape[3], 1, Axis(dy.shape[1]), Axis(dy.shape[2]))
        dy_tilings = tuple(map(_of_output_gradient, self._tilings))
        transforms = [
            transform(inputs, source_of(workload, x), self._tilings, left),
            transform(regions, source_of(plain, staging.read(dy, regions)), dy_tilings, right),
        ]
        multiply = Stage(
            gradient.multiply_tiles,
            regions,
            x=left,
            dy=right,
            sums=sums,
            count=count,
            inputs=Box(inputs),
            pieces=pieces,
            positions=self._positions,
            tile=self.schedule.tile,
            lines=lines,
        )
        finish = Stage(
            gradient.finish_tiles,
            regions,
            sums=sums,
            partial=partial,
            inputs=Box(inputs),
            kernel=(workload.height.kernel, workload.width.kernel),
            group_inputs=workload.group_inputs,
            group_outputs=workload.group_outputs,
            down=down,
            across=across,
            alarm=self._alarm(flag, channels, room),
        )
        return listing + staging.around([*transforms, multiply, finish])


def _of_output_gradient(tiling: Tiling) -> Tiling:
    """The same tiles over `dy`, which is one piece."""
    step = tiling.pieces.output_step
    return Tiling(tiling.transform, Pieces(1, 1, 1, step, step), "output gradient")
