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

    As a kernel argument it is a pointer. Under a `View` it holds the current box of `origin`.
    """

    count: int
    dtype: np.dtype[Any]
    origin: Regions | None = None

    @property
    def nbytes(self) -> int:
        """The size, with a cache line to spare for vectors that run past the last element."""
        return self.count * self.dtype.itemsize + CACHE_LINE_BYTES


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a C-contiguous array."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1])


class View(NamedTuple):
    """A 4-D tensor in NHWC order, or OHWI for weights. Strides and offset count elements.

    The storage is the number of a buffer whose address comes with each run, or an array that the
    plan keeps, or a thread's scratch.
    """

    storage: int | NDArray[Any] | Scratch
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0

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
    def private(regions: Regions, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
        """A tensor of which each work item keeps only its box of `regions`, channels innermost."""
        extent = regions.extent
        strides = dense_strides(extent)
        return View(Scratch(extent[0] * strides[0], dtype, regions), shape, strides, dtype)

    @property
    def channels_last(self) -> bool:
        """Whether each pixel's channels are consecutive."""
        return self.strides[3] == 1 or self.shape[3] == 1

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """`count` positions along an axis, from `start` on and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return View(self.storage, tuple(shape), tuple(strides), self.dtype, offset)

    def transposed(self, *order: int) -> View:
        """The same tensor with its axes in another order."""
        shape, strides = (tuple(sizes[i] for i in order) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)
