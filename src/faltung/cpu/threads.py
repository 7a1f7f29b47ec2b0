"""The threads that run plans.

Workers are started and put to sleep through CPython's portable thread and lock functions, but
they live in native code and never take the GIL.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from faltung.cpu import executor, memory
from faltung.cpu.executor import Job, Seat
from faltung.cpu.jit import compiler
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.target import host
from faltung.cpu.machine import MAX_THREADS

_POINTER = ctypes.c_void_p
_Kind = TypeVar("_Kind", bound="Team")
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[_POINTER] * 4)


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python_api("PyThread_allocate_lock", _POINTER)()
    _python_api("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(lock, 0)
    return lock


@functools.cache
def _native(function: Callable[[Builder], None], parameters: int) -> int:
    def generate() -> str:
        k = Builder(host(), function.__name__, parameters)
        function(k)
        return k.module()

    return compiler.load(function.__name__, f"executor.{function.__name__}", host(), generate)


class Team:
    """A caller's seat and those of its workers, with the memory of each. One run at a time."""

    def __init__(self, seats: int) -> None:
        self._words = memory.pages(8 * (Job.SEATS + seats * Seat.WORDS)).view(np.int64)
        self._seats = self._words[Job.SEATS :].reshape(seats, Seat.WORDS)
        self._job = memory.address(self._words)
        self._memory: list[NDArray[np.uint8]] = []
        self._scratch_bytes = 0
        self._lead = _ENTRY(_native(executor.lead, 4))
        for at, name in (Job.ACQUIRE, "acquire_lock_timed"), (Job.RELEASE, "release_lock"):
            self._words[at] = ctypes.cast(ctypes.pythonapi[f"PyThread_{name}"], _POINTER).value or 0
        self._words[Job.NAP_LOCK] = _held_lock()

    def _hire(self, number: int) -> None:
        """Start a worker. If the system refuses, the others take its share."""
        seat = self._seats[number]
        seat[[Seat.JOB, Seat.NUMBER, Seat.LOCK]] = self._job, number, _held_lock()
        # Workers outlive the interpreter's objects, so the words that they watch are never freed.
        _python_api("Py_IncRef", None, ctypes.py_object)(self._words)
        start = _python_api("PyThread_start_new_thread", ctypes.c_ulong, _POINTER, _POINTER)
        start(_native(executor.follow, 1), memory.address(seat))

    def _reserve(self, threads: int, scratch_bytes: int) -> None:
        if threads <= len(self._memory) and scratch_bytes <= self._scratch_bytes:
            return
        known, scratch_bytes = len(self._memory), max(scratch_bytes, self._scratch_bytes)
        # Pages count only once they are touched, so room to grow is free and saves faults later.
        scratch_bytes = next((n for n in (2**18, 2**25) if n >= scratch_bytes), scratch_bytes)
        self._scratch_bytes = -1  # if this is interrupted, the next run starts over
        self._memory = [memory.pages(scratch_bytes) for _ in range(max(known, threads))]
        self._seats[: len(self._memory), Seat.MEMORY] = list(map(memory.address, self._memory))
        self._scratch_bytes = scratch_bytes
        for number in range(max(known, 1), threads):
            self._hire(number)

    def run(self, table: int, buffers: bytes, threads: int, scratch_bytes: int) -> None:
        """Run a table to its end. After an exception, such as Ctrl-C, no thread is left in it."""
        self._reserve(threads, scratch_bytes)
        unfinished = True
        try:
            unfinished = self._lead(self._job, table, buffers, threads)
            while unfinished:
                unfinished = self._lead(self._job, None, None, None)
        finally:
            if unfinished:
                self._words[Job.CANCELLED] = 1
                self._lead(self._job, None, None, None)


class OpenMp(NamedTuple):
    """The addresses of `GOMP_parallel` and `omp_get_thread_num` in a loaded OpenMP runtime."""

    parallel: int
    thread_number: int


class _Borrower(Team):
    """A team whose workers are an OpenMP runtime's, for the length of a run."""

    def __init__(self) -> None:
        super().__init__(MAX_THREADS)
        self._lead = _ENTRY(_native(executor.borrow, 4))
        self._words[Job.BODY] = _native(executor.borrowed, 1)

    def _hire(self, number: int) -> None:
        """The runtime has the threads."""

    def run_on(
        self, runtime: OpenMp, table: int, buffers: bytes, threads: int, scratch: int
    ) -> None:
        self._reserve(threads, scratch)
        self._words[Job.PARALLEL], self._words[Job.THREAD_NUMBER] = runtime
        self._lead(self._job, table, buffers, threads)


# Another library's idle OpenMP workers spin, and would halve the speed of ours beside them. While
# this holds their runtime, plans run on them instead, and Ctrl-C waits for the end of a plan.
lender: ContextVar[OpenMp | None] = ContextVar("lender", default=None)


class _Pool:
    """The process's one team with workers, and lone seats for callers who do not get it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.team: Team | None = None
        self.idle: list[Team] = []
        self.borrowers: list[_Borrower] = []


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def _take(idle: list[_Kind], make: Callable[[], _Kind]) -> _Kind:
    try:
        return idle.pop()
    except IndexError:
        return make()


def run(table: int, buffers: bytes, threads: int, scratch_bytes: int) -> None:
    """Run a table. While another caller has the workers, this one computes on its own."""
    lock, idle, borrowers = _pool.lock, _pool.idle, _pool.borrowers
    if threads > 1 and (runtime := lender.get()):
        borrower = _take(borrowers, _Borrower)
        borrower.run_on(runtime, table, buffers, threads, scratch_bytes)
        borrowers.append(borrower)
    elif threads > 1 and lock.acquire(blocking=False):
        try:
            if _pool.team is None:
                _pool.team = Team(MAX_THREADS)
            _pool.team.run(table, buffers, threads, scratch_bytes)
        finally:
            lock.release()
    else:
        team = _take(idle, lambda: Team(1))
        team.run(table, buffers, 1, scratch_bytes)
        idle.append(team)
