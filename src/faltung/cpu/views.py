"""Tensors as a plan names them, before their addresses are known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from faltung.regions import Regions

CACHE_LINE_BYTES = 64


@dataclass(frozen=True, slots=True, eq=False)
class Scratch:
    """Memory that each thread has to itself for one work item, with arbitrary contents at first.

    As a kernel argument it is a pointer.
    """

    count: int
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The size, with room for a panel of vectors that runs past the last element."""
        return self.count * self.dtype.itemsize + 6 * CACHE_LINE_BYTES


@dataclass(slots=True, eq=False)
class Buffer:
    """Part of the buffer that a run gets as `slot`. Its offset may be set until it is compiled."""

    slot: int
    nbytes: int
    offset_bytes: int = 0


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a C-contiguous array."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1]) if shape else ()


class View(NamedTuple):
    """A 4-D tensor in NHWC order, or OHWI for weights. Strides and offset count elements.

    The storage is the number of a buffer whose address comes with each run, or an array that the
    plan keeps, or a thread's scratch. With an `origin`, it holds only the current box of those
    regions. Kernels take four axes, but a view may have any number on its way to one.
    """

    storage: int | Buffer | NDArray[Any] | Scratch
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    origin: Regions | None = None

    @staticmethod
    def of(array: NDArray[Any], slot: int | None = None) -> View:
        """Describe an array: this very one, or any like it that is passed as buffer `slot`."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array if slot is None else slot, array.shape, strides, array.dtype)

    @staticmethod
    def flat(nbytes: int, dtype: DTypeLike, slot: int) -> View:
        """Describe a buffer of consecutive elements."""
        dtype = np.dtype(dtype)
        return View(slot, (1, 1, 1, nbytes // dtype.itemsize), (0, 0, 0, 1), dtype)

    @staticmethod
    def private(
        regions: Regions, shape: tuple[int, ...], dtype: np.dtype[Any], spare: int = 0
    ) -> View:
        """A tensor of which each work item keeps only its box of `regions`, channels innermost."""
        extent = regions.extent
        strides = dense_strides(extent)
        return View(
            Scratch(extent[0] * strides[0] + spare, dtype), shape, strides, dtype, 0, regions
        )

    @property
    def channels_last(self) -> bool:
        """Whether each pixel's channels are consecutive."""
        return self.strides[3] == 1 or self.shape[3] == 1

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """`count` positions along an axis, from `start` on and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return View(self.storage, tuple(shape), tuple(strides), self.dtype, offset, self.origin)

    def transposed(self, *order: int) -> View:
        """The same tensor with its axes in another order."""
        storage, shape, strides, *rest = self
        return View._make(
            (storage, tuple([shape[i] for i in order]), tuple([strides[i] for i in order]), *rest)
        )

    def broadcast(self, shape: tuple[int, ...]) -> View:
        """The tensor repeated to a shape, with a stride of zero along each of its axes of 1."""
        own = [
            0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True)
        ]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def reshaped(self, shape: tuple[int, ...]) -> View | None:
        """The same elements in row-major order in another shape, if strides can express that."""
        if 0 in shape:
            return self._replace(shape=shape, strides=dense_strides(shape))
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides, left, stride = [], 1, 1  # what remains of a run of evenly spaced elements
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = old.pop()
            while left % size:
                more, more_stride = old.pop()
                if more_stride != left * stride:
                    return None
                left *= more
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._replace(shape=shape, strides=tuple(strides[::-1]))
