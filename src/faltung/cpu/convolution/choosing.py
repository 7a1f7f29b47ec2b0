"""The schedule of a forward convolution on this machine: the tuned one, or else the default."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.jit.target import Target, model_name
from faltung.schedule import Choice, choose, tuned
from faltung.schedule.choice import ONCE, for_one_use

_asked: ContextVar[list[tuned.Key] | None] = ContextVar("asked", default=None)


def choice_for(key: tuned.Key, target: Target, algorithm: str) -> Choice:
    """Records count only where the algorithm is left to "auto"."""
    cpu, wanted = describe_cpu(target), "auto" if algorithm == ONCE else algorithm
    default = choose(key.workload, key.dtype, cpu, wanted, key.rectified)
    if wanted != "auto":
        return default
    if algorithm == ONCE:
        default = for_one_use(default, key.workload, key.dtype.itemsize, cpu)
    if (asked := _asked.get()) is not None:
        asked.append(key)
    if (schedule := book(target).find(key)) is None:
        return default
    rivals = [(str(default.schedule), "the default, which was slower")]
    return Choice(schedule, rivals * (schedule != default.schedule), tuned=True)


def book(target: Target) -> tuned.Book:
    """This machine's records. A process reads them once."""
    return _book(tuned.folder(), target)


@functools.cache
def _book(folder: Path, target: Target) -> tuned.Book:
    return tuned.Book(folder, model_name(), target.isa, describe_cpu(target))


@contextlib.contextmanager
def noting_keys() -> Iterator[list[tuned.Key]]:
    """A list that gains the key of each convolution that this thread leaves to "auto"."""
    asked: list[tuned.Key] = []
    token = _asked.set(asked)
    try:
        yield asked
    finally:
        _asked.reset(token)
