"""The default schedule of a workload."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from faltung.schedule import cost
from faltung.schedule.candidates import plain_schedules, winograd_schedule
from faltung.schedule.records import Cpu, Schedule
from faltung.workload import Workload

# The largest error over the largest output that a default schedule may have on ordinary data.
ERROR_BOUND = 3e-5
WINOGRAD_TILES = (2, 3, 4, 5, 6)
# Each size class costs a layer another copy of its weights, so the odd tiles must win clearly.
_ODD_TILE_HANDICAP = 1.04
# Layouts other than NHWC copy a work item's inputs and outputs to each thread's scratch.
_MOST_ITEM_BYTES = 64 << 20
ALGORITHMS = ("auto", "direct", "im2col", "winograd", *(f"winograd{m}" for m in WINOGRAD_TILES))
# Like "auto", for weights that are packed anew on every run. It is not a public name.
ONCE = "once"


class UnservedError(ValueError):
    """The algorithm that was asked for cannot serve the workload."""


class Choice(NamedTuple):
    """A schedule, and the names of the others with the reason why each lost."""

    schedule: Schedule
    rivals: list[tuple[str, str]]
    estimates: Mapping[Schedule, float] = {}
    """The cycles that each candidate was weighed at, the least first."""
    tuned: bool = False


@functools.lru_cache(4096)
def choose(
    workload: Workload,
    dtype: np.dtype[Any],
    cpu: Cpu,
    algorithm: str = "auto",
    rectified: bool = False,
) -> Choice:
    """The quickest schedule that `algorithm` allows. It depends on nothing but the arguments.

    A `rectified` input comes from a ReLU, so about half of it is zero.
    """
    lanes = cpu.vector_bytes // dtype.itemsize
    offers: list[tuple[str, Schedule | str]] = [
        (schedule.asked_as, schedule) for schedule in plain_schedules(workload, lanes, cpu)
    ]
    for m in WINOGRAD_TILES:
        offer = winograd_schedule(workload, m, lanes, cpu)
        if algorithm == "auto" and isinstance(offer, Schedule):
            size = cost.least_item_elements(workload, offer) * dtype.itemsize
            offer = offer if size <= _MOST_ITEM_BYTES else "its tiles spread over too much memory"
        offers.append((f"winograd{m}", offer))

    return best_offer(
        offers,
        algorithm,
        dtype,
        lambda offer: cost.cycles(workload, offer, dtype.itemsize, cpu, rectified),
    )


def for_one_use(choice: Choice, workload: Workload, itemsize: int, cpu: Cpu) -> Choice:
    """The same candidates, weighed with the time that it takes to pack their weights."""
    estimates = {
        schedule: cycles + cost.packing_cycles(workload, schedule, itemsize, cpu)
        for schedule, cycles in choice.estimates.items()
    }
    best = min(estimates, key=estimates.__getitem__)
    return choice if best == choice.schedule else Choice(best, [], estimates)


def best_offer(
    offers: Iterable[tuple[str, Schedule | str]],
    algorithm: str,
    dtype: np.dtype[Any],
    cycles: Callable[[Schedule], float],
) -> Choice:
    """The quickest accurate one of some named schedules, or reasons why there is none."""
    times: dict[Schedule, float] = {}
    refusals: dict[str, str] = {}
    for name, offer in offers:
        if algorithm != "auto" and not name.startswith(algorithm):
            refusals[name] = f"algorithm={algorithm!r} was asked for"
        elif isinstance(offer, str):
            refusals[name] = offer
        elif (
            dtype.kind == "f"
            and name != algorithm
            and cost.relative_error(offer, dtype.itemsize) > ERROR_BOUND
        ):
            refusals[name] = f"its error could exceed {ERROR_BOUND:g}"
        elif algorithm in ("auto", "winograd") and 7 in (t.size for t in offer.transforms):
            refusals[name] = "it would be one more size class, for little gain"
        else:
            handicap = _ODD_TILE_HANDICAP if name[-1] in "35" else 1
            times[offer] = cycles(offer) * handicap
    if not times:
        reason = next(why for name, why in refusals.items() if name.startswith(algorithm))
        raise UnservedError(f"algorithm={algorithm!r} cannot serve this convolution: {reason}")

    best, *others = sorted(times, key=times.__getitem__)
    slower: dict[str, str] = {}
    for other in others:
        ratio = times[other] / max(times[best], 1)
        slower.setdefault(str(other), f"an estimated {ratio:.2f} times the time")
    slower.pop(str(best), None)
    return Choice(
        best, [*slower.items(), *refusals.items()], {s: times[s] for s in (best, *others)}
    )
