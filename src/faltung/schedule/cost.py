"""Estimates of a schedule's time and rounding error, made without running anything."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from faltung.decomposition import decompose
from faltung.regions import ceil_div
from faltung.schedule.candidates import growth, is_narrow, output_spacing, products_along
from faltung.schedule.partition import Costs
from faltung.schedule.records import Cpu, Schedule, Tile
from faltung.workload import Workload

# For one core of a Zen 5 while all are busy. The rates are measured, and the other numbers fitted
# to the even rows of `faltung bench choices`.
PRODUCTS_PER_CYCLE = 2  # vector multiply-adds
MEMORY_BYTES_PER_CYCLE = 5.3
CACHED_BYTES_PER_CYCLE = 24  # from the last cache
TRANSFORM_CYCLES = 4.0  # for each vector that enters or leaves the transformed domain
PIECE_CYCLES = 3.0  # for the addresses of each position of each piece
SURVEY_CYCLES = 12.0  # for each input pixel that the outlier guard looks at
STREAMING_SHARE = 0.25  # of the time to fetch weights from the last cache that is not hidden
SKIPPING_SHARE = 0.62  # of the dense time, on the usual output of a ReLU


class Load(NamedTuple):
    """A layer as units of pixels times panels of weights, with what each costs.

    `capacity` is the number of units that one pass over the weights should serve.
    """

    units: int
    panels: int
    capacity: int
    costs: Costs
    weight_bytes: int

    @property
    def cycles(self) -> float:
        """The time of the whole layer on one core, in a network that has evicted its weights."""
        passes = ceil_div(self.units, self.capacity)
        work = passes * self.costs.of(self.units / max(passes, 1), self.panels)
        fetch = self.weight_bytes / MEMORY_BYTES_PER_CYCLE
        return max(work, fetch) + 0.1 * min(work, fetch)


def _product_cycles(tile: Tile, steps: int, runs: int) -> float:
    """The cycles of one row of a tile, for a sum that is read in some runs."""
    # A lone vector of outputs waits for the loads of its inputs.
    multiply = steps / tile.fold * max(tile.vectors, 1.4) / PRODUCTS_PER_CYCLE
    return multiply + 1.5 * runs + tile.vectors * tile.fold


def _direct(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Load:
    tile, lanes = schedule.tile, cpu.vector_bytes // itemsize
    steps = workload.taps * workload.group_inputs
    panels = workload.groups * ceil_div(workload.group_outputs, tile.width(lanes))
    runs = workload.height.kernel if is_narrow(workload) else workload.taps
    advance = math.prod(min(a.stride, a.kernel) for a in (workload.height, workload.width))
    pixel_bytes = workload.in_channels * itemsize * advance
    unit = 0.5 * runs
    if schedule.algorithm == "im2col":
        copies = workload.groups * workload.taps * (8 + 2 * ceil_div(workload.group_inputs, lanes))
        runs, pixel_bytes, unit = 1, steps * workload.groups * itemsize, copies
    panel_bytes = steps * tile.width(lanes) * itemsize
    # The pixels' inputs and addresses stay in the second cache while the panels pass. But a pass
    # has to serve enough pixels to hide the streaming of the weights.
    capacity = min(max(cpu.l2_bytes // 3 // (pixel_bytes + 8 * runs), 128), 768)
    capacity = max(min(capacity, cpu.l2_bytes // (8 * runs)), tile.rows)
    panel = 0.5 * panel_bytes / CACHED_BYTES_PER_CYCLE
    costs = Costs(unit + pixel_bytes / 64, panel, _product_cycles(tile, steps, runs))
    return Load(workload.pixels, panels, capacity, costs, panels * panel_bytes)


def _depthwise(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Load:
    pixels, lanes = schedule.tile.rows, cpu.vector_bytes // itemsize
    groups = lanes // max(workload.group_inputs, workload.group_outputs)
    rows, height, width = max(schedule.unrolled_rows, 1), workload.height, workload.width
    patches, loads = workload.batch, 1
    for axis, count in (height, rows), (width, pixels):
        spacing = output_spacing(axis)
        patches *= spacing * ceil_div(ceil_div(axis.output, spacing), count)
        reach = (count - 1) * spacing * axis.stride + axis.span
        loads *= min(ceil_div(reach, spacing), count * axis.kernel)
    products = workload.taps * workload.group_inputs * (rows * pixels + 1)
    # Patches that read very many lines lose some to conflicts in the first cache.
    product = products / PRODUCTS_PER_CYCLE + loads * (1.0 if loads < 80 else 1.2) + rows * pixels
    capacity = max(cpu.l2_bytes // 4 // (rows * pixels * workload.in_channels * itemsize), 16)
    panels = ceil_div(workload.groups, groups)
    return Load(patches, panels, capacity, Costs(30 + loads / 2, 50, product), 0)


def _planar(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Load:
    tile, lanes, height = schedule.tile, cpu.vector_bytes // itemsize, workload.height
    slabs = workload.batch * ceil_div(height.output, tile.rows)
    slabs *= ceil_div(workload.width.output, tile.width(lanes))
    unrolled, vectors = schedule.unrolled_rows, tile.rows * tile.vectors
    # A load is seldom aligned, so it takes a whole cycle.
    loads = min((tile.rows - 1) * height.stride + unrolled, tile.rows * unrolled) * tile.vectors
    steps = workload.taps // unrolled * workload.group_inputs
    product = steps * (max(unrolled * vectors / PRODUCTS_PER_CYCLE, loads) + 2) + 4 * vectors + 20
    # Interleaved channels are taken apart, and put together, an element at a time.
    planes = workload.in_channels * height.stride, workload.out_channels
    unit = vectors * sum(count * (3 if count == 1 else lanes) for count in planes)
    capacity = max(cpu.l2_bytes // 8 // (vectors * cpu.vector_bytes * sum(planes)), 1)
    return Load(slabs, 1, capacity, Costs(unit, 0, product * workload.out_channels), 0)


def tiles_along(workload: Workload, schedule: Schedule) -> list[int]:
    """The number of Winograd tiles down and across one image."""
    counts = []
    for axis, transform in zip((workload.height, workload.width), schedule.transforms, strict=True):
        phases = decompose(axis, transform.r).output_step
        periods, rest = divmod(axis.output, transform.m * phases)
        counts.append(periods * phases + min(rest, phases))
    return counts


def bundle(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> int:
    """How many groups Winograd transforms together, so that narrow ones fill its loops."""
    width = schedule.tile.width(cpu.vector_bytes // itemsize)
    one_piece = winograd_steps(workload, schedule) == workload.group_inputs
    if workload.group_outputs % width or schedule.tile.fold > 1 or not one_piece:
        return 1
    most = 4 * cpu.vector_bytes // itemsize // max(workload.group_inputs, workload.group_outputs)
    return max(n for n in range(1, max(most, 1) + 1) if workload.groups % n == 0)


def least_item_elements(workload: Workload, schedule: Schedule) -> int:
    """The inputs and outputs of Winograd's smallest work item, which a dilation spreads out."""
    inputs, outputs = workload.group_inputs, workload.group_outputs
    for axis, transform in zip((workload.height, workload.width), schedule.transforms, strict=True):
        period = transform.m * decompose(axis, transform.r).output_step
        start, stop = axis.window(0, period)
        inputs, outputs = inputs * min(stop - start, axis.size), outputs * min(period, axis.output)
    return inputs + outputs


def winograd_steps(workload: Workload, schedule: Schedule) -> int:
    """The length of the sum at each position of a tile."""
    axes = zip((workload.height, workload.width), schedule.transforms, strict=True)
    return workload.group_inputs * math.prod(decompose(axis, t.r).total for axis, t in axes)


def _winograd(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Load:
    """The load of one group."""
    tile, lanes = schedule.tile, cpu.vector_bytes // itemsize
    positions = math.prod(transform.size for transform in schedule.transforms)
    steps, outputs = winograd_steps(workload, schedule), workload.group_outputs
    panels = ceil_div(outputs, tile.width(lanes))
    panel_bytes = positions * steps * tile.width(lanes) * itemsize
    tile_bytes = positions * max(steps, outputs) * itemsize
    streamed = panels * panel_bytes > cpu.l2_bytes // 2
    # More tiles than fit the second cache cost less than another pass over large weights.
    capacity = 8 * tile.rows
    if panels * panel_bytes > 4 * cpu.l2_bytes:
        capacity = min(max(8 * cpu.l2_bytes // tile_bytes, capacity), 17 * tile.rows)
    pieces = steps // workload.group_inputs
    vectors = pieces * ceil_div(workload.group_inputs, lanes)
    tiles = workload.batch * math.prod(tiles_along(workload, schedule))
    inputs = (
        math.prod(t.m for t in schedule.transforms) * workload.height.stride * workload.width.stride
    )
    overhead = positions * pieces * PIECE_CYCLES + inputs * SURVEY_CYCLES + 100
    together = bundle(workload, schedule, itemsize, cpu)
    unit = positions * vectors * TRANSFORM_CYCLES + overhead / together
    axes = zip((workload.height, workload.width), schedule.transforms, strict=True)
    share = math.prod(products_along(axis, t) for axis, t in axes) / (positions * pieces)
    panel_bytes = round(panel_bytes * share)
    product = positions * (
        share * _product_cycles(tile, steps, 1) + tile.vectors * TRANSFORM_CYCLES
    )
    panel = panel_bytes / CACHED_BYTES_PER_CYCLE * STREAMING_SHARE * (1 if streamed else 0.25)
    tiles = max(tiles, ceil_div(tiles, tile.rows) * (tile.rows - 1))  # register tiles run whole
    return Load(tiles, panels, capacity, Costs(unit, panel, product), panels * panel_bytes)


@functools.lru_cache(4096)
def load(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Load:
    """The work of a schedule; for Winograd, of one group."""
    model = {"winograd": _winograd, "depthwise": _depthwise, "planar": _planar}.get(
        schedule.algorithm, _direct
    )
    return model(workload, schedule, itemsize, cpu)


def cycles(
    workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu, rectified: bool = False
) -> float:
    """The estimated time on one core. It ignores the thread count, so results cannot follow it."""
    copies = workload.groups if schedule.algorithm == "winograd" else 1
    work = load(workload, schedule, itemsize, cpu)
    if rectified and schedule.skips:
        work = work._replace(costs=work.costs._replace(product=work.costs.product * SKIPPING_SHARE))
    return copies * work.cycles


def packing_cycles(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> float:
    """The time to write packed weights, as far as they are too large to stay near the cores."""
    copies = workload.groups if schedule.algorithm == "winograd" else 1
    size = copies * load(workload, schedule, itemsize, cpu).weight_bytes
    # A line is read from memory before it is written back.
    return max(size - 4 * cpu.l2_bytes, 0) * 2 / MEMORY_BYTES_PER_CYCLE


def relative_error(schedule: Schedule, itemsize: int) -> float:
    """The largest error over the largest output that ordinary data should show."""
    epsilon = 2.0 ** {4: -24, 8: -53}[itemsize]
    return 0.6 * epsilon * growth(schedule) * math.sqrt(max(schedule.depth, 16))
