"""Check several engines on the same tasks, then time them in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faltung.bench.engines import Engine, Faltung
from faltung.bench.model import Array, Model, Options, Runner
from faltung.bench.worker import Worker, WorkerError
from faltung.cpu import machine
from faltung.cpu.jit import compiler

# Long enough for the previous engine's idle threads to stop spinning.
REST_SECONDS = 0.25
# A turn on a task lasts this long, and at least this many runs after one to warm the caches.
_TURN_SECONDS = 0.03
_TURN_RUNS = 2
# Threads that wake from rest can share a core until the system spreads them, so the first task of a
# round runs this long before it is timed.
_WAKE_SECONDS = 0.1


@dataclass(frozen=True)
class Task:
    """One row of a report. It costs the time of `timed`, less that of `frame`, over `copies`."""

    name: str
    flops: int
    checked: Model
    timed: Model
    frame: Model | None = None
    copies: int = 1


@dataclass(frozen=True)
class Entrant:
    """One column of a report: an engine and its options."""

    name: str
    engine: type[Engine]
    options: Options

    @property
    def ours(self) -> bool:
        """Whether the engine is Faltung."""
        return self.engine is Faltung

    @property
    def tolerance(self) -> float:
        """Faltung's promise for its own choice of algorithm; otherwise what marks a fault."""
        # MNN's largest Winograd tiles come close to 1e-3 on ordinary data.
        return 3e-5 if self.ours and self.options.algorithm == "auto" else 5e-3


@dataclass
class Result:
    """What one entrant did on one task. After a failure, `seconds` is None."""

    seconds: float | None = None
    error: float | None = None
    algorithm: str | None = None
    first_call_seconds: float | None = None
    kernels_compiled: int = 0
    failure: str | None = None
    # For each round, the median time of the timed model and of its frame.
    rounds: list[tuple[float, float]] = field(default_factory=list)


def race(
    tasks: Sequence[Task],
    entrants: Sequence[Entrant],
    *,
    rounds: int,
    time_limit: float,
    advance: Callable[[], None],
) -> list[dict[str, Result]]:
    """Give each task's results by entrant, calling `advance` once a task, entrant and pass.

    There is one pass to check and prepare, then one for each round. A time is the median of the
    best round. Raises ValueError if the first entrant can do none of the tasks.
    """
    results = [{entrant.name: Result() for entrant in entrants} for _ in tasks]
    expected = [task.checked.expected() for task in tasks]

    def take_turn(entrant: Entrant, *, timing: bool = False) -> None:
        worker, warm_up = workers[entrant], _WAKE_SECONDS
        for task, row, answer in zip(tasks, results, expected, strict=True):
            result = row[entrant.name]
            if result.failure or abandoned:
                advance()
                continue
            try:
                if timing:
                    result.rounds.append(worker.call(_time, entrant, task, warm_up))
                    warm_up = 0
                else:
                    y, result = worker.call(_prepare, entrant, task)
                    row[entrant.name] = _judge(result, y, answer, entrant.tolerance)
            except WorkerError as error:
                result.failure = str(error)
            advance()

    abandoned = False
    with ThreadPoolExecutor(machine.thread_count()) as pool, ExitStack() as stack:
        workers = {entrant: stack.enter_context(Worker(time_limit)) for entrant in entrants}
        # Faltung's first calls are measurements, so only the peers prepare side by side.
        for entrant in entrants:
            if entrant.ours:
                take_turn(entrant)
        if all(failures := [row[entrants[0].name].failure for row in results]):
            raise ValueError(f"{tasks[0].name}: {failures[0]}")
        try:
            # The last peers have converters to run, so they start first.
            list(pool.map(take_turn, [entrant for entrant in entrants[::-1] if not entrant.ours]))
        except KeyboardInterrupt:
            abandoned = True
            raise
        for _ in range(rounds):
            for entrant in entrants:
                time.sleep(REST_SECONDS)
                take_turn(entrant, timing=True)

    for task, row in zip(tasks, results, strict=True):
        for result in row.values():
            _conclude(result, task.copies)
    return results


def _judge(result: Result, y: Array, expected: NDArray[np.float64], tolerance: float) -> Result:
    if y.shape != expected.shape:
        result.failure = f"wrong answer: shape {y.shape} instead of {expected.shape}"
    elif not np.isfinite(y).all():
        result.failure = "wrong answer: not finite"
    else:
        result.error = float(np.abs(y - expected).max() / np.abs(expected).max())
        if result.error > tolerance:
            result.failure = f"wrong answer: error {result.error:.1e} is above {tolerance:.0e}"
    return result


def _conclude(result: Result, copies: int) -> None:
    if result.failure:
        return
    timed, frame = map(min, zip(*result.rounds, strict=True))
    if timed > frame:
        result.seconds = (timed - frame) / copies
    else:
        result.failure = "too quick to tell from the engine's overhead"


# What follows runs in an entrant's process.


@cache
def _engine(entrant: Entrant) -> Engine:
    return entrant.engine(entrant.options)


@cache
def _runner(entrant: Entrant, model: Model) -> Runner:
    runner = _engine(entrant).prepare(model)
    for _ in range(3):  # ONNX Runtime traces its first run and allocates its arena in the second.
        runner.run()
    return runner


def _prepare(entrant: Entrant, task: Task) -> tuple[Array, Result]:
    engine, compiled = _engine(entrant), compiler.statistics.compiled
    runner = engine.prepare(task.checked)
    start = time.perf_counter()
    y = runner.run()
    seconds = time.perf_counter() - start
    result = Result(
        algorithm=runner.algorithm(),
        first_call_seconds=seconds,
        kernels_compiled=compiler.statistics.compiled - compiled,
    )
    for model in (task.timed, task.frame):
        if model:
            _runner(entrant, model)
    return np.array(y), result


def _time(entrant: Entrant, task: Task, warm_up: float) -> tuple[float, float]:
    run = _runner(entrant, task.timed).run
    run_frame = _runner(entrant, task.frame).run if task.frame else lambda: None
    deadline = time.perf_counter() + warm_up
    run()
    while time.perf_counter() < deadline:
        run()
    timed: list[float] = []
    frame: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while len(timed) < _TURN_RUNS or time.perf_counter() < deadline:
        # They alternate, so that the frame finds the caches as cold as it does inside the model.
        for function, samples in ((run_frame, frame), (run, timed)):
            start = time.perf_counter()
            function()
            samples.append(time.perf_counter() - start)
    return statistics.median(timed), statistics.median(frame)
