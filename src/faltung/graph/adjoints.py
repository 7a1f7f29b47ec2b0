"""For each input position of a filter along one axis, the outputs that read it.

A gradient that gathers through these tables writes each element once, in a fixed order.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from faltung.workload import Axis

Table = tuple[NDArray[np.int64], NDArray[np.float64]]


def transposed(indices: NDArray[Any], values: NDArray[Any], size: int, spare: float) -> Table:
    """From `[output, tap]` to `[input, reader]`: the outputs, and the values of their taps.

    Taps outside `range(size)`, or whose value is `spare`, are left out. Short rows are filled with
    that value and their first output, so that they read no pixel that they would not read anyway.
    """
    outputs, taps = np.nonzero((indices >= 0) & (indices < size) & (values != spare))
    order = np.argsort(indices[outputs, taps], kind="stable")
    outputs, taps = outputs[order], taps[order]
    inputs = indices[outputs, taps]
    places = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
    shape = size, int(places.max(initial=0)) + 1
    readers, found = np.zeros(shape, np.int64), np.full(shape, spare, np.float64)
    readers[inputs[places == 0]] = outputs[places == 0, None]
    readers[inputs, places], found[inputs, places] = outputs, values[outputs, taps]
    return readers, found


def _positions(axis: Axis) -> NDArray[Any]:
    starts = np.arange(axis.output) * axis.stride - axis.before
    return starts[:, None] + np.arange(axis.kernel) * axis.dilation


def averaging(axis: Axis, before: int, after: int) -> Table:
    """An average pooling as a filter, if it counts so much padding. Padding has the weight 0."""
    at = _positions(axis)
    counts = ((at >= -before) & (at < axis.size + after)).sum(1, keepdims=True)
    return at, ((at >= 0) & (at < axis.size)) / counts


def windows_of(axis: Axis, step: int) -> Table:
    """The windows that hold each input, and `step` times its tap's number in them or else -inf."""
    at = _positions(axis)
    numbers = np.broadcast_to(np.arange(axis.kernel) * step, at.shape)
    return transposed(at, numbers, axis.size, -np.inf)
