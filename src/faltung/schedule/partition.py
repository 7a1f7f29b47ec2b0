"""Shares a layer among threads. Unlike a schedule, a partition never changes the result."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from faltung.regions import Ranges, ceil_div, cut, round_up, split

# Claiming an item, and the kernels' own set-up.
ITEM_CYCLES = 600
# Cores that write neighbouring parts of a pixel prefetch each other's cache lines.
SHARED_PIXEL_CYCLES = 150
# Each cut across shortens the runs of memory that an item reads.
_MOST_EXTRA_CUTS = 6


class Costs(NamedTuple):
    """Cycles of a work item: for each unit of pixels, for each panel of weights, and for both."""

    unit: float
    panel: float
    product: float
    least_units: float = 0  # a register tile runs whole, however few it is given

    def of(self, units: float, panels: float) -> float:
        """The cycles of one item."""
        products = max(units, self.least_units) * self.product
        return ITEM_CYCLES + units * self.unit + panels * (self.panel + products)


def _refined(sizes: tuple[int, ...], parts: list[int], wanted: int) -> list[int]:
    """Cut the outer axes further, until there are `wanted` boxes."""
    parts = list(parts)
    for axis, size in enumerate(sizes):
        others = math.prod(parts) // parts[axis]
        parts[axis] = min(size, max(parts[axis], ceil_div(wanted, others)))
    return parts


@functools.lru_cache(1024)
def _within(sizes: tuple[int, ...], coarsest: tuple[int, ...], most: int) -> list[int]:
    """Up to `most` boxes whose largest is small, where one more would cost another round."""
    (images, rows, columns), (_, least_rows, across) = sizes, coarsest
    outer = min(images, most // (least_rows * across))
    best, parts = math.inf, list(coarsest)
    while across <= columns and (down := min(rows, most // (outer * across))) >= least_rows:
        width = ceil_div(columns, across)
        if (largest := ceil_div(rows, down) * width) < best:
            best, parts = largest, [outer, down, across]
        if width == 1 or across >= coarsest[2] + _MOST_EXTRA_CUTS:
            break
        across = ceil_div(columns, width - 1)
    return parts


@functools.lru_cache(1024)
def partition(
    sizes: tuple[int, ...],
    capacity: int,
    panels: int,
    costs: Costs,
    threads: int,
    copies: int = 1,
    unit_pixels: float = 1,
) -> tuple[list[int], int]:
    """The parts along each axis of pixels, and along the panels, that finish soonest.

    `sizes` counts units of `unit_pixels`, of which a box holds at most `capacity`. The same work
    is there `copies` times over.
    """
    coarsest, units = cut(sizes, capacity), math.prod(sizes)
    own_cycles = costs.unit
    choices = {threads, *(2**i for i in range(threads.bit_length()))}
    best: tuple[float, list[int], int] = (math.inf, coarsest, 1)
    for panel_parts in sorted({min(n, panels) for n in choices}):
        shares = panel_parts * copies
        if panel_parts > 1:
            costs = costs._replace(unit=own_cycles + unit_pixels * SHARED_PIXEL_CYCLES)
        even = round_up(math.prod(coarsest) * shares, threads)
        for wanted in 1, even, even + threads:
            if wanted == 1:
                parts = coarsest
            elif threads > 2:
                parts = _within(sizes, tuple(coarsest), wanted // shares)
            else:
                parts = _refined(sizes, coarsest, ceil_div(wanted, shares))
            boxes = math.prod(parts)
            mean = costs.of(units / boxes, panels / panel_parts)
            worst = costs.of(math.prod(map(ceil_div, sizes, parts)), ceil_div(panels, panel_parts))
            cycles = (ceil_div(boxes * shares, threads) - 1) * mean + worst
            # Waking the workers costs more than a tiny layer takes.
            cycles += 8 * ITEM_CYCLES * (boxes * shares > 1)
            if cycles < best[0]:
                best = cycles, parts, panel_parts
    return best[1:]


def panel_ranges(groups: int, group_outputs: int, width: int, parts: int) -> Ranges:
    """Cut all output channels into ranges of whole panels. No panel spans two groups."""
    per_group = ceil_div(group_outputs, width)

    def channel(panel: int) -> int:
        return panel // per_group * group_outputs + panel % per_group * width

    return [(channel(start), channel(stop)) for start, stop in split(groups * per_group, parts)]
