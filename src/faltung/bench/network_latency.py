"""The costs around a network: its first answer, a new input size, and memory."""

from __future__ import annotations

import gc
import statistics
import tempfile
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import faltung
from faltung.bench import networks
from faltung.bench.engines import Engine, Faltung, Ncnn
from faltung.bench.latency import TINY, resize_cost
from faltung.bench.layer import Layer
from faltung.bench.model import Options
from faltung.bench.network import WholeNetwork
from faltung.bench.networks import Shape
from faltung.bench.worker import Worker
from faltung.formats import onnx as onnx_format

# Most networks need sides that are multiples of their total stride, which is at most this.
WIDER_BY = 32


@dataclass(frozen=True)
class NetworkLatency:
    """Seconds and bytes, each from a new process."""

    network: str
    cold: float
    """From `load` to the first answer, with an empty kernel cache."""
    cached: float
    """The same with the kernels on disk."""
    steady: float
    new_size: float | None
    """The median extra time of a first call, over five new widths; None if the width is fixed."""
    new_size_kernels: int | None
    file_bytes: int
    memory_bytes: int
    """Resident memory after a few runs, above that of a process that has run a tiny network."""
    ncnn_memory_bytes: int | None


def measure_network(
    target: str, shapes: Sequence[Shape], options: Options, time_limit: float, *, ncnn: bool
) -> NetworkLatency:
    """Measure a named network or a file, in processes that share a new kernel cache."""
    model = WholeNetwork.find(target, shapes)
    tiny = WholeNetwork.find(str(Layer(TINY).onnx_file()))
    free = networks.onnx_file(target, dynamic=True) if model.name else Path(target).absolute()
    first = onnx_format.load(free).inputs[0].shape or ()
    resizable = len(model.ports) == 1 and len(first) == 4 and not isinstance(first[3], int)

    with tempfile.TemporaryDirectory(prefix="faltung-") as cache:

        def worker() -> Worker:
            return Worker(time_limit, {"FALTUNG_CACHE_DIR": cache})

        answers = []
        for _ in range(2):
            with worker() as process:
                answers.append(process.call(_first_answer, model, options))
        with worker() as process:
            memory = process.call(_memory, Faltung, options, tiny, model)
            extra = kernels = None
            if resizable:
                extra, kernels = process.call(_new_size, free, model, options)
    theirs = None
    if ncnn:
        with Worker(time_limit) as process:
            theirs = process.call(_memory, Ncnn, options, tiny, model)
    (cold, _), (cached, steady) = answers
    name, size = f"{target} {model.shapes}", model.path.stat().st_size
    return NetworkLatency(name, cold, cached, steady, extra, kernels, size, memory, theirs)


def _first_answer(model: WholeNetwork, options: Options) -> tuple[float, float]:
    feeds = model.inputs()
    start = time.perf_counter()
    network = faltung.load(model.path, threads=options.threads, algorithm=options.algorithm)
    network.run(feeds)
    first = time.perf_counter() - start
    return first, min(timeit.repeat(lambda: network.run(feeds), number=1, repeat=5))


def _new_size(path: Path, model: WholeNetwork, options: Options) -> tuple[float, int]:
    network = faltung.load(path, threads=options.threads, algorithm=options.algorithm)
    (x,) = model.inputs().values()
    network(x)
    # A size that brings a layer into a new class also compiles and packs, so several are tried.
    inputs = (np.pad(x, [(0, 0)] * 3 + [(0, WIDER_BY * n)], "wrap") for n in range(1, 6))
    seconds, kernels = zip(*(resize_cost(partial(network, wider)) for wider in inputs), strict=True)
    return statistics.median(seconds), sum(kernels)


def _memory(
    kind: type[Engine[Any]], options: Options, tiny: WholeNetwork, model: WholeNetwork
) -> int:
    import psutil

    def resident() -> int:
        gc.collect()
        return int(psutil.Process().memory_info().rss)

    engine = kind(options)
    engine.prepare(tiny).run()
    model.inputs()  # Making them may import an image library.
    before = resident()
    runner = engine.prepare(model)
    for _ in range(3):
        runner.run()
    return resident() - before
