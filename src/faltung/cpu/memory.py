"""Aligned arrays for kernels to work in, and their addresses."""

import collections
import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ALIGNMENT = 64  # A cache line, and the widest vector.

_HUGE_PAGE_BYTES = 2 << 20
_MAPPED_FROM_BYTES = 1 << 20
_RECYCLED_FROM_BYTES = 8 << 20
_MOST_RECYCLED_BYTES = 64 << 20
_free_blocks: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=2)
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
    nbytes = math.prod(shape) * dtype.itemsize
    if _RECYCLED_FROM_BYTES <= nbytes <= _MOST_RECYCLED_BYTES:
        return np.ndarray(shape, dtype, _recycled(nbytes))
    block = np.empty(nbytes + ALIGNMENT, _BYTE)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def _recycled(nbytes: int) -> NDArray[np.uint8]:
    """A large block that goes back to a short list once no array uses it.

    The system would take such a block back at once, and fresh pages cost more than a light layer.
    """
    # Each operation on the list is atomic, so threads and finalizers need no lock.
    for _ in range(len(_free_blocks)):
        with contextlib.suppress(IndexError):
            block = _free_blocks.pop()
            if nbytes <= block.nbytes <= nbytes * 5 // 4:
                break
            _free_blocks.appendleft(block)
    else:
        block = pages(nbytes)
    # Views of this array refer to it rather than to the block, because its base is no array.
    owner = np.frombuffer(block.data, _BYTE)
    weakref.finalize(owner, _free_blocks.append, block).atexit = False
    return owner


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
