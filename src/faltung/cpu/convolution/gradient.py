"""The weight gradient as steps: partial sums over parts of the pixels, and then their total."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from faltung.cpu import pointwise
from faltung.cpu.convolution.base import ADDRESS, describe_cpu, source_of, staggered, zeros
from faltung.cpu.convolution.depthwise import patch_of
from faltung.cpu.convolution.direct import dense_rows
from faltung.cpu.convolution.winograd import OUTLIER_ERROR, tile_inputs, tilings_of
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels import copy, gradient
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.transforms import CHUNK_BYTES, Tiling
from faltung.cpu.linkage import Ahead, Box
from faltung.cpu.plan import Stage, Step
from faltung.cpu.staging import Staging, fetch_ahead
from faltung.cpu.views import Scratch, View, dense_strides
from faltung.decomposition import Pieces
from faltung.elementwise import Program
from faltung.regions import Ranges, Regions, ceil_div, cut, round_up, split
from faltung.schedule import Schedule, cost
from faltung.schedule.candidates import is_narrow
from faltung.schedule.gradient import choose_gradient, shares
from faltung.workload import Axis, Workload

# The workspace starts with the flag that an outlier raises.
_HEADER_ELEMENTS = 64


def _evenly_spaced(view: View) -> View | None:
    """The view if all its pixels lie one stride apart, with that stride along the columns."""
    flat = view.reshaped((math.prod(view.shape[:3]), view.shape[3]))
    if flat is None or not view.channels_last:
        return None
    return view._replace(strides=(*view.strides[:2], flat.strides[0], 1))


def _fetch_next(*boxes: tuple[View, Regions]) -> tuple[list[Stage], Scratch]:
    return fetch_ahead(boxes[0][1], [(tensor, Ahead._make(regions)) for tensor, regions in boxes])


class _Sums:
    """One schedule's partial sums."""

    def __init__(
        self, workload: Workload, schedule: Schedule, dtype: np.dtype[Any], target: Target
    ) -> None:
        self.workload, self.schedule, self.dtype = workload, schedule, dtype
        self.lanes, self.width = target.lanes(dtype), schedule.tile.width(target.lanes(dtype))
        self.shares = shares(workload, schedule, dtype.itemsize, describe_cpu(target))
        self.tilings = tilings_of(workload, schedule, "gradient") if schedule.transforms else ()
        self.pixels = self._boxes()
        parts = min(self.shares.pixels, math.prod(map(len, self.pixels)))
        rows = workload.taps * workload.group_inputs
        self.shape = parts, workload.groups, rows, round_up(workload.group_outputs, self.width)
        if schedule.algorithm == "depthwise":
            self.shape = parts, 1, rows, workload.out_channels
        self.count = (parts + (parts > 1)) * math.prod(self.shape[1:])

    def _boxes(self) -> list[Ranges]:
        shape, periods, capacity = self.workload.output_shape[:3], [1, 1, 1], self.schedule.depth
        for axis, tiling in enumerate(self.tilings, 1):
            periods[axis], capacity = tiling.period, capacity // tiling.pieces.output_step
        if self.schedule.algorithm == "depthwise":
            capacity *= 2
        sizes = list(map(ceil_div, shape, periods))
        parts = cut(sizes, capacity)
        # Parts of the pixels are whole boxes, so a few boxes must come out even.
        axis = next((i for i in range(3) if parts[i] < sizes[i]), 0)
        if math.prod(parts) < 4 * (wanted := self.shares.pixels):
            others = math.prod(parts) // parts[axis]
            parts[axis] = round_up(parts[axis], wanted // math.gcd(wanted, others))
        return list(map(split, shape, parts, periods))

    def _regions(self, inputs: int, unit: int) -> tuple[Regions, Regions]:
        """Each pairing of a range of a group's `inputs` with one of its outputs, on each side."""
        outputs = self.workload.group_outputs
        pairs = [
            ((g * inputs + a, g * inputs + b), (g * outputs + c, g * outputs + d))
            for g in range(self.workload.groups)
            for a, b in split(inputs, self.shares.inputs, unit)
            for c, d in split(outputs, self.shares.outputs, self.width)
        ]
        left, right = (Regions._make([*self.pixels, side]) for side in zip(*pairs, strict=True))
        return left, right

    def steps(self, x: View, dy: View, workspace: View, dw: View, threads: int) -> list[Step]:
        """The steps that compute `dw`."""
        parts, groups, _, room = self.shape
        size, start = math.prod(self.shape[1:]), workspace.offset + _HEADER_ELEMENTS
        partial = workspace._replace(
            shape=self.shape, strides=dense_strides(self.shape), offset=start
        )
        lower = {"direct": self._direct, "depthwise": self._depthwise, "winograd": self._winograd}
        steps = [Step(lower[self.schedule.algorithm](x, dy, partial, workspace), runs=parts)]
        total = partial._replace(shape=(1, size), strides=(0, 1))
        if parts > 1:
            each, total = (
                total._replace(shape=(parts, size), strides=(size, 1)),
                total._replace(offset=start + parts * size),
            )
            steps += pointwise.reduce("sum", Program(), [each], total, threads, None)
        outputs, *window = dw.shape
        stored = groups, *window, room
        total = total._replace(shape=stored, strides=dense_strides(stored))
        target = dw.reshaped((groups, outputs // groups, *window))
        assert target is not None  # splitting an axis always works
        total = total.sliced(4, 0, outputs // groups).transposed(0, 4, 1, 2, 3)
        return steps + pointwise.copy(total, target, threads)

    def _direct(self, x: View, dy: View, partial: View, _workspace: View) -> list[Stage]:
        workload, staging, stages = self.workload, Staging(), []
        height, width, run = workload.height, workload.width, workload.group_inputs
        rows = workload.taps * run
        inputs, regions = self._regions(rows, self.lanes)
        shape = *dy.shape[:3], rows * workload.groups
        if height.kernel == 1 and not height.padded:
            x, height = (
                x.sliced(1, -height.before, height.output, height.stride),
                Axis(height.output),
            )
        if (
            workload.taps == 1
            and not (height.padded or width.padded)
            and (x.channels_last or width.stride == 1)
        ):
            x = x.sliced(2, -width.before, width.output, width.stride)
            read = x, inputs
            patches = _evenly_spaced(x) or staging.copied(x, inputs)
        else:
            whole = inputs.with_channels(lambda a, _: (a // rows * run, a // rows * run + run))
            read = x, whole.windows(height, width)
            if is_narrow(workload):
                fill, x, height, width = dense_rows(height, width, whole, x, zeros(0, x.dtype))
                stages, run = [fill], workload.width.kernel * run
            else:
                x = staging.read(*read)
            patches = View.private(inputs, shape, self.dtype)
            source = Source._make((x, height, width, zeros(workload.in_channels, x.dtype)))
            stages.append(Stage(copy.gather_patches, inputs, source=source, y=patches, run=run))
        listing, lines = _fetch_next(read, (dy, regions))
        whole_panels = workload.group_outputs % self.width == 0
        stage = Stage(
            gradient.direct_gradient,
            regions,
            patches=patches,
            dy=(whole_panels and _evenly_spaced(dy)) or staging.copied(dy, regions),
            partial=partial,
            inputs=Box(inputs),
            group_outputs=workload.group_outputs,
            tile=self.schedule.tile,
            lines=lines,
        )
        return listing + staging.around([*stages, stage])

    def _depthwise(self, x: View, dy: View, partial: View, _workspace: View) -> list[Stage]:
        workload, staging, patch = self.workload, Staging(), patch_of(self.workload, self.schedule)
        inputs, outputs = workload.group_inputs, workload.group_outputs
        channels = split(
            workload.out_channels, self.shares.outputs, patch.groups(self.lanes) * outputs
        )
        regions = Regions._make([*self.pixels, channels])
        read = regions.with_channels(lambda a, b: (a // outputs * inputs, b // outputs * inputs))
        stage = Stage(
            gradient.depthwise_gradient,
            regions,
            source=source_of(
                workload, staging.read(x, read.windows(workload.height, workload.width))
            ),
            dy=staging.read(dy, regions),
            partial=partial,
            patch=patch,
            ragged=patch.is_ragged(workload.groups, self.lanes),
        )
        return staging.around([stage])

    def _winograd(self, x: View, dy: View, partial: View, workspace: View) -> list[Stage]:
        workload, staging, (down, across) = self.workload, Staging(), self.tilings
        inputs, regions = self._regions(workload.group_inputs, self.lanes)
        positions = down.transform.size * across.transform.size
        pieces = down.pieces.total * across.pieces.total
        images, rows, columns, outputs = regions.extent
        tiles = images * down.most_tiles(rows) * across.most_tiles(columns)
        channels, count = inputs.extent[3], Scratch(1, ADDRESS)
        buffer = Scratch(positions * CHUNK_BYTES // self.dtype.itemsize, self.dtype)

        def domain(height: int, length: int) -> gradient.Domain:
            stride = staggered(length, self.dtype)
            position_stride = staggered(height * stride, self.dtype)
            values = Scratch(positions * position_stride, self.dtype)
            return gradient.Domain._make((values, position_stride, stride))

        def transform(
            boxes: Regions, source: Source, tilings: tuple[Tiling, ...], target: gradient.Domain
        ) -> Stage:
            ragged = any((stop - start) % self.lanes for start, stop in boxes.channels)
            return Stage(
                gradient.transform_tiles, boxes, source=source, down=tilings[0], across=tilings[1],
                ragged=ragged, buffer=buffer, target=target, count=count,
            )  # fmt: skip

        room = round_up(outputs, self.width)
        left = domain(tiles, pieces * channels + -workload.group_inputs % self.lanes)
        right, sums = domain(tiles, room), domain(pieces * channels, room)
        read = x, tile_inputs(workload, self.tilings, inputs, clip=True)
        x, (listing, lines) = staging.read(*read), _fetch_next(read, (dy, regions))
        plain = Workload(images, dy.shape[3], dy.shape[3], 1, Axis(dy.shape[1]), Axis(dy.shape[2]))
        strides = (t.pieces.output_step for t in self.tilings)
        gradients = tuple(
            Tiling(t.transform, Pieces(1, 1, 1, step, step), "output gradient")
            for t, step in zip(self.tilings, strides, strict=True)
        )
        error = cost.relative_error(self.schedule, self.dtype.itemsize)
        limit = down.algorithm.energy_gain * across.algorithm.energy_gain
        limit *= min(OUTLIER_ERROR / error, 1e3) ** 2
        taps = down.transform.r * across.transform.r
        scratch = (
            Scratch(n, self.dtype) for n in (2 * channels, (taps + 1) * staggered(room, self.dtype))
        )
        return listing + staging.around(
            [
                transform(inputs, source_of(workload, x), self.tilings, left),
                transform(regions, source_of(plain, staging.read(dy, regions)), gradients, right),
                Stage(
                    gradient.multiply_tiles, regions, x=left, dy=right, sums=sums, count=count,
                    inputs=Box(inputs), pieces=pieces, positions=positions, tile=self.schedule.tile,
                    lines=lines,
                ),
                Stage(
                    gradient.finish_tiles, regions, sums=sums, partial=partial, inputs=Box(inputs),
                    kernel=(workload.height.kernel, workload.width.kernel),
                    group_inputs=workload.group_inputs, group_outputs=workload.group_outputs,
                    down=down, across=across,
                    alarm=gradient.Alarm._make((workspace, limit, *scratch)),
                ),
            ]
        )  # fmt: skip


class WeightGradient:
    """The gradient of a workload's weights, from its input and the gradient of its output.

    If Winograd's sums show the trace of an outlier, the direct algorithm computes them again.
    """

    def __init__(
        self, workload: Workload, dtype: np.dtype[Any], target: Target, algorithm: str
    ) -> None:
        workload, self._first_taps = (
            workload.trimmed() if algorithm == "auto" else (workload, (0, 0))
        )
        self.workload, cpu = workload, describe_cpu(target)
        self.choice = choose_gradient(workload, dtype, cpu, algorithm)
        schedules = [self.choice.schedule]
        if schedules[0].algorithm == "winograd":
            schedules.append(choose_gradient(workload, dtype, cpu, "direct").schedule)
        self._sums = [_Sums(workload, s, dtype, target) for s in schedules if workload.batch]
        count = max((sums.count for sums in self._sums), default=0)
        self.workspace_bytes = (_HEADER_ELEMENTS + count) * dtype.itemsize

    def __str__(self) -> str:
        return str(self.choice.schedule)

    def steps(self, x: View, dy: View, workspace: View, dw: View, threads: int) -> list[Step]:
        """The steps that fill `dw`, in OHWI order. `workspace` is flat, with any contents."""
        zero = zeros(0, dw.dtype)._replace(shape=(1, 1, 1, 1))
        if not self._sums:
            return pointwise.copy(zero, dw, threads)
        (top, left), (_, rows, columns, _) = self._first_taps, self.workload.weight_shape
        live = dw.sliced(1, top, rows).sliced(2, left, columns)
        steps, *again = (sums.steps(x, dy, workspace, live, threads) for sums in self._sums)
        if live.shape != dw.shape:
            steps = pointwise.copy(zero, dw, threads) + steps
        if not again:
            return steps
        flag = workspace._replace(shape=(1, 1, 1, 1))
        repeated = [step._replace(only_if=flag) for step in again[0]]
        return [*pointwise.copy(zero, flag, threads), *steps, *repeated]
