"""Convolution with a few channels, vectorised along the width, as for image filters.

Its tensors are in NCHW order, so the region's last three axes are channels, rows and columns.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import Value
from faltung.cpu.kernels.addresses import each_pixel, each_vector
from faltung.cpu.kernels.copy import copy_run
from faltung.cpu.kernels.depthwise import Side
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, pixel_tensors
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.workload import Axis


@dataclass(frozen=True)
class Slab:
    """The sums in registers: some rows by `vectors`. `down.kernel` rows of taps are unrolled."""

    down: Side
    vectors: int


def copy_planes(k: Builder, region: Region, *, x: Tensor, y: Tensor) -> None:
    """`y = x`, and zero outside its rows and columns. Columns are consecutive in both."""
    lanes, columns = k.lanes(y.element), region[3]
    left, right = (
        k.minimum(k.maximum(edge, columns.start), columns.stop) for edge in (0, x.shape[3])
    )
    for position in each_pixel(k, region):
        row, stop = y.at(*position), k.where(position[2].within(x.shape[2]), left, right)
        for gap in Span(columns.start, stop), Span(right, columns.stop):
            for at, mask in each_vector(k, gap, lanes):
                (row + at).store(k.constant(0, y.element.times(lanes)), mask)
        copy_run(k, x.at(*position) + stop, row + stop, right - stop)


def planar(
    k: Builder,
    region: Region,
    *,
    x: Tensor,
    w: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    height: Axis,
    width: Axis,
    group_outputs: Value,
    group_stride: Value,
    slab: Slab,
) -> None:
    """`y = epilogue(x * w)` with a stride of 1 across, and raw OHWI weights.

    `x` holds its padding, and can be read for whole slabs.
    """
    lanes, down, (_, channels, rows, columns) = k.lanes(x.element), slab.down, region
    cells = list(itertools.product(range(down.outputs), range(slab.vectors)))
    with (
        k.loop(*region.images) as image,
        k.loop(*rows, down.outputs) as row,
        k.loop(*channels) as channel,
        k.loop(*columns, slab.vectors * lanes) as column,
    ):
        group = channel // group_outputs
        kernel = w.base + group * group_stride + channel % group_outputs * w.strides[0]
        corner = x.at(image, group * w.shape[3], row * height.stride - height.before)
        sums = {cell: Variable(k.constant(0, x.element.times(lanes))) for cell in cells}
        with (
            k.loop(0, w.shape[3], never_empty=True) as c,
            k.loop(0, height.kernel, down.kernel, never_empty=True) as first,
            k.loop(0, width.kernel, never_empty=True) as j,
        ):
            taps = kernel + first * w.strides[1] + j * w.strides[2] + c * w.strides[3]
            weights = [taps[i * w.strides[1]].splat(lanes) for i in range(down.kernel)]
            top = corner + c * x.strides[1] + first * height.dilation * x.strides[2]
            top += column + j * width.dilation - width.before
            for (offset, uses), v in itertools.product(down.readers().items(), range(slab.vectors)):
                inputs = (top + offset * x.strides[2] + v * lanes).load(lanes)
                for r, i in uses:
                    sums[r, v].set(k.in_order(k.multiply_add(inputs, weights[i], sums[r, v].get())))

        # The sums go through memory, so that a short loop can finish those inside the region.
        totals = k.stack(x.element.times(lanes), len(cells))
        for number, cell in enumerate(cells):
            (totals + number * lanes).store(sums[cell].get())
        inside = Span(column, k.minimum(column + slab.vectors * lanes, columns.stop))
        with k.loop(0, k.minimum(rows.stop - row, down.outputs)) as line:
            pixel = [tensor.at(image, channel, row + line) for tensor in pixel_tensors(y, epilogue)]
            for at, mask in each_vector(k, inside, lanes):
                total = (totals + line * (slab.vectors * lanes) + at - column).load(lanes)
                Finisher(k, epilogue, at, mask).store(total, pixel)
