"""Pooling and resampling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faltung.graph import adjoints
from faltung.graph.fields import Reach, Track
from faltung.graph.primitives.base import (
    Primitive,
    Shape,
    Shapes,
    across_image,
)
from faltung.workload import Axis

if TYPE_CHECKING:
    from faltung.graph.trace import Call, Tensor, Trace


@dataclass(frozen=True)
class Pool(Primitive):
    """The maximum or average of each window. NaN wins a maximum, and padding never does.

    An average divides by the number of taps that fall in the image or in the `counted` padding:
    (top, bottom, left, right). Rounding the output's size up shows as more padding after.
    """

    kind: Literal["max", "average"]
    height: Axis
    width: Axis
    counted: tuple[int, int, int, int] = (0, 0, 0, 0)

    def shape(self, *shapes: Shape) -> Shape:
        return *shapes[0][:2], self.height.output, self.width.output

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        reaches = map(Reach.window, (self.height, self.width))
        return across_image(track, *reaches, shape=shapes[0], result=result)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        if self.kind == "max":
            return t.apply(Unpool(self), dy, t.apply(PoolWinners(self), *call.inputs))
        height = Taps(*adjoints.averaging(self.height, *self.counted[:2]))
        width = Taps(*adjoints.averaging(self.width, *self.counted[2:]))
        return Resample(height, width).gradient(t, call, dy, index)


@dataclass(frozen=True)
class PoolWinners(Primitive):
    """The number, row by row, of each window's first largest tap in a max pooling."""

    pool: Pool

    def shape(self, *shapes: Shape) -> Shape:
        return self.pool.shape(*shapes)


@dataclass(frozen=True)
class Unpool(Primitive):
    """The gradient of a max pooling's input, from its `dy` and its `PoolWinners`."""

    pool: Pool

    def shape(self, *shapes: Shape) -> Shape:
        return *shapes[0][:2], self.pool.height.size, self.pool.width.size


class Taps(NamedTuple):
    """Along one axis, output `o` is the sum of `weights[o, t] * x[indices[o, t]]`.

    Indices lie in the input. With one tap, all weights are 1. `reach` holds the indices as they
    were before they were moved inside; None means anywhere. The filter is `periodic` if the weights
    repeat with it.
    """

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]
    reach: Reach | None = None
    periodic: bool = False


@dataclass(frozen=True, eq=False)
class Resample(Primitive):
    """A separable filter down and across an image: resizing, and padding that repeats pixels."""

    height: Taps
    width: Taps

    def shape(self, *shapes: Shape) -> Shape:
        return *shapes[0][:2], len(self.height.indices), len(self.width.indices)

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return across_image(
            track, self.height.reach, self.width.reach, shape=shapes[0], result=result
        )

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        filters, scale = [], 1.0
        for taps, size in zip((self.height, self.width), call.inputs[0].shape[2:], strict=True):
            indices, weights = adjoints.transposed(taps.indices, taps.weights, size, 0)
            if weights.shape[1] == 1 and (weights == weights[0]).all():
                scale, weights = scale * weights[0, 0], np.ones_like(weights)
            elif weights.shape[1] == 1:  # A lone tap has no weight.
                indices, weights = indices.repeat(2, 1), np.pad(weights, ((0, 0), (0, 1)))
            filters.append(Taps(indices, weights))
        dx = t.apply(Resample(*filters), dy)
        return dx if scale == 1 else t.compute("multiply", dx, scale)
