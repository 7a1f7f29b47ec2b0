"""Plans: tables of steps that the native executor runs in one call."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from faltung.cpu import memory, threads
from faltung.cpu.executor import StepRecord
from faltung.cpu.jit.target import Target, host
from faltung.cpu.linkage import (
    BOX_WORDS,
    MAX_BOXES,
    TURN_AT,
    Ahead,
    Kernel,
    Planes,
    Specialization,
    encode,
    in_step_order,
    link,
)
from faltung.cpu.views import CACHE_LINE_BYTES, Scratch, View
from faltung.regions import Regions, round_up

__all__ = ["Plan", "Stage", "Step", "View"]


class Stage:
    """A kernel, the boxes that it computes, and its arguments (see `linkage`)."""

    __slots__ = ("arguments", "kernel", "regions")

    def __init__(self, kernel: Kernel, regions: Regions, /, **arguments: object) -> None:
        self.kernel = kernel
        self.regions = regions
        self.arguments = arguments


class Step(NamedTuple):
    """Work items that may run at once. One thread takes an item through all the stages in turn.

    The stages' regions have the same number of ranges along each axis, so a stage can leave its
    box in private memory for the next. A thread takes neighbouring items: those of one range of
    channels, or with `channels_first`, all the channels of some pixels.

    With `runs`, the boxes of one range of channels are shared out in that many items, each of which
    takes its boxes in order and keeps its scratch from one to the next. A step that is `only_if`
    a flag in a buffer does nothing while the flag is zero.
    """

    stages: Sequence[Stage]
    channels_first: bool = False
    runs: int = 0
    only_if: View | None = None

    @property
    def items(self) -> int:
        """The number of work items."""
        regions = self.stages[-1].regions
        return self.runs * len(regions.channels) or regions.items


class _Layout:
    """Lays out one step's scratch and boxes."""

    def __init__(self, kept: list[object]) -> None:
        self.nbytes = (TURN_AT + BOX_WORDS) * 8
        self.boxes: list[Regions] = []
        self._offsets: dict[Scratch, int] = {}
        self._kept = kept

    def offset_bytes(self, scratch: Scratch) -> int:
        if scratch not in self._offsets:
            self._offsets[scratch] = self.nbytes
            self.nbytes += round_up(scratch.nbytes, CACHE_LINE_BYTES)
        return self._offsets[scratch]

    def box(self, regions: Regions) -> int:
        for number, known in enumerate(self.boxes, 1):
            if known is regions:
                return number
        self.boxes.append(regions)
        if len(self.boxes) >= MAX_BOXES:
            raise ValueError(f"a step can have at most {MAX_BOXES - 1} different regions")
        return len(self.boxes)

    def keep(self, array: object) -> None:
        self._kept.append(array)


class StepTable:
    """Steps as the table of 64-bit words that `executor` describes, without kernel addresses."""

    def __init__(self, steps: Sequence[Step], target: Target) -> None:
        steps = [step for step in steps if step.items]
        self.words = [len(steps)] + [0] * (len(steps) * len(StepRecord._fields))
        self.functions: dict[int, Specialization] = {}
        self.kept: list[object] = []
        self.scratch_bytes = 0
        self.most_items = max((step.items for step in steps), default=1)
        first_item = 0
        for number, step in enumerate(steps):
            record = self._append(step, first_item, target)
            self.words[1 + number * len(record) : 1 + (number + 1) * len(record)] = record
            first_item += step.items

    def _append(self, step: Step, first_item: int, target: Target) -> StepRecord[int]:
        words, layout = self.words, _Layout(self.kept)
        calls = []
        for stage in step.stages:
            at = len(words)
            function = Specialization.of(stage.kernel, stage.arguments, target, words, layout)
            calls.append((function, at, layout.box(stage.regions)))
        stages_at = len(words)
        for function, at, box in calls:
            self.functions[len(words)] = function
            words += (0, at, box)

        grids = list(map(in_step_order, layout.boxes))
        parts = list(map(len, grids[-1]))
        divisors, divisor = [0] * 4, 1
        for axis in (3, 1, 2, 0) if step.channels_first else (1, 2, 0, 3):
            divisors[axis], divisor = divisor, divisor * parts[axis]
        axes_at = len(words)
        words += [0] * 12
        for axis in range(4):
            words[axes_at + 3 * axis : axes_at + 3 * axis + 3] = (
                divisors[axis],
                parts[axis],
                len(words),
            )
            for spans in zip(*(grid[axis] for grid in grids), strict=True):
                words += chain.from_iterable(spans)

        self.scratch_bytes = max(self.scratch_bytes, layout.nbytes)
        flag_at = 0
        if step.only_if is not None:
            flag_at = len(words)
            encode(step.only_if, words, layout)
            words[flag_at + 1] += step.only_if.dtype.itemsize - 4  # the bytes with the exponent
        boxes = math.prod(parts[:3]) if step.runs else 1
        marks = (
            sum(1 << i for i, regions in enumerate(layout.boxes) if type(regions) is kind)
            for kind in (Ahead, Planes)
        )
        tables = len(calls), stages_at, len(layout.boxes), axes_at
        return StepRecord(first_item, step.items, *tables, step.runs or 1, boxes, flag_at, *marks)


class Plan:
    """Compiled steps. A plan never changes, so any number of threads may run it at once."""

    def __init__(
        self, steps: Sequence[Step], thread_count: int, target: Target | None = None
    ) -> None:
        table = StepTable(steps, target or host())
        for at, function in table.functions.items():
            table.words[at] = link(function)
        self._words = np.array(table.words, np.int64)
        self._address = memory.address(self._words)
        self._kept = table.kept
        self.threads = min(thread_count, table.most_items)
        self.scratch_bytes = table.scratch_bytes

    def run(self, *addresses: int) -> None:
        """Run all steps, given the addresses of the buffers that their views refer to."""
        buffers = struct.pack(f"16x{len(addresses)}Q", *addresses)
        threads.run(self._address, buffers, self.threads, self.scratch_bytes)
