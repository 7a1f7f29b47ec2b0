"""The costs around a convolution: first calls, a new image size, and the overhead of a call."""

from __future__ import annotations

import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from faltung.bench.layer import conv_arguments, random_parameters
from faltung.bench.model import Options
from faltung.bench.worker import Worker
from faltung.conv import Conv2d
from faltung.cpu.jit import compiler
from faltung.notation import parse_workload
from faltung.workload import Workload

TINY = parse_workload("1x8x4x4,3x3,p1")


@dataclass(frozen=True)
class Latency:
    """Seconds that a layer takes, each in a process that has only imported Faltung."""

    cold: float
    """Making the layer and calling it, with an empty kernel cache."""
    cached: float
    """The same with the kernels on disk."""
    loading: float
    """The part of `cached` that goes on loading kernels."""
    steady: float
    """A later call."""
    new_size: float
    """What the first call on an image two pixels higher and wider takes beyond later ones."""
    new_size_kernels: int
    """The kernels that this image needed compiled: none if it is in the same size class."""


def measure_latency(workload: Workload, options: Options, time_limit: float) -> Latency:
    """Measure a layer in two new processes that share a new kernel cache."""
    with tempfile.TemporaryDirectory(prefix="faltung-") as cache:
        runs = []
        for _ in range(2):
            with Worker(time_limit, {"FALTUNG_CACHE_DIR": cache}) as worker:
                runs.append(worker.call(_first_calls, workload, options))
    empty, filled = runs
    return replace(empty, cached=filled.cached, loading=filled.loading)


def measure_overhead(options: Options) -> float:
    """Seconds for a prepared call on `TINY`, whose arithmetic is next to nothing."""
    conv = Conv2d(*random_parameters(TINY, seed=0), **conv_arguments(TINY, options))
    x, calls = np.ones(TINY.input_shape, np.float32), 1000
    return min(timeit.repeat(lambda: conv(x), number=calls, repeat=7)) / calls


def resize_cost(call: Callable[[], object]) -> tuple[float, int]:
    """The seconds that a first call takes beyond later ones, and the kernels that it compiles."""
    before = compiler.statistics.compiled
    first, *later = timeit.repeat(call, number=1, repeat=10)
    return first - min(later), compiler.statistics.compiled - before


def _first_calls(workload: Workload, options: Options) -> Latency:
    """Runs in a new process. The first call counts as both cold and cached: the caller knows."""
    parameters = random_parameters(workload, seed=0)
    x = np.ones(workload.input_shape, np.float32)
    larger = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")

    start = time.perf_counter()
    conv = Conv2d(*parameters, **conv_arguments(workload, options))
    conv(x)
    first = time.perf_counter() - start
    loading = compiler.statistics.seconds
    steady = min(timeit.repeat(lambda: conv(x), number=1, repeat=10))
    return Latency(first, first, loading, steady, *resize_cost(lambda: conv(larger)))
