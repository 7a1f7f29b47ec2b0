"""How far the default schedule is behind the best of those that the cost model weighed."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.bench.shapes import Shape, family
from faltung.notation import format_workload
from faltung.schedule.tuned import Key, describe
from faltung.tuning.trials import Trials

Report = dict[str, Any]
# The cost model's numbers are fitted to the even rows of a file, counted from 0.
HALVES = "fitted", "held out"


def measure(shape: Shape, threads: int, rounds: int, rectified: bool) -> Report:
    """Time each candidate of a layer with warm weights. The default is listed first."""
    key = Key(shape.workload.trimmed()[0], np.dtype(np.float32), rectified)
    trials = Trials(key, threads)
    for schedule in trials.estimates:
        trials.add(schedule)
    for _ in range(rounds):
        trials.time(trials.estimates)
        # Another turn would not change the order of those that are this far behind.
        best = min(trials.seconds.values(), default=0)
        trials.keep(s for s, seconds in trials.seconds.items() if seconds < 2 * best)
    default = trials.seconds.get(next(iter(trials.estimates)))
    return {
        "layer": format_workload(shape.workload),
        "rows": shape.rows,
        "family": family(shape.workload),
        "behind": default and default / min(trials.seconds.values()) - 1,
        "candidates": [
            {
                "name": str(schedule),
                "schedule": describe(schedule),
                "estimated_cycles": cycles,
                "seconds": trials.seconds.get(schedule),
            }
            for schedule, cycles in trials.estimates.items()
        ],
    }


def summary(layers: Sequence[Report]) -> dict[str, Report]:
    """For each half of the rows, the share by which the default takes longer than the best."""
    halves: dict[str, list[float]] = {name: [] for name in HALVES}
    for layer in layers:
        for row in layer["rows"] if layer["behind"] is not None else ():
            halves[HALVES[row % 2]].append(layer["behind"])
    return {
        name: {"count": len(shares), "mean": statistics.fmean(shares), "worst": max(shares)}
        for name, shares in halves.items()
        if shares
    }
