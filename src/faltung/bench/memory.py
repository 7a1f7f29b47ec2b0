"""Resident memory over time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

_SAMPLING_SECONDS = 0.001


@contextlib.contextmanager
def watched_memory() -> Iterator[list[int]]:
    """This process's resident bytes: first before the block, and then often while it runs."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    samples = [int(process.memory_info().rss)]

    # The system's own high-water mark starts from the parent's.
    def watch() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
