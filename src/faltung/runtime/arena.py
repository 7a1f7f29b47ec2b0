"""Packs the tensors of a plan into one block of memory, reusing the room of those that are dead."""

from __future__ import annotations

import bisect
import heapq
import sys
from collections.abc import Hashable, Mapping
from typing import TypeVar

from faltung.regions import round_up

Key = TypeVar("Key", bound=Hashable)


def assign_offsets(
    lifetimes: Mapping[Key, tuple[int, int, int]], alignment: int
) -> tuple[dict[Key, int], int]:
    """Offsets for blocks given as (bytes, first use, last use), and the bytes of them all.

    Each takes the lowest gap that fits, so a small network keeps coming back to the same, cached,
    memory.
    """
    offsets: dict[Key, int] = {}
    gaps = [(0, sys.maxsize)]  # start and stop, in order
    live: list[tuple[int, int, int]] = []  # a heap of last use, start and stop
    total = 0
    for key, (nbytes, first, last) in sorted(lifetimes.items(), key=lambda item: item[1][1]):
        while live and live[0][0] < first:
            _release(gaps, *heapq.heappop(live)[1:])
        size = round_up(nbytes, alignment)
        index = next(i for i, (start, stop) in enumerate(gaps) if stop - start >= size)
        start, stop = gaps[index]
        gaps[index : index + 1] = [(start + size, stop)] if start + size < stop else []
        if size:
            heapq.heappush(live, (last, start, start + size))
        offsets[key], total = start, max(total, start + size)
    return offsets, total


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    """Add a gap, joined with those that it touches."""
    index = bisect.bisect(gaps, (start, stop))
    if gaps[index][0] == stop:
        stop = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, stop))
