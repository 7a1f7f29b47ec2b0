"""Runs one layer under several schedules on the same data, to check and to time them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from faltung.conv.arrays import Array
from faltung.cpu import memory
from faltung.cpu.convolution import Convolution, layer_epilogue
from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.jit.target import host
from faltung.cpu.plan import Plan
from faltung.cpu.views import View
from faltung.schedule import Choice, Schedule, choose
from faltung.schedule.choice import ERROR_BOUND
from faltung.schedule.tuned import Key
from faltung.tuning import sampling

# Drawing numbers takes longer than convolving them, so larger tensors repeat a prime count of them.
_DRAWN = 65521
# A turn has two runs, unless the first is long, and goes on for at least this time.
_TURN_SECONDS, _LONG_SECONDS = 0.002, 0.02


class Trials:
    """The schedules of a layer that have been tried, with the best time of each right one.

    `cold` is memory as large as the weights that a network reads in one pass. It is filled with
    copies of this layer's weights, and each run takes the one that was touched longest ago.
    """

    def __init__(self, key: Key, threads: int, cold: Array | None = None) -> None:
        self._key, self._threads, self._cold = key, threads, cold
        workload, self._random = key.workload, np.random.default_rng(0)
        self._x = self._normal(workload.input_shape)
        if key.rectified:
            np.maximum(self._x, 0, out=self._x)
        self._w = self._normal(workload.weight_shape)
        self._bias = self._normal((1, 1, 1, workload.out_channels))
        self._y = memory.empty(workload.output_shape, key.dtype)
        self._sample = sampling.forward(workload, self._x, self._w, self._bias.ravel())
        self._right: Array | None = None
        self._plans: dict[Schedule, tuple[Plan, Array]] = {}
        self.seconds: dict[Schedule, float] = {}
        self.wrong: dict[Schedule, float] = {}
        """The error of each schedule that broke the bound."""
        self.estimates = choose(
            workload, key.dtype, describe_cpu(host()), "auto", key.rectified
        ).estimates
        # All of every later answer is compared with this one, which rounds least.
        self.add(next(schedule for schedule in self.estimates if not schedule.transforms))

    def add(self, schedule: Schedule) -> None:
        """Compile a new schedule and check its answer. The run counts as its first time."""
        if schedule in self.seconds or schedule in self.wrong:
            return
        dtype, threads = self._key.dtype, self._threads
        kernels = Convolution(self._key.workload, dtype, host(), Choice(schedule, []))
        x, w, y, bias = map(View.of, (self._x, self._w, self._y, self._bias))
        packed, slot = memory.pages(kernels.packed_bytes), View.flat(kernels.packed_bytes, dtype, 0)
        Plan(kernels.pack(w, slot, threads), threads).run(memory.address(packed))
        plan = Plan(kernels.steps(x, w, slot, y, layer_epilogue(dtype, bias), threads), threads)
        self._y.fill(np.nan)
        seconds = _timed(plan, memory.address(packed))
        if (error := self._error()) <= ERROR_BOUND:
            self._plans[schedule], self.seconds[schedule] = (plan, packed), seconds
            if self._cold is not None:  # Its weights were warm from packing.
                self.seconds[schedule] = math.inf
        else:
            self.wrong[schedule] = error

    def time(self, schedules: Iterable[Schedule]) -> None:
        """Give a turn to each of these schedules that is kept."""
        for schedule in filter(self._plans.__contains__, schedules):
            plan, packed = self._plans[schedule]
            addresses, times = self._copies(packed), list[float]()
            while sum(times) < (_TURN_SECONDS if len(times) > 1 else _LONG_SECONDS):
                times.append(_timed(plan, addresses[len(times) % len(addresses)]))
            self.seconds[schedule] = min(self.seconds[schedule], *times)

    def quickest(self, count: int) -> list[Schedule]:
        """The best of the kept schedules so far, in order."""
        return sorted(self._plans, key=self.seconds.__getitem__)[:count]

    def keep(self, schedules: Iterable[Schedule]) -> None:
        """Free the packed weights of all other schedules, which are not timed again."""
        self._plans = {s: self._plans[s] for s in schedules if s in self._plans}

    def _normal(self, shape: Sequence[int]) -> Array:
        array = memory.empty(tuple(shape), self._key.dtype)
        drawn, flat = self._random.standard_normal(min(array.size, _DRAWN)), array.ravel()
        whole = array.size - array.size % drawn.size
        flat[:whole].reshape(-1, drawn.size)[:] = drawn.astype(array.dtype)
        flat[whole:] = drawn[: array.size - whole]
        return array

    def _error(self) -> float:
        """Of the latest result, which this overwrites."""
        y = self._y
        error = sampling.error(y, self._sample)
        if not error <= ERROR_BOUND:
            return error
        if self._right is None:
            self._right = y.copy()
            return error
        largest = max(y.max(), -y.min()) or 1
        y -= self._right
        return max(error, float(max(y.max(), -y.min()) / largest))

    def _copies(self, packed: Array) -> Sequence[int]:
        """The addresses of the weights, in the order in which runs should take them."""
        if self._cold is None or not 0 < 2 * packed.size < self._cold.size - memory.ALIGNMENT:
            return [memory.address(packed)]
        step = packed.size + -packed.size % memory.ALIGNMENT
        count = self._cold.size // step
        self._cold[: count * step].reshape(count, step)[:, : packed.size] = packed
        return range(start := memory.address(self._cold), start + count * step, step)


def _timed(plan: Plan, weights: int) -> float:
    start = time.perf_counter()
    plan.run(weights)
    return time.perf_counter() - start
