"""The float64 answer at a few places, to check results whose whole reference would take too long.

Images are NHWC and weights OHWI, as in `reference`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faltung.workload import Axis, Workload

_Array = NDArray[Any]
_PLACES = 32


class Sample(NamedTuple):
    """An index into a result, and the right values there."""

    places: tuple[_Array, ...]
    values: NDArray[np.float64]


def error(result: _Array, sample: Sample) -> float:
    """The largest difference over the largest value. It is NaN unless all the result is finite."""
    largest = float(np.maximum(result.max(), -result.min()))
    difference = float(np.abs(result[sample.places] - sample.values).max())
    return difference / (largest or 1) if np.isfinite(largest) else np.nan


def forward_error(workload: Workload, x: _Array, w: _Array, bias: _Array, y: _Array) -> float:
    """The `error` of a convolution's result."""
    return error(y, forward(workload, x, w, bias))


def forward(workload: Workload, x: _Array, w: _Array, bias: _Array) -> Sample:
    """A sample of `conv(x, w) + bias`."""
    rows, columns = _terms(workload.height), _terms(workload.width)

    def value(image: int, row: int, column: int, output: int) -> Any:
        (_, r, i), (_, s, j) = rows[:, rows[0] == row], columns[:, columns[0] == column]
        first = output // workload.group_outputs * workload.group_inputs
        window = x[image, i[:, None], j, first : first + workload.group_inputs]
        return _dot(window, w[output, r[:, None], s]) + bias[output]

    return _sample(workload.output_shape, value)


def input_gradient(workload: Workload, dy: _Array, w: _Array) -> Sample:
    """A sample of the input's gradient."""
    rows, columns = _terms(workload.height), _terms(workload.width)

    def value(image: int, row: int, column: int, channel: int) -> Any:
        (p, r, _), (q, s, _) = rows[:, rows[2] == row], columns[:, columns[2] == column]
        group, within = divmod(channel, workload.group_inputs)
        outputs = slice(group * workload.group_outputs, (group + 1) * workload.group_outputs)
        taps = w[outputs, :, :, within].transpose(1, 2, 0)
        return _dot(dy[image, p[:, None], q, outputs], taps[r[:, None], s])

    return _sample(workload.input_shape, value)


def weight_gradient(workload: Workload, x: _Array, dy: _Array) -> Sample:
    """A sample of the weights' gradient."""
    rows, columns = _terms(workload.height), _terms(workload.width)

    def value(output: int, row: int, column: int, within: int) -> Any:
        (p, _, i), (q, _, j) = rows[:, rows[1] == row], columns[:, columns[1] == column]
        channel = output // workload.group_outputs * workload.group_inputs + within
        return _dot(dy[..., output][:, p[:, None], q], x[..., channel][:, i[:, None], j])

    # Each of these sums passes through the whole of both tensors.
    return _sample(workload.weight_shape, value, _PLACES // 4)


def _terms(axis: Axis) -> _Array:
    """Three rows: the output, the tap and the input of each product that reads no padding."""
    output, tap = np.indices((axis.output, axis.kernel))
    position = output * axis.stride + tap * axis.dilation - axis.before
    return np.stack([output, tap, position])[:, (position >= 0) & (position < axis.size)]


def _dot(a: _Array, b: _Array) -> Any:
    return (a.astype(np.float64) * b).sum()


def _sample(shape: Sequence[int], value: Callable[..., Any], count: int = _PLACES) -> Sample:
    """The first and the last element, and others at random."""
    places = np.random.default_rng(0).integers(shape, size=(count, len(shape)))
    places[0], places[1] = 0, np.subtract(shape, 1)
    return Sample(tuple(places.T), np.array([value(*place) for place in places.tolist()]))
