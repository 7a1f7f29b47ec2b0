"""Grids of 4-D boxes: how an output is cut into work items."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from faltung.workload import Axis

Ranges = Sequence[tuple[int, int]]


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    """The first multiple from `a` up."""
    return ceil_div(a, multiple) * multiple


def split(size: int, parts: int = 1, unit: int = 1) -> Ranges:
    """Cut `range(size)` at multiples of `unit` into at most `parts` nearly equal ranges."""
    units = ceil_div(size, unit)
    parts = min(parts, units)
    edges = (min(ceil_div(units * i, max(parts, 1)) * unit, size) for i in range(parts + 1))
    return list(pairwise(edges))


class Regions(NamedTuple):
    """Ranges along each axis of an NHWC tensor. Each combination of four is one work item."""

    images: Ranges
    rows: Ranges
    columns: Ranges
    channels: Ranges

    @property
    def items(self) -> int:
        """The number of boxes."""
        return math.prod(map(len, self))

    @property
    def extent(self) -> tuple[int, ...]:
        """A shape that holds any of the boxes."""
        return tuple(max((stop - start for start, stop in axis), default=0) for axis in self)

    @property
    def pixels(self) -> int:
        """The most pixels in one box."""
        return math.prod(self.extent[:3])

    def windows(self, height: Axis, width: Axis, *, clip: bool = True) -> Regions:
        """The inputs that a sliding window reads for these outputs, less the padding if `clip`."""

        def reach(axis: Axis, ranges: Ranges) -> Ranges:
            spans = [axis.window(*span) for span in ranges]
            if not clip:
                return spans
            size = axis.size
            return [(min(max(start, 0), size), min(max(stop, 0), size)) for start, stop in spans]

        return self._replace(rows=reach(height, self.rows), columns=reach(width, self.columns))

    def halved(self, axis: int, unit: int) -> Regions:
        """The grid with each range along an axis cut in two, at a multiple of `unit`."""
        ranges = [(a + i, a + j) for a, b in self[axis] for i, j in split(b - a, 2, unit)]
        return Regions._make([*self[:axis], ranges, *self[axis + 1 :]])

    @staticmethod
    def hull(grids: Sequence[Regions]) -> Regions:
        """For grids with the same numbers of ranges, the smallest boxes that hold each one's."""
        return Regions._make(
            [
                (min(s[0] for s in spans), max(s[1] for s in spans))
                for spans in zip(*axis, strict=True)
            ]
            for axis in zip(*grids, strict=True)
        )

    def with_channels(self, rule: Callable[[int, int], tuple[int, int]]) -> Regions:
        """The same pixels, with each range of channels mapped to another."""
        return self._replace(channels=[rule(*span) for span in self.channels])


def cut(sizes: Sequence[int], capacity: int) -> list[int]:
    """Parts along each axis for boxes of at most `capacity`, keeping the last axes whole."""
    parts = []
    for size in reversed(sizes):
        parts.append(ceil_div(size, max(capacity, 1)))
        capacity //= ceil_div(size, parts[-1]) if size else 1
    return parts[::-1]


def spread(
    shape: Sequence[int], threads: int, capacity: int, unit: int, longest: int | None = None
) -> Regions:
    """Boxes of at most about `capacity` elements, in a number that threads can share evenly.

    The last axis is cut at multiples of `unit`, and only where it is over `longest` or `capacity`.
    """
    if 0 in shape:
        return Regions([], [], [], [])
    channel_parts = ceil_div(shape[3], max(min(capacity, longest or capacity), unit))
    parts = [*cut(shape[:3], capacity // ceil_div(shape[3], channel_parts)), channel_parts]
    if 1 < math.prod(parts) < 8 * threads:
        axis = next(i for i in range(4) if parts[i] > 1)
        share = threads // math.gcd(threads, math.prod(parts) // parts[axis])
        parts[axis] = round_up(parts[axis], share)
    return Regions(*map(split, shape, parts, (1, 1, 1, unit)))
