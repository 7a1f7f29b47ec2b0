"""Aligned arrays for kernels to work in, and their addresses."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ALIGNMENT = 64  # A cache line, and the widest vector.

_HUGE_PAGE_BYTES = 2 << 20
_MAPPED_FROM_BYTES = 1 << 20
_BYTE = np.dtype(np.uint8)
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def address(array: NDArray[Any]) -> int:
    """The address of the element at index zero. The caller keeps the array alive."""
    try:
        return ctypes.addressof(_first_byte(array))  # Quicker than building `array.ctypes`.
    except (TypeError, ValueError):  # The array is read-only, strided or empty.
        return array.ctypes.data


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An uninitialised C-contiguous array that starts on a multiple of ALIGNMENT."""
    dtype = np.dtype(dtype)
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, _BYTE)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def pages(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed, aligned bytes for long-lived weights and scratch, on huge pages where that pays.

    A forked child gets its own copy. Raises MemoryError if the system refuses.
    """
    if nbytes < _MAPPED_FROM_BYTES:
        block = empty((nbytes,), _BYTE)
        block.fill(0)
        return block
    # A huge page is resident as a whole, so the tail gets one only if that adds at most a quarter.
    padding = -nbytes % _HUGE_PAGE_BYTES
    used = nbytes + padding if padding <= nbytes // 4 else nbytes
    try:
        # Copy-on-write access makes the mapping private; the default would share it across forks.
        mapping = mmap.mmap(-1, used + _HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    block = np.frombuffer(mapping, _BYTE)
    start = -address(block) % _HUGE_PAGE_BYTES
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, used - used % _HUGE_PAGE_BYTES)
    return block[start : start + nbytes]
