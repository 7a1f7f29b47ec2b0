"""What the algorithms share when a workload and its schedule become stages."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from faltung.cpu import machine
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels.addresses import SPARE_ENTRIES, Source
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.kernels.packing import Filter
from faltung.cpu.plan import Stage
from faltung.cpu.views import CACHE_LINE_BYTES, Scratch, View
from faltung.regions import Ranges, Regions, ceil_div, round_up, split
from faltung.schedule import Cpu, Schedule, cost
from faltung.schedule.partition import Costs, panel_ranges, partition
from faltung.workload import Workload

ADDRESS = np.dtype(np.int64)


@functools.cache
def describe_cpu(target: Target) -> Cpu:
    """This machine's caches with a target's registers."""
    caches = machine.caches()
    # Without a fused multiply-add, each product needs a register on its way to the sum.
    registers = target.registers - (target.is_x86 and not target.has("fma"))
    sizes = target.vector_bytes, registers, caches.l1, caches.l2
    return Cpu(*sizes, target.sums_bytes, target.sums_words, 16 if target.is_x86 else 31)


@functools.lru_cache(64)
def _zeros(count: int, dtype: np.dtype[Any]) -> View:
    return View(np.zeros(count, dtype), (1, 1, 1, count), (0, 0, 0, 0), dtype)


def zeros(count: int, dtype: np.dtype[Any]) -> View:
    """At least `count` zeros and a vector more, under strides that stay at the first."""
    return _zeros(round_up(count + 64, 1024), dtype)


def source_of(workload: Workload, x: View, padding: View | None = None) -> Source:
    """A workload's input as a kernel's argument."""
    # Tiles overrun the last output. Pixels that only those would read count as padding, since a
    # copy of `x` in scratch need not hold them.
    height, width = (
        axis._replace(size=min(axis.size, max(axis.window(0, axis.output)[1], 0)))
        for axis in (workload.height, workload.width)
    )
    return Source._make((x, height, width, padding or zeros(workload.in_channels, x.dtype)))


def staggered(count: int, dtype: np.dtype[Any]) -> int:
    """Room for `count` elements in an odd number of cache lines, so that sets fill evenly."""
    line = CACHE_LINE_BYTES // dtype.itemsize
    return (ceil_div(count, line) | 1) * line


def address_table(lines: int, capacity: int) -> Scratch:
    """Scratch for the addresses of `capacity` pixels."""
    return Scratch(lines * (capacity + SPARE_ENTRIES), ADDRESS)


class RawWeights(NamedTuple):
    """Raw weights in OHWI order, and the distance between groups (see `packing.Filter`)."""

    view: View
    group_stride: int


class Operands(NamedTuple):
    """The tensors of one convolution. `w` holds the raw weights, and `packed` their packed form."""

    x: View
    w: RawWeights
    packed: View
    y: View
    epilogue: Epilogue[View]
    lines: Scratch | None
    padding: View  # a pixel that stands for those outside the input


class Algorithm(ABC):
    """One way to compute a workload on tensors whose channels are innermost.

    `dtype` is that of the packed weights, of which a vector has `lanes`.
    """

    reads_any_layout = writes_any_layout = False
    fetches_ahead = True
    stores_early = True  # rather than after all of an item's products

    def __init__(
        self, workload: Workload, schedule: Schedule, dtype: np.dtype[Any], target: Target
    ) -> None:
        self.workload, self.schedule, self.dtype = workload, schedule, dtype
        self.lanes = target.lanes(dtype)
        self.sum_type = dtype if dtype.kind == "f" else np.dtype(np.int32)
        self.sum_lanes = target.lanes(self.sum_type)
        self.cpu = describe_cpu(target)
        self.load = cost.load(workload, schedule, dtype.itemsize, self.cpu)

    @property
    def width(self) -> int:
        """The weights of a panel for each input."""
        return self.schedule.tile.width(self.lanes)

    @property
    def panel_outputs(self) -> int:
        """The output channels that a full panel serves."""
        return self.width

    @property
    def packing(self) -> Hashable:
        """What decides the packed form of given weights."""
        return self.width, self.schedule.tile.fold

    @property
    def period(self) -> tuple[int, int]:
        """The rows and columns at whose multiples a region must start."""
        return 1, 1

    @property
    def panels(self) -> int:
        """The panels of all groups."""
        return self.workload.groups * ceil_div(self.workload.group_outputs, self.width)

    @property
    @abstractmethod
    def packed_count(self) -> int:
        """The elements of the packed weights."""

    @abstractmethod
    def pack(self, w: RawWeights, packed: View, threads: int) -> list[Stage]:
        """The stage that packs the weights, if they need it."""

    @abstractmethod
    def regions(self, threads: int, unit: tuple[int, int] = (1, 1)) -> Regions:
        """The work items, whose rows and columns start at multiples of `unit` and of `period`."""

    @abstractmethod
    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        """The stages that compute the regions."""

    def inputs(self, regions: Regions) -> Regions:
        """The parts of the input that the stages read."""
        return self.group_inputs(regions).windows(self.workload.height, self.workload.width)

    def group_inputs(self, regions: Regions, per_group: int = 0) -> Regions:
        """The same pixels, with the input channels of the groups that the outputs belong to."""
        inputs, outputs = per_group or self.workload.group_inputs, self.workload.group_outputs
        return regions.with_channels(
            lambda start, stop: (start // outputs * inputs, ceil_div(stop, outputs) * inputs)
        )

    def filter(self, w: RawWeights) -> Filter:
        """The weights as a kernel's argument."""
        return Filter._make((w.view, self.workload.group_outputs, w.group_stride))

    def cut_pixels(
        self, threads: int, unit: tuple[int, int], grain: tuple[int, int], copies: int = 1
    ) -> tuple[list[Ranges], int]:
        """Ranges of images, rows and columns at multiples of both steps, and parts of panels."""
        load, shape = self.load, self.workload.output_shape[:3]
        steps = 1, *map(math.lcm, unit, grain)
        sizes = tuple(map(ceil_div, shape, steps))
        each = load.units / math.prod(sizes)  # units of the load in one step
        # Only many threads make items smaller than a register tile.
        least = (self.schedule.tile.rows - 1) / each if threads > 2 and self.schedule.depth else 0
        costs = Costs(load.costs.unit * each, load.costs.panel, load.costs.product * each, least)
        capacity, pixels = max(int(load.capacity / each), 1), math.prod(shape) / math.prod(sizes)
        parts, panel_parts = partition(sizes, capacity, load.panels, costs, threads, copies, pixels)
        return list(map(split, shape, parts, steps)), panel_parts

    def packing_regions(self, w: RawWeights, threads: int) -> Regions:
        """Ranges of input channels and of panels, each with a few thousand weights or more."""
        workload = self.workload
        items = min(ceil_div(self.packed_count, 8192), max(4 * threads, self.packed_count >> 20))
        channels = panel_ranges(workload.groups, workload.group_outputs, self.width, items)
        inputs = split(w.view.shape[3], items // len(channels), self.schedule.tile.fold)
        return Regions([(0, 1)], [(0, 1)], inputs, channels)
