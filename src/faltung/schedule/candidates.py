"""The schedules that can serve a workload, each with the reason if it may not."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from faltung.decomposition import decompose, longest_piece
from faltung.regions import ceil_div, round_up
from faltung.schedule.records import SKIPPING_DEPTH, Cpu, Schedule, Tile, Transform
from faltung.winograd import error_growth
from faltung.workload import Axis, Workload

# Transforms of more points round too badly in float32.
LARGEST_TRANSFORM = 8
# The depthwise kernel is unrolled over a row of the window and the inputs of a group.
LONGEST_DEPTHWISE_ROW = 64
# The outlier guard maps all inputs under a set of interleaved tiles.
LARGEST_TILE_REACH = 1 << 22
# The first layer of a network, whose window is summed a row at a time.
MOST_NARROW_CHANNELS = 4
# A sum that is carried on from block to block keeps its error under 1e-5 up to this length.
LONGEST_CARRIED_SUM = 16384


@functools.lru_cache(1024)
def register_tile(outputs: int, lanes: int, cpu: Cpu, folds: int = 1) -> Tile:
    """The tile that gets through `outputs` channels in the fewest cycles a pixel.

    Its fold divides `folds`.
    """

    def tile(vectors: int, fold: int) -> Tile:
        # Beside the sums there are `vectors` weights and one input. Each row also needs a general
        # register, of which x86 can spare eight, or six when prefetching keeps up with wide panels.
        # Arm has them to spare, but small maps cannot be made up of tiles of more than ten rows.
        most = 10 if cpu.general_registers > 16 else 8 if vectors < 3 else 6
        return Tile(min((cpu.registers - 1) // vectors - 1, most), vectors, fold)

    def cost(tile: Tile) -> float:
        loads = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        return round_up(outputs, tile.width(lanes)) * (1 + loads**2 / 3) * (1 + tile.fold / 12)

    vectors = range(1, 6 if cpu.registers >= 32 else 4)
    usable = [fold for fold in (1, 2, 4) if folds % fold == 0 and fold <= lanes // 2] or [1]
    return min((tile(count, fold) for fold in usable for count in vectors), key=cost)


def _depth(steps: int, tile: Tile, cpu: Cpu) -> int:
    """Equal blocks of the sum whose weights take about two thirds of the first cache."""
    most = cpu.l1_bytes * 2 // 3 * tile.fold // (tile.vectors * cpu.vector_bytes)
    return ceil_div(steps, ceil_div(steps, most))


def is_narrow(workload: Workload) -> bool:
    """Whether pixels are so short that a whole row of the window makes a better run."""
    return (
        workload.in_channels <= MOST_NARROW_CHANNELS
        and workload.groups == 1
        and workload.width.kernel > 1
        and workload.taps * workload.in_channels <= LONGEST_CARRIED_SUM
        and all(a.dilation == 1 and a.stride <= a.kernel for a in (workload.height, workload.width))
    )


def output_spacing(axis: Axis) -> int:
    """How far apart a depthwise patch takes its outputs, so that dilated windows share inputs.

    That fails where each phase has too few outputs to fill a patch.
    """
    spacing = decompose(axis, 1).output_step
    return spacing if spacing <= min(axis.output // 3, 32) else 1


def plain_schedules(
    workload: Workload, lanes: int, cpu: Cpu, *, floats: bool = True
) -> Iterator[Schedule]:
    """The schedules that do all the multiplications."""
    inputs, outputs = workload.group_inputs, workload.group_outputs
    tile = register_tile(outputs, lanes, cpu, math.gcd(inputs, 4) if floats else 1)
    depth = _depth(workload.taps * inputs, tile, cpu)
    skips = (
        floats
        and workload.groups == tile.fold == 1
        and SKIPPING_DEPTH <= inputs <= LONGEST_CARRIED_SUM // workload.taps
        and outputs >= tile.sweep_panels * tile.width(lanes)
    )
    if is_narrow(workload):
        # The rows of a strip lie at constant offsets, so only the vector registers limit them.
        rows = min((cpu.registers - 2) // tile.vectors - 1, 14)
        yield Schedule("direct", dataclasses.replace(tile, rows=max(rows, tile.rows)), depth)
    else:
        yield Schedule("direct", tile, depth, skips=skips)
    yield Schedule("im2col", tile, depth)
    if floats and workload.width.stride == 1 and workload.out_channels < lanes and inputs <= lanes:
        # Beside the sums there are a column of weights and one input.
        sums, kernel = (16 if cpu.registers >= 32 else 8), workload.height.kernel
        unrolled = max(n for n in range(1, cpu.registers - sums - 1) if kernel % n == 0)
        rows = sums // 2 if unrolled > 1 and workload.height.dilation == 1 else 1
        yield Schedule("planar", Tile(rows, 2 if rows > 1 else 8), unrolled_rows=unrolled)
    if (
        workload.groups > 1
        and max(inputs, outputs) <= lanes // 2
        and workload.width.kernel * inputs <= LONGEST_DEPTHWISE_ROW
    ):
        unrolled = workload.height.kernel > 1 and workload.taps * inputs <= LONGEST_DEPTHWISE_ROW
        for pixels in 8, 7, 4:
            # Two rows share their inputs, if their sums and two rows of weights fit the registers.
            fits = 2 * (pixels + workload.width.kernel * inputs) < cpu.registers
            shares = output_spacing(workload.height) == workload.height.dilation
            rows = (2 if fits and shares else 1) if unrolled else 0
            yield Schedule("depthwise", Tile(pixels, 1), unrolled_rows=rows)


def products_along(axis: Axis, transform: Transform) -> int:
    """The products of one tile along an axis. A piece that zeros have filled up needs one less."""
    pieces = decompose(axis, transform.r)
    return pieces.total * (transform.size - 1) + pieces.full(axis.kernel)


@functools.lru_cache(1024)
def _transform(axis: Axis, m: int, largest: int) -> Transform:
    """F(m, r) with the fewest products for an axis. An axis of single taps is not transformed."""
    longest = min(longest_piece(axis), largest + 1 - m)
    r = min(range(longest, 0, -1), key=lambda r: decompose(axis, r).total * (m + r - 1))
    return Transform(m, r) if r > 1 else Transform(1, 1)


def winograd_schedule(
    workload: Workload, m: int, lanes: int, cpu: Cpu, largest: int = LARGEST_TRANSFORM
) -> Schedule | str:
    """Winograd with `m` outputs a side, or the reason why it cannot serve."""
    axes = workload.height, workload.width
    transforms = tuple(_transform(Axis(1, *axis[1:4]), m, largest) for axis in axes)
    if all(transform.r == 1 for transform in transforms):
        return "a transform would save no products on this kernel"
    pieces = [decompose(axis, t.r) for axis, t in zip(axes, transforms, strict=True)]
    if math.prod(p.input_step * m + a.span for p, a in zip(pieces, axes, strict=True)) > (
        LARGEST_TILE_REACH
    ):
        return "the stride or dilation spreads a tile too widely"
    tile = register_tile(workload.group_outputs, lanes, cpu)
    steps = pieces[0].total * pieces[1].total * workload.group_inputs
    return Schedule("winograd", tile, _depth(steps, tile, cpu), transforms)


@functools.lru_cache(1024)
def growth(schedule: Schedule) -> float:
    """How many times a schedule's rounding error is that of a direct sum."""
    return math.prod(error_growth(t.m, t.r) for t in schedule.transforms)
