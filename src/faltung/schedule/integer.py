"""Schedules for integer convolution. All but the calibrated ones give the same bits."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from faltung.schedule import cost
from faltung.schedule.candidates import plain_schedules, winograd_schedule
from faltung.schedule.choice import WINOGRAD_TILES, Choice, best_offer
from faltung.schedule.records import Cpu, Schedule
from faltung.winograd.integer import LARGEST_SIZE, integer_algorithm
from faltung.workload import Workload

# Inputs enter a transform as signed bytes.
LARGEST_INPUT = 128
CALIBRATED_TILES = (2, 4)


class WeightRange(NamedTuple):
    """Of weights less their zero point: the extremes, and the largest sum of an output's sizes."""

    low: int
    high: int
    total: int


def operand_bytes(schedule: Schedule) -> int:
    """The size of a packed weight. Each 32-bit lane sums `fold` products at once."""
    return 4 // schedule.tile.fold


def _folded(schedule: Schedule, fold: int) -> Schedule:
    tile = dataclasses.replace(schedule.tile, fold=fold)
    return dataclasses.replace(schedule, tile=tile, depth=schedule.depth * fold)


def _for_integers(cpu: Cpu) -> Cpu:
    """Without `sums_words`, a product needs a register on its way to the sum."""
    return cpu if cpu.sums_words else dataclasses.replace(cpu, registers=(cpu.registers - 1) | 1)


def _winograd(workload: Workload, weights: WeightRange, m: int, cpu: Cpu) -> Schedule | str:
    if m >= LARGEST_SIZE:
        return "its transformed inputs do not fit 16 bits"
    largest = min(m + 2, LARGEST_SIZE)  # pieces of more than three taps outgrow 16 bits
    schedule = winograd_schedule(workload, m, cpu.vector_bytes // 4, cpu, largest)
    if isinstance(schedule, str):
        return schedule
    algorithms = [integer_algorithm(t.m, t.r) for t in schedule.transforms]
    inputs = LARGEST_INPUT * math.prod(algorithm.input_gain for algorithm in algorithms)
    taps = max(-weights.low, weights.high) * math.prod(a.weight_gain for a in algorithms)
    if max(inputs, taps) >= 2**15:
        return "its transformed values do not fit 16 bits"
    scale = math.prod(algorithm.scale for algorithm in algorithms)
    if LARGEST_INPUT * weights.total * (scale & -scale) >= 2**31:
        return "the weights allow sums beyond its exact range"
    return _folded(schedule, 2)


@functools.lru_cache(4096)
def choose_integer(workload: Workload, weights: WeightRange, cpu: Cpu, algorithm: str) -> Choice:
    """The quickest exact schedule that `algorithm` allows."""
    fold = 4 if cpu.sums_bytes and weights.low >= -128 and weights.high < 128 else 2
    cpu = _for_integers(cpu)
    offers: list[tuple[str, Schedule | str]] = []
    for plain in plain_schedules(workload, cpu.vector_bytes // 4, cpu, floats=False):
        schedule = plain if plain.algorithm == "depthwise" else _folded(plain, fold)
        offers.append((plain.asked_as, schedule))
    offers += [(f"winograd{m}", _winograd(workload, weights, m, cpu)) for m in WINOGRAD_TILES]
    return best_offer(
        offers,
        algorithm,
        np.dtype(np.int32),
        lambda s: cost.cycles(workload, s, operand_bytes(s), cpu),
    )


def choose_calibrated(workload: Workload, m: int, cpu: Cpu) -> Choice:
    """Winograd with 8-bit factors. Its transforms depend on neither CPU nor image size."""
    cpu = _for_integers(cpu)
    offer = winograd_schedule(workload, m, cpu.vector_bytes // 4, cpu, m + 2)
    if m not in CALIBRATED_TILES:
        offer = "calibrated tiles have 2 or 4 outputs a side"
    elif isinstance(offer, Schedule):
        fits = cost.winograd_steps(workload, offer) * 255 * 127 < 2**31
        offer = _folded(offer, 4 if cpu.sums_bytes else 2) if fits else "its sums could leave int32"
    return best_offer([(f"winograd{m}", offer)], f"winograd{m}", np.dtype(np.int32), lambda _: 0)
