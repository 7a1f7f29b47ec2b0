"""Packs the tensors of a plan into one block of memory, reusing the room of those that are dead."""

from __future__ import annotations

from collections import defaultdict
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
    born: defaultdict[int, list[Key]] = defaultdict(list)
    for key, (_, first, _) in lifetimes.items():
        born[first].append(key)
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, stop and last use, by start
    total = 0
    for time in sorted(born):
        live = [block for block in live if block[2] >= time]
        for key in born[time]:
            size, _, last = lifetimes[key]
            size, start, position = round_up(size, alignment), 0, 0
            while position < len(live) and live[position][0] - start < size:
                start, position = live[position][1], position + 1
            live.insert(position, (start, start + size, last))
            offsets[key], total = start, max(total, start + size)
    return offsets, total
