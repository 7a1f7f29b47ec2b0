"""Schedules for the weight gradient, a sum over all pixels.

Where that sum is cut decides its rounding, so here the work items belong to the schedule and
ignore the number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from faltung.decomposition import decompose
from faltung.regions import ceil_div, round_up
from faltung.schedule import cost
from faltung.schedule.candidates import (
    LONGEST_DEPTHWISE_ROW,
    is_narrow,
    register_tile,
    winograd_schedule,
)
from faltung.schedule.choice import WINOGRAD_TILES, Choice, best_offer
from faltung.schedule.records import Cpu, Schedule, Tile
from faltung.workload import Workload

_PIXELS_A_BOX = 128
_TILES_A_BOX = 64
_MOST_INTERLEAVED_TILES = 256
_MOST_ITEMS = 64
_MOST_PARTIAL_BYTES = 16 << 20


class Shares(NamedTuple):
    """Into how many parts the pixels are cut, and the inputs and the outputs of a group."""

    pixels: int
    inputs: int
    outputs: int


class _Work(NamedTuple):
    """Cycles: of the products, and of what each further part of a `Shares` does again."""

    products: float
    repeated: tuple[float, float, float]
    most: Shares
    least: Shares
    copies: int

    def cycles(self, shares: Shares) -> float:
        return self.products + sum(n * each for n, each in zip(shares, self.repeated, strict=True))


def _work(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> _Work:
    lanes, groups = cpu.vector_bytes // itemsize, workload.groups
    inputs, taps = workload.group_inputs, workload.taps
    if schedule.algorithm == "depthwise":
        vectors = ceil_div(groups, lanes // max(inputs, workload.group_outputs))
        units, weights = workload.pixels, vectors * taps * inputs
        most = Shares(ceil_div(units, _PIXELS_A_BOX), 1, vectors)
        return _Work(units * weights * 0.8, (weights * 4, 0, units * 4), most, Shares(1, 1, 1), 1)
    width = schedule.tile.width(lanes)
    panels = ceil_div(workload.group_outputs, width)
    vectors = panels * schedule.tile.vectors
    if schedule.algorithm == "winograd":
        positions = math.prod(transform.size for transform in schedule.transforms)
        units = workload.batch * math.prod(cost.tiles_along(workload, schedule))
        rows = cost.winograd_steps(workload, schedule)
        reading = rows / inputs * (ceil_div(inputs, lanes) * cost.TRANSFORM_CYCLES + 3)
        repeated = 5.0 * rows * vectors, 3.0 * units * (vectors + 1), units * reading
        least = Shares(1, ceil_div(rows, 256), ceil_div(panels * width, 256))
        most_inputs = ceil_div(inputs, lanes)
    else:
        positions, units, rows = 1, workload.pixels, taps * inputs
        runs = workload.height.kernel if is_narrow(workload) else taps
        reading = 4.0 * rows / lanes + 6 * runs
        # Each part of a patch may have to fetch all channels of the pixels under it.
        under = (taps > 1) * workload.height.stride * workload.width.stride * inputs / lanes
        repeated = 4.0 * rows * vectors, 4.0 * units * (vectors + under), units * reading
        least = Shares(1, ceil_div(rows, 768), ceil_div(panels * width, 256))
        most_inputs = ceil_div(rows, 3 * lanes)
    products = (units + 8) * max(rows, 5) * panels * max(schedule.tile.vectors, 1.4) / 2
    partial_bytes = groups * taps * inputs * panels * width * itemsize
    most_pixels = min(ceil_div(units, schedule.depth), _MOST_PARTIAL_BYTES // partial_bytes)
    scale = groups * positions
    a, b, c = (scale * each for each in repeated)
    return _Work(
        scale * products, (a, b, c), Shares(most_pixels, most_inputs, panels), least, groups
    )


@functools.lru_cache(4096)
def shares(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Shares:
    """Halve the work items in the cheapest way, for as long as that costs next to nothing."""
    work = _work(workload, schedule, itemsize, cpu)
    best = Shares._make(n if n == 1 else round_up(n, 2) for n in work.least)
    while (items := math.prod(best) * work.copies) < _MOST_ITEMS:
        finer = [
            best._replace(**{field: 2 * count})
            for field, count, most in zip(best._fields, best, work.most, strict=True)
            if 2 * count <= most
        ]
        cheapest = min(finer, key=work.cycles, default=None)
        allowed = 1.3 if items == 1 else 1.04 if items < 4 else 1.015
        if cheapest is None or work.cycles(cheapest) > allowed * work.cycles(best):
            break
        if work.cycles(best) < 20_000 * items:
            break
        best = cheapest
    return best


def _winograd(workload: Workload, m: int, lanes: int, cpu: Cpu) -> Schedule | str:
    forward = winograd_schedule(workload, m, lanes, cpu)
    if isinstance(forward, str):
        return forward
    axes = zip((workload.height, workload.width), forward.transforms, strict=True)
    if math.prod(decompose(axis, t.r).output_step for axis, t in axes) > _MOST_INTERLEAVED_TILES:
        return "the dilation interleaves too many tiles"
    return Schedule("winograd", forward.tile, _TILES_A_BOX, forward.transforms)


def direct_gradient(workload: Workload, lanes: int, cpu: Cpu) -> list[Schedule]:
    """The schedules that do all the multiplications."""
    inputs, outputs = workload.group_inputs, workload.group_outputs
    found = [Schedule("direct", register_tile(outputs, lanes, cpu), _PIXELS_A_BOX)]
    narrow = max(inputs, outputs) <= lanes // 2 and (workload.groups > 1 or lanes > 2 * outputs)
    if narrow and workload.width.kernel * inputs <= LONGEST_DEPTHWISE_ROW:
        whole = workload.taps * inputs < cpu.registers - 5
        found.append(Schedule("depthwise", Tile(4, 1), _PIXELS_A_BOX, unrolled_rows=int(whole)))
    return found


@functools.lru_cache(4096)
def choose_gradient(
    workload: Workload, dtype: np.dtype[Any], cpu: Cpu, algorithm: str = "auto"
) -> Choice:
    """The quickest schedule for the weight gradient that `algorithm` allows.

    Winograd's `Transform(m, r)` stands for F(r, m) here: `m` gradients of outputs give `r` taps.
    The direct algorithm gathers its patches, so "im2col" is another name for it.
    """
    lanes = cpu.vector_bytes // dtype.itemsize
    plain = "im2col" if algorithm == "im2col" else "direct"
    offers: list[tuple[str, Schedule | str]] = [
        *((plain, schedule) for schedule in direct_gradient(workload, lanes, cpu)),
        *((f"winograd{m}", _winograd(workload, m, lanes, cpu)) for m in WINOGRAD_TILES),
    ]

    def cycles(schedule: Schedule) -> float:
        work = _work(workload, schedule, dtype.itemsize, cpu)
        return work.cycles(shares(workload, schedule, dtype.itemsize, cpu))

    return best_offer(offers, algorithm, dtype, cycles)
