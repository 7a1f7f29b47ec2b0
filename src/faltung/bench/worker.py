"""A child process that runs functions, so that a crash or a hang costs only one measurement."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import ParamSpec, Self, TypeVar, cast

from faltung.cpu.jit import cache

_P = ParamSpec("_P")
_T = TypeVar("_T")


class WorkerError(ChildProcessError):
    """A call raised, crashed or ran out of time. The message is one line."""


class Worker:
    """A process that starts on the first call, and again after a call has killed it.

    Its output is discarded, and its temporary files are removed however it ends.
    """

    def __init__(self, time_limit: float, environment: Mapping[str, str] | None = None) -> None:
        self.time_limit = time_limit
        self._environment = {"FALTUNG_CACHE_DIR": str(cache.directory().parent.absolute())}
        self._environment |= environment or {}
        self._child: tuple[BaseProcess, Connection, tempfile.TemporaryDirectory[str]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run a picklable function in the process."""
        process, pipe, _ = self._child or self._start()
        try:
            pipe.send((function, args, kwargs))
            answer = pipe.recv() if pipe.poll(self.time_limit) else None
        except (EOFError, OSError):
            self._stop()
            raise WorkerError(f"crashed with exit code {process.exitcode}") from None
        if answer is None:
            self._stop()
            raise WorkerError(f"no answer within {self.time_limit:g} s")
        failure, result = answer
        if failure:
            raise WorkerError(failure)
        return cast(_T, result)

    def _start(self) -> tuple[BaseProcess, Connection, tempfile.TemporaryDirectory[str]]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        folder = tempfile.TemporaryDirectory(prefix="faltung-", ignore_cleanup_errors=True)
        arguments = theirs, folder.name, self._environment
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        self._child = process, ours, folder
        return self._child

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            process, pipe, folder = child
            process.kill()
            process.join()
            pipe.close()
            folder.cleanup()


def _serve(pipe: Connection, folder: str, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C by killing us.
    if "fork" in multiprocessing.get_all_start_methods():
        # Under "spawn", a library's lock is a named semaphore, which being killed would leak.
        multiprocessing.set_start_method("fork", force=True)
    tempfile.tempdir = folder
    os.chdir(folder)  # Converters leave files in the working directory.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send((None, function(*args, **kwargs)))
        except Exception as error:  # noqa: BLE001  (each engine has its own exceptions)
            pipe.send((" ".join(str(error).split()) or type(error).__name__, None))
