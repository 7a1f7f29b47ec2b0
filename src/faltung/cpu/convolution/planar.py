"""Convolution along the width as stages."""

from __future__ import annotations

from collections.abc import Hashable

from faltung.cpu.convolution.base import Algorithm, Operands, RawWeights
from faltung.cpu.kernels import planar
from faltung.cpu.kernels.depthwise import Side
from faltung.cpu.kernels.epilogue import Operand
from faltung.cpu.linkage import Planes
from faltung.cpu.plan import Stage
from faltung.cpu.staging import Staging
from faltung.cpu.views import View
from faltung.regions import Regions, round_up

_PLANES = (0, 3, 1, 2)


def _by_planes(regions: Regions) -> Regions:
    return Planes._make(regions[axis] for axis in _PLANES)


def _as_planes(view: View) -> View:
    """The view in NCHW order. One in scratch finds its box in that order too."""
    return view.transposed(*_PLANES)._replace(origin=view.origin and _by_planes(view.origin))


def _repeating(operand: Operand[View]) -> View:
    """An operand's tensor, with a stride of zero wherever it is said not to change."""
    *pixels, channel = operand.tensor.strides
    strides = *(stride * operand.per_pixel for stride in pixels), channel * operand.per_channel
    return operand.tensor._replace(strides=strides)


class Planar(Algorithm):
    """Reads the raw weights, and tensors of any layout through planes in scratch."""

    reads_any_layout = writes_any_layout = True
    fetches_ahead = False
    packed_count = 0

    @property
    def packing(self) -> Hashable:
        return None

    def pack(self, w: RawWeights, packed: View, threads: int) -> list[Stage]:
        return []

    def regions(self, threads: int, unit: tuple[int, int] = (1, 1)) -> Regions:
        pixels, _ = self.cut_pixels(threads, unit, (self.schedule.tile.rows, self.width))
        return Regions._make([*pixels, [(0, self.workload.out_channels)]])

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        workload, tile, staging = self.workload, self.schedule.tile, Staging()
        height, width, inputs = workload.height, workload.width, self.group_inputs(regions)
        rows, columns = (
            [(start, start + round_up(stop - start, step)) for start, stop in ranges]
            for ranges, step in ((regions.rows, tile.rows), (regions.columns, self.width))
        )
        slabs = inputs._replace(rows=rows, columns=columns).windows(height, width, clip=False)
        boxes, window = _by_planes(regions), _by_planes(inputs.windows(height, width, clip=False))
        x = staging.read(_as_planes(operands.x), _by_planes(self.inputs(regions)))
        padded = View.private(_by_planes(slabs), x.shape, x.dtype)
        epilogue = operands.epilogue
        planes = tuple(Operand.of(_as_planes(_repeating(o))) for o in epilogue.operands)
        stage = Stage(
            planar.planar,
            boxes,
            x=padded,
            w=operands.w.view,
            y=staging.write(_as_planes(operands.y), boxes),
            epilogue=staging.epilogue(epilogue._replace(operands=planes), boxes),
            height=height,
            width=width,
            group_outputs=workload.group_outputs,
            group_stride=operands.w.group_stride,
            slab=planar.Slab(
                Side(tile.rows, self.schedule.unrolled_rows, height.stride, height.dilation),
                tile.vectors,
            ),
        )
        return staging.around([Stage(planar.copy_planes, window, x=x, y=padded), stage])
