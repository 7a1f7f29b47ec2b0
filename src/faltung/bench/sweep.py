"""Hundreds of layers against the peers, in minutes.

Layers are framed as in `layer`, with fewer copies. Each engine takes a whole batch of layers in a
turn, so that little time goes on the rests between engines. A time is the best of all runs.
"""

from __future__ import annotations

import math
import time
import timeit
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from faltung.bench import contest
from faltung.bench.engines import Faltung, OnnxRuntime, OpenVino
from faltung.bench.model import Options, Runner
from faltung.bench.pooled import PooledGradient, PooledInt8Layer, PooledLayer
from faltung.bench.race import LOOSE_TOLERANCE, REST_SECONDS, Entrant, engine_of
from faltung.bench.shapes import Shape, family, image_bytes
from faltung.bench.worker import Worker, WorkerError
from faltung.cpu import machine
from faltung.notation import format_workload, parse_workload
from faltung.workload import Workload

WORKS = "forward", "grad-input", "grad-weight", "int8"
INPUTS = "dense", "relu"
# Each engine holds a few times this for the layers of one batch.
_BATCH_BYTES = 500e6
_WAKE_SECONDS = 0.05
# A turn on a layer has two runs, unless the first is long, and goes on for at least this time.
_TURN_SECONDS, _LONG_SECONDS = 0.003, 0.1
_EMPTY = parse_workload("1x8x1x1,1x1")

_Work = PooledLayer | PooledGradient


@dataclass(frozen=True)
class _Job:
    """What one engine runs for one figure: `timed`, less `frame`, over `copies`."""

    timed: _Work
    copies: int = 1
    frame: _Work | None = None
    checked: _Work | None = None


@dataclass
class _Figure:
    job: _Job
    timed: float = math.inf
    frame: float = math.inf
    facts: dict[str, Any] = field(default_factory=dict)

    def conclude(self, overhead: float) -> dict[str, Any]:
        seconds = (self.timed - self.frame) / self.job.copies
        if "failure" in self.facts:
            return self.facts
        if not seconds > 0:
            return {**self.facts, "failure": "too quick to tell from the engine's overhead"}
        return {**self.facts, "seconds": max(seconds - overhead, seconds / 2)}


def entrants(work: str, options: Options, peers: Collection[str]) -> tuple[Entrant, ...]:
    """Faltung, and then those of the direct engines among `peers` that can do the work."""
    if work.startswith("grad"):
        return contest.against_autograd(options, peers, layouts=("NHWC",)).entrants
    able = {"onnxruntime", "openvino"} | ({"torch"} if work == "forward" else set())
    return contest.against_peers(options, able & {*peers}).entrants


def _job(work: str, entrant: Entrant, workload: Workload, relu: bool) -> _Job:
    if work.startswith("grad"):
        gradient = PooledGradient(workload, work == "grad-weight", relu)
        return _Job(gradient, checked=gradient)
    kind = PooledInt8Layer if work == "int8" else PooledLayer
    copies = 2 if workload.flops > 8e8 else 3 if workload.flops > 1e8 else 6
    full, frame = kind.framed(workload, relu=relu, copies=copies)
    if entrant.engine in (OnnxRuntime, OpenVino):
        return _Job(full, full.copies - frame.copies, frame)
    return _Job(full, full.copies, checked=kind(workload, relu=relu) if entrant.ours else None)


def _batches(shapes: Sequence[Shape]) -> Iterator[list[Shape]]:
    batch: list[Shape] = []
    held = 0
    for shape in shapes:
        batch.append(shape)
        held += image_bytes(shape.workload) + 4 * math.prod(shape.workload.weight_shape)
        if held > _BATCH_BYTES or shape is shapes[-1]:
            yield batch
            batch, held = [], 0


class Sweep(ExitStack):
    """A process for each entrant, of which the first is Faltung.

    The peers do the same arithmetic whatever the data, so they run only the first kind of input.
    """

    def __init__(
        self, work: str, inputs: Sequence[str], runners: Sequence[Entrant], time_limit: float
    ) -> None:
        super().__init__()
        self._work, self._inputs = work, inputs
        self._workers = {e: self.enter_context(Worker(time_limit)) for e in runners}
        self._abandoned = False
        self.overheads: dict[str, float] = {}
        """By entrant, the time of a call on next to nothing, which is taken off its figures."""

    def run(
        self, shapes: Sequence[Shape], rounds: int, advance: Callable[[], None]
    ) -> Iterator[list[dict[str, Any]]]:
        """Give the reports on one batch of layers after another."""
        for entrant, worker in self._workers.items():
            job = _job(self._work, entrant, _EMPTY, False)
            # A frame takes a graph's overhead with it. No gradient is timed in one.
            if job.frame is None and job.copies > 1:
                self.overheads[entrant.name] = worker.call(_overhead, entrant, job)
        for batch in _batches(shapes):
            yield self._batch(batch, rounds)
            for _ in batch:
                advance()

    def _batch(self, shapes: Sequence[Shape], rounds: int) -> list[dict[str, Any]]:
        figures = {
            entrant: {
                (shape, kind): _Figure(_job(self._work, entrant, shape.workload, kind == "relu"))
                for shape in shapes
                for kind in self._inputs[: None if entrant.ours else 1]
            }
            for entrant in self._workers
        }
        with ThreadPoolExecutor(machine.thread_count()) as pool:
            try:  # The last peers take longest to prepare, so they start first.
                list(pool.map(lambda e: self._turn(e, figures[e].values()), reversed(figures)))
            except KeyboardInterrupt:
                self._abandoned = True
                raise
        for _ in range(rounds):
            for entrant, own in figures.items():
                time.sleep(REST_SECONDS)
                self._turn(entrant, own.values(), timing=True)
        reports: dict[Shape, dict[str, Any]] = {
            shape: {
                "layer": format_workload(shape.workload),
                "names": shape.names,
                "family": family(shape.workload),
                "flops": shape.workload.flops,
                "faltung": {},
                "peers": {},
            }
            for shape in shapes
        }
        for entrant, own in figures.items():
            for (shape, kind), figure in own.items():
                side, name = ("faltung", kind) if entrant.ours else ("peers", entrant.name)
                reports[shape][side][name] = figure.conclude(self.overheads.get(entrant.name, 0))
        return list(reports.values())

    def _turn(self, entrant: Entrant, figures: Collection[_Figure], timing: bool = False) -> None:
        worker, first = self._workers[entrant], True
        for figure in figures:
            if "failure" in figure.facts or self._abandoned:
                continue
            try:
                if timing:
                    timed, frame = worker.call(_time, entrant, figure.job, first * _WAKE_SECONDS)
                    figure.timed, figure.frame = min(figure.timed, timed), min(figure.frame, frame)
                else:
                    figure.facts = worker.call(_prepare, entrant, figure.job, first)
            except WorkerError as error:
                figure.facts["failure"] = str(error)
            first = False


# What follows runs in an entrant's process.


@cache
def _runner(entrant: Entrant, work: _Work) -> Runner:
    return engine_of(entrant).prepare(work)


@cache
def _warm_runner(entrant: Entrant, work: _Work) -> Runner:
    runner = _runner(entrant, work)
    if not entrant.ours:
        runner.run()
    return runner


def _overhead(entrant: Entrant, job: _Job) -> float:
    run, calls = _runner(entrant, job.timed).run, 50
    return min(timeit.repeat(run, number=calls, repeat=7)) / calls / job.copies


def _prepare(entrant: Entrant, job: _Job, first: bool) -> dict[str, Any]:
    if first:
        _runner.cache_clear()
        _warm_runner.cache_clear()
    facts: dict[str, Any] = {}
    if checked := job.checked:
        same = checked == job.timed
        runner = _runner(entrant, checked) if same else engine_of(entrant).prepare(checked)
        error = checked.error(runner.run()[0])
        tolerance = checked.tolerance
        if entrant.engine is not Faltung or entrant.options.algorithm != "auto":
            tolerance = max(tolerance, LOOSE_TOLERANCE)
        if not error <= tolerance:
            return {"failure": f"wrong answer: error {error:.1e} is above {tolerance:.0e}"}
        facts = {"error": error, "algorithm": runner.algorithm()}
    for work in filter(None, (job.timed, job.frame)):
        ready = _runner(entrant, work)
        # A peer's threads would go on spinning against the engine that prepares beside it.
        if entrant.ours and work != checked:
            ready.run()
    return facts


def _time(entrant: Entrant, job: _Job, warm_up: float) -> tuple[float, float]:
    run = _warm_runner(entrant, job.timed).run
    run_frame = _warm_runner(entrant, job.frame).run if job.frame else None
    timed: list[float] = []
    frame: list[float] = []
    start = time.perf_counter()
    while True:
        frame.append(timeit.timeit(run_frame, number=1) if run_frame else 0)
        timed.append(timeit.timeit(run, number=1))
        least = _TURN_SECONDS if len(timed) > 1 else _LONG_SECONDS
        if time.perf_counter() - start > warm_up + least:
            return min(timed), min(frame)
