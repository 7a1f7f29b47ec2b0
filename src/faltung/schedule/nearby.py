"""All the schedules that tuning may pick: those that `choose` weighs, and their neighbours."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from faltung.regions import ceil_div, round_up
from faltung.schedule import cost
from faltung.schedule.candidates import register_tile
from faltung.schedule.choice import ERROR_BOUND, choose
from faltung.schedule.records import Cpu, Schedule
from faltung.workload import Workload


def tunable(
    workload: Workload, dtype: np.dtype[Any], cpu: Cpu, rectified: bool = False
) -> dict[Schedule, list[Schedule]]:
    """Each candidate of `choose`, the default first, with its accurate neighbours."""
    return {
        schedule: [
            other
            for other in dict.fromkeys(_nearby(workload, schedule, dtype.itemsize, cpu))
            if other != schedule and cost.relative_error(other, dtype.itemsize) <= ERROR_BOUND
        ]
        for schedule in choose(workload, dtype, cpu, "auto", rectified).estimates
    }


def _nearby(workload: Workload, schedule: Schedule, itemsize: int, cpu: Cpu) -> Iterator[Schedule]:
    """The same algorithm with a tile one vector or one row different, or with another depth."""
    if not schedule.depth:  # Only the algorithms that share the product tile have a depth.
        return
    own, lanes, outputs = schedule.tile, cpu.vector_bytes // itemsize, workload.group_outputs
    steps = workload.taps * workload.group_inputs
    if schedule.transforms:
        steps = cost.winograd_steps(workload, schedule)

    def even(depth: int) -> int:
        return ceil_div(steps, ceil_div(steps, max(depth, 1)))

    for vectors in own.vectors - 1, own.vectors + 1:
        if own.fold > 1 or not 0 < vectors * lanes <= round_up(outputs, lanes):
            continue
        # A tile that some layer has by default is known to fit the registers.
        tile = register_tile(vectors * lanes, lanes, cpu)
        skips = schedule.skips and outputs >= tile.sweep_panels * tile.width(lanes)
        depth = even(schedule.depth * own.vectors // tile.vectors)
        yield replace(schedule, tile=tile, depth=depth, skips=skips)
    for depth in 2 * schedule.depth, ceil_div(schedule.depth, 2):
        yield replace(schedule, depth=even(depth))
    if own.rows > 4:
        yield replace(schedule, tile=replace(own, rows=own.rows - 1))
