"""Check several engines on the same tasks, then time them in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faltung.bench.engines import Engine, Faltung
from faltung.bench.model import Array, Options, Runner, Work
from faltung.bench.worker import Worker, WorkerError
from faltung.cpu import machine
from faltung.cpu.jit import compiler

# Long enough for the previous engine's idle threads to stop spinning.
REST_SECONDS = 0.25
# What marks a fault where nothing is promised. MNN's largest Winograd tiles come close to 1e-3.
LOOSE_TOLERANCE = 5e-3
# A turn on a task has at least this many runs, after one to warm the caches.
_TURN_RUNS = 2
# Threads that wake from rest can share a core until the system spreads them, so the first task of a
# round runs this long before it is timed.
_WAKE_SECONDS = 0.1


def _largest_error(y: Array, expected: NDArray[Any]) -> float:
    right = np.asarray(expected, np.float64)
    return float(np.abs(y - right).max(initial=0) / (np.abs(right).max(initial=0) or 1))


@dataclass(frozen=True)
class Task:
    """One row of a report. It costs the time of `timed`, less that of `frame`, over `copies`."""

    name: str
    flops: int
    checked: Work
    timed: Work
    frame: Work | None = None
    copies: int = 1
    tolerance: float = 3e-5
    """Faltung's promise for its own choice of algorithm."""
    turn_seconds: float = 0.03
    absent: tuple[type[Engine[Any]], ...] = ()
    """Engines that have no way to be given this task."""
    error: Callable[[Array, NDArray[Any]], float] = _largest_error
    loose_tolerance: float = LOOSE_TOLERANCE


@dataclass(frozen=True)
class Entrant:
    """One column of a report: an engine and its options."""

    name: str
    engine: type[Engine[Any]]
    options: Options

    @property
    def ours(self) -> bool:
        """Whether the engine is Faltung."""
        return issubclass(self.engine, Faltung)

    def tolerance(self, task: Task) -> float:
        """The largest error that counts as a right answer."""
        promised = self.ours and self.options.algorithm == "auto"
        return task.tolerance if promised else task.loose_tolerance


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
    best round. The others do not start if the first entrant can do none of the tasks.
    """
    results = [{entrant.name: Result() for entrant in entrants} for _ in tasks]
    expected = [task.checked.expected() for task in tasks]

    def take_turn(entrant: Entrant, *, timing: bool = False) -> None:
        worker, warm_up = workers[entrant], _WAKE_SECONDS
        for task, row, answer in zip(tasks, results, expected, strict=True):
            result = row[entrant.name]
            if result.failure or abandoned or entrant.engine in task.absent:
                advance()
                continue
            try:
                if timing:
                    result.rounds.append(worker.call(_time, entrant, task, warm_up))
                    warm_up = 0
                else:
                    y, result = worker.call(_prepare, entrant, task)
                    row[entrant.name] = _judge(result, y, answer, entrant.tolerance(task), task)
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
        if all(row[entrants[0].name].failure for row in results):
            return results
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


def _judge(
    result: Result,
    outputs: Sequence[Array],
    expected: Sequence[NDArray[Any]],
    tolerance: float,
    task: Task,
) -> Result:
    shapes, right = ([np.shape(y) for y in arrays] for arrays in (outputs, expected))
    if shapes != right:
        result.failure = f"wrong answer: shapes {shapes} instead of {right}"
    elif not all(np.isfinite(y).all() for y in expected):
        result.failure = "the right answer is not finite on this input, so it cannot be checked"
    elif not all(np.isfinite(y).all() for y in outputs):
        result.failure = "wrong answer: not finite"
    else:
        result.error = max(map(task.error, outputs, expected))
        if result.error > tolerance:
            result.failure = f"wrong answer: error {result.error:.1e} is above {tolerance:.0e}"
    return result


def _conclude(result: Result, copies: int) -> None:
    if result.failure or not result.rounds:
        return
    timed, frame = map(min, zip(*result.rounds, strict=True))
    if timed > frame:
        result.seconds = (timed - frame) / copies
    else:
        result.failure = "too quick to tell from the engine's overhead"


# What follows runs in an entrant's process.


@cache
def engine_of(entrant: Entrant) -> Engine[Any]:
    """The entrant's one engine in this process."""
    return entrant.engine(entrant.options)


@cache
def _runner(entrant: Entrant, model: Work) -> Runner:
    return engine_of(entrant).prepare(model)


def _prepare(entrant: Entrant, task: Task) -> tuple[list[Array], Result]:
    compiled = compiler.statistics.compiled
    kept = task.checked == task.timed
    runner = _runner(entrant, task.timed) if kept else engine_of(entrant).prepare(task.checked)
    start = time.perf_counter()
    outputs = runner.run()
    seconds = time.perf_counter() - start
    outputs = [np.array(y) for y in outputs]  # Some engines reuse their buffers.
    result = Result(
        algorithm=runner.algorithm(),
        first_call_seconds=seconds,
        kernels_compiled=compiler.statistics.compiled - compiled,
    )
    for model in filter(None, (task.timed, task.frame)):
        for _ in range(3):  # ONNX Runtime traces its first run and makes its arena in the second.
            _runner(entrant, model).run()
    return outputs, result


def _time(entrant: Entrant, task: Task, warm_up: float) -> tuple[float, float]:
    run = _runner(entrant, task.timed).run
    run_frame = _runner(entrant, task.frame).run if task.frame else lambda: None
    deadline = time.perf_counter() + warm_up
    run()
    while time.perf_counter() < deadline:
        run()
    timed: list[float] = []
    frame: list[float] = []
    deadline = time.perf_counter() + task.turn_seconds
    while len(timed) < _TURN_RUNS or time.perf_counter() < deadline:
        # They alternate, so that the frame finds the caches as cold as it does inside the model.
        for function, samples in ((run_frame, frame), (run, timed)):
            start = time.perf_counter()
            function()
            samples.append(time.perf_counter() - start)
    return statistics.median(timed), statistics.median(frame)
