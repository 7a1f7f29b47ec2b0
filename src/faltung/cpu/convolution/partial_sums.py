"""A weight gradient's sums over parts of the pixels and their total, without a transform."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from faltung.cpu import pointwise
from faltung.cpu.convolution.base import describe_cpu, source_of, zeros
from faltung.cpu.convolution.depthwise import patch_of
from faltung.cpu.convolution.direct import dense_rows
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels import copy, gradient
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.linkage import Ahead, Box
from faltung.cpu.plan import Stage, Step
from faltung.cpu.staging import Staging, fetch_ahead
from faltung.cpu.views import Scratch, View, dense_strides
from faltung.elementwise import Program
from faltung.regions import Ranges, Regions, ceil_div, cut, round_up, split
from faltung.schedule import Schedule
from faltung.schedule.candidates import is_narrow
from faltung.schedule.gradient import shares
from faltung.workload import Axis, Workload

# The workspace starts with the flag that an outlier raises.
HEADER_ELEMENTS = 64


def _evenly_spaced(view: View) -> View | None:
    """The view if all its pixels lie one stride apart, with that stride along the columns."""
    flat = view.reshaped((math.prod(view.shape[:3]), view.shape[3]))
    if flat is None or not view.channels_last:
        return None
    return view._replace(strides=(*view.strides[:2], flat.strides[0], 1))


def fetch_next(*boxes: tuple[View, Regions]) -> tuple[list[Stage], Scratch]:
    """`fetch_ahead` for what the next work item reads of each tensor."""
    return fetch_ahead(boxes[0][1], [(tensor, Ahead._make(regions)) for tensor, regions in boxes])


class PartialSums(ABC):
    """One algorithm's sums over parts of the pixels. They take `count` elements of workspace."""

    def __init__(
        self, workload: Workload, schedule: Schedule, dtype: np.dtype[Any], target: Target
    ) -> None:
        self.workload, self.schedule, self.dtype = workload, schedule, dtype
        self.lanes, self.width = target.lanes(dtype), schedule.tile.width(target.lanes(dtype))
        self.shares = shares(workload, schedule, dtype.itemsize, describe_cpu(target))
        self.pixels = self._boxes()
        parts = min(self.shares.pixels, math.prod(map(len, self.pixels)))
        rows = workload.taps * workload.group_inputs
        matrices, columns = self._matrices()
        self.shape = parts, matrices, rows, columns
        self.count = (parts + (parts > 1)) * math.prod(self.shape[1:])

    def _matrices(self) -> tuple[int, int]:
        """The number of matrices in a part, and their room for output channels."""
        return self.workload.groups, round_up(self.workload.group_outputs, self.width)

    def _grain(self) -> tuple[tuple[int, int], int]:
        """The rows and columns of a unit of pixels, and the most units in a box."""
        return (1, 1), self.schedule.depth

    @abstractmethod
    def _stages(self, x: View, dy: View, partial: View, flag: View, /) -> list[Stage]:
        """The stages that add a box to its part of `partial`. An outlier may raise the `flag`."""

    def _boxes(self) -> list[Ranges]:
        unit, capacity = self._grain()
        shape, periods = self.workload.output_shape[:3], (1, *unit)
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
        size, start = math.prod(self.shape[1:]), workspace.offset + HEADER_ELEMENTS
        partial = workspace._replace(
            shape=self.shape, strides=dense_strides(self.shape), offset=start
        )
        steps = [Step(self._stages(x, dy, partial, workspace), runs=parts)]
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


class DirectSums(PartialSums):
    """Gathers the patches of a box, and multiplies them with `dy` in the register tile."""

    def _stages(self, x: View, dy: View, partial: View, _flag: View) -> list[Stage]:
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
        listing, lines = fetch_next(read, (dy, regions))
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


class DepthwiseSums(PartialSums):
    """A vector holds several narrow groups, so all of them share one matrix."""

    def _matrices(self) -> tuple[int, int]:
        return 1, self.workload.out_channels

    def _grain(self) -> tuple[tuple[int, int], int]:
        return (1, 1), 2 * self.schedule.depth

    def _stages(self, x: View, dy: View, partial: View, _flag: View) -> list[Stage]:
        workload, staging, patch = self.workload, Staging(), patch_of(self.workload, self.schedule)
        inputs, outputs = workload.group_inputs, workload.group_outputs
        channels = split(
            workload.out_channels, self.shares.outputs, patch.groups(self.lanes) * outputs
        )
        regions = Regions._make([*self.pixels, channels])
        read = regions.with_channels(lambda a, b: (a // outputs * inputs, b // outputs * inputs))
        read = read.windows(workload.height, workload.width)
        listing, lines = fetch_next((x, read), (dy, regions))
        stage = Stage(
            gradient.depthwise_gradient,
            regions,
            source=source_of(workload, staging.read(x, read)),
            dy=staging.read(dy, regions),
            partial=partial,
            patch=patch,
            ragged=patch.is_ragged(workload.groups, self.lanes),
            lines=lines,
        )
        return listing + staging.around([stage])
