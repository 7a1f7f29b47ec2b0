"""Measures the rate of float32 multiply-adds, which no direct convolution can exceed."""

from __future__ import annotations

import time

import numpy as np

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.target import host
from faltung.cpu.jit.values import Pointer
from faltung.cpu.linkage import Region
from faltung.cpu.plan import Plan, Stage, Step
from faltung.cpu.views import Scratch
from faltung.regions import Regions, split

# Enough independent sums to cover the latency of every pipe, in the fewest registers of any target.
_SUMS = 12
_ROUNDS = 200_000


def multiply_adds(k: Builder, _region: Region, *, cells: Pointer) -> None:
    """Run multiply-adds that wait for nothing but their own results."""
    lanes = k.lanes(cells.element)
    a, b, *sums = (Variable((cells + i * lanes).load(lanes)) for i in range(_SUMS + 2))
    with k.loop(0, _ROUNDS):
        for total in sums:
            total.set(k.multiply_add(total.get(), a.get(), b.get()))
    for i, total in enumerate(sums):
        (cells + i * lanes).store(total.get())


def measure(threads: int) -> float:
    """The best of several runs, in floating-point operations a second."""
    dtype, items = np.dtype(np.float32), 8 * threads
    lanes = host().lanes(dtype)
    regions = Regions(split(items, items), [(0, 1)], [(0, 1)], [(0, 1)])
    stage = Stage(multiply_adds, regions, cells=Scratch((_SUMS + 2) * lanes, dtype))
    plan, best = Plan([Step([stage])], threads), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        plan.run()
        best = min(best, time.perf_counter() - start)
    return 2 * lanes * _SUMS * _ROUNDS * items / best
