"""Fetches the tensors of the next phase of work while the multiplications keep the core busy."""

from __future__ import annotations

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import BYTE, INDEX, Pointer, Value
from faltung.cpu.linkage import Region, Tensor
from faltung.cpu.views import CACHE_LINE_BYTES


def list_lines(
    k: Builder, region: Region, *, tensor: Tensor, lines: Pointer, capacity: Value, append: Value
) -> None:
    """List the cache lines of a region after their count, until there are `capacity` of them.

    The tensor's columns or channels are consecutive.
    """
    lanes, line = k.lanes(INDEX), CACHE_LINE_BYTES * 8 // tensor.element.bits
    _, row_stride, column_stride, channel_stride = tensor.strides
    rows, columns, channels = (span.size for span in region[1:])
    # A row of the region is one run, or a run for each pixel, or a run for each plane.
    planar = channel_stride > column_stride
    dense = column_stride.eq(channels) & ~planar
    runs = k.where(dense, 1, k.where(planar, channels, columns))
    length = k.where(dense, columns * channels, k.where(planar, columns, channels))
    stride = k.maximum(channel_stride, column_stride)
    count = k.counter(k.where(append.ne(0), lines[0], 0))
    with k.loop(*region.images) as image, k.loop(0, runs) as run, k.loop(0, rows) as row:
        start = tensor.at(image, *(span.start for span in region[1:])) + run * stride
        start += row * row_stride
        first = count.get()
        listed = k.minimum((length + (line - 1)) // line, capacity - first)
        with k.loop(0, listed, lanes) as i:
            (lines + first + i + 1).store(start.address((k.vector(range(lanes), INDEX) + i) * line))
        count.set(first + listed)
    lines[0] = count.get()


def list_nothing(_k: Builder, _region: Region, *, lines: Pointer) -> None:
    """Leave the list empty."""
    lines[0] = 0


class Fetcher:
    """Works through a list from `list_lines` in a given number of equal bursts."""

    def __init__(self, k: Builder, lines: Pointer, bursts: Value) -> None:
        self._k, self._lines, self._count = k, lines + 1, lines[0]
        self._burst = (self._count + bursts - 1) // bursts
        self._position = k.counter()

    def burst(self) -> None:
        """Fetch the next few lines."""
        k, start = self._k, self._position.get()
        with k.loop(start, k.minimum(start + self._burst, self._count)) as i:
            (self._lines + i).load_pointer(BYTE).prefetch(level=2)
        self._position.set(start + self._burst)
