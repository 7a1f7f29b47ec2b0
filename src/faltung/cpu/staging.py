"""Lets kernels that want channels innermost work on any layout, a box at a time through scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.cpu import machine
from faltung.cpu.kernels import copy, fetching
from faltung.cpu.kernels.addresses import SPARE_ENTRIES
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Stage
from faltung.cpu.views import Scratch, View
from faltung.regions import Regions

_MOST_LINES = 16384


def copy_stage(regions: Regions, x: View, y: View) -> Stage:
    """The stage that copies the regions of `x` to `y`."""
    return Stage(copy.copy, regions, x=x, y=y, method=copy.Method.between(x, y))


def fetch_ahead(
    regions: Regions, wanted: Sequence[tuple[View, Regions]]
) -> tuple[list[Stage], Scratch]:
    """Stages that list the cache lines of some boxes, and their list, for a `fetching.Fetcher`.

    That gains up to a third on tensors that come from memory, and loses 3% on those in the last
    cache (Zen 5), for which the list stays empty.
    """
    lines = Scratch(_MOST_LINES + SPARE_ENTRIES, np.dtype(np.int64))
    wanted = [(tensor, boxes) for tensor, boxes in wanted if tensor.origin is None]
    if sum(math.prod(x.shape) * x.dtype.itemsize for x, _ in wanted) < machine.caches().l3 // 2:
        return [Stage(fetching.list_nothing, regions, lines=lines)], lines
    return [
        Stage(fetching.list_lines, boxes, tensor=x, lines=lines, capacity=_MOST_LINES, append=i)
        for i, (x, boxes) in enumerate(wanted)
    ], lines


class Staging:
    """Collects the copies that go before and after some stages."""

    def __init__(self) -> None:
        self._before: list[Stage] = []
        self._after: list[Stage] = []

    def read(self, x: View, regions: Regions) -> View:
        """`x` with channels innermost, within the regions."""
        return x if x.channels_last else self.copied(x, regions)

    def copied(self, x: View, regions: Regions) -> View:
        """A dense copy of each box of `x`, with channels innermost."""
        staged = View.private(regions, x.shape, x.dtype)
        self._before.append(copy_stage(regions, x, staged))
        return staged

    def converted(self, x: View, regions: Regions, dtype: np.dtype[Any]) -> View:
        """A copy of each box of 8-bit integers in another type. Signed ones grow by 128."""
        x, staged = self.read(x, regions), View.private(regions, x.shape, dtype)
        self._before.append(Stage(copy.copy_unsigned, regions, x=x, y=staged))
        return staged

    def first(self, stage: Stage) -> None:
        """Run a stage before the others."""
        self._before.append(stage)

    def write(self, y: View, regions: Regions) -> View:
        """A tensor with channels innermost whose regions end up in `y`."""
        if y.channels_last:
            return y
        staged = View.private(regions, y.shape, y.dtype)
        self._after.append(copy_stage(regions, staged, y))
        return staged

    def epilogue(self, epilogue: Epilogue[View], regions: Regions) -> Epilogue[View]:
        """The epilogue with operands whose channels are consecutive or repeat."""
        if all(operand.tensor.strides[3] in (0, 1) for operand in epilogue.operands):
            return epilogue
        operands = (
            operand
            if operand.tensor.strides[3] == 0 or operand.tensor.channels_last
            else operand._replace(tensor=self.read(operand.tensor, regions), per_pixel=True)
            for operand in epilogue.operands
        )
        return epilogue._replace(operands=tuple(operands))

    def around(self, stages: list[Stage]) -> list[Stage]:
        """The stages with their copies."""
        return [*self._before, *stages, *self._after]
