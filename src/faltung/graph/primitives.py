"""The few operations that every operator is made of, once the sizes are known.

Images are NCHW and weights OIHW here, whatever order a back end stores them in. A primitive has
one result. Its rules stand together: shape, and for those that are cheap enough to fold, value.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faltung.elementwise import FUNCTIONS
from faltung.graph.numpy_math import NumpyMath
from faltung.workload import Axis, ShapeError, Workload

Shape = tuple[int, ...]
Array = NDArray[Any]


def broadcast(*shapes: Shape) -> Shape:
    """The shape that NumPy's rule gives."""
    first = shapes[0]
    if shapes.count(first) + (shapes.count(()) if first else 0) == len(shapes):
        return first
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise ShapeError(f"cannot broadcast shapes {' and '.join(map(str, shapes))}")
                result[axis] = size
    return tuple(result)


class Primitive(ABC):
    """An operation with all its numbers explicit. Subclasses are frozen dataclasses."""

    @abstractmethod
    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `ShapeError`."""


class Foldable(Primitive):
    """A primitive that NumPy evaluates when all its inputs are constant."""

    @abstractmethod
    def __call__(self, *arrays: Array) -> Array:
        """The result."""


@dataclass(frozen=True)
class Conv(Primitive):
    """Convolves `x` with `w`. A bias is a separate addition."""

    workload: Workload

    def shape(self, *_: Shape) -> Shape:
        batch, height, width, channels = self.workload.output_shape
        return batch, channels, height, width


@dataclass(frozen=True)
class ConvTranspose(Primitive):
    """The transpose of the `Conv` of `workload`: from `x` of its output's shape, and its `w`, to
    its input's shape. The workload's padding may be negative.
    """

    workload: Workload

    def shape(self, *_: Shape) -> Shape:
        batch, height, width, channels = self.workload.input_shape
        return batch, channels, height, width


@dataclass(frozen=True)
class MatMul(Foldable):
    """`a @ b` for two axes or more each. The leading axes broadcast."""

    def shape(self, *shapes: Shape) -> Shape:
        a, b = shapes
        if a[-1] != b[-2]:
            raise ShapeError(f"cannot multiply matrices of shapes {a} and {b}")
        return *broadcast(a[:-2], b[:-2]), a[-2], b[-1]

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(np.matmul(*arrays))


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


class Taps(NamedTuple):
    """Along one axis, output `o` is the sum of `weights[o, t] * x[indices[o, t]]`.

    Indices lie in the input. With one tap, all weights are 1.
    """

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Resample(Primitive):
    """A separable filter down and across an image: resizing, and padding that repeats pixels."""

    height: Taps
    width: Taps

    def shape(self, *shapes: Shape) -> Shape:
        return *shapes[0][:2], len(self.height.indices), len(self.width.indices)


@dataclass(frozen=True)
class Elementwise(Foldable):
    """One of `elementwise.FUNCTIONS`, on operands of one type that broadcast."""

    function: str

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(FUNCTIONS[self.function](NumpyMath(), *arrays))


@dataclass(frozen=True)
class Reduce(Foldable):
    """Reduces the sorted `axes` to a size of 1. NaN wins a maximum or a minimum."""

    kind: Literal["sum", "mean", "max", "min"]
    axes: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shapes[0]))

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(getattr(np, self.kind)(arrays[0], self.axes, keepdims=True))


@dataclass(frozen=True)
class Pad(Foldable):
    """Surrounds `x` with `value`, a scalar input: (before, after) for each axis, none negative."""

    widths: tuple[tuple[int, int], ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(shapes[0], self.widths, strict=True))

    def __call__(self, *arrays: Array) -> Array:
        return np.pad(arrays[0], self.widths, constant_values=arrays[1])


@dataclass(frozen=True)
class Concat(Foldable):
    """Joins its inputs along a non-negative axis."""

    axis: int

    def shape(self, *shapes: Shape) -> Shape:
        axis, first = self.axis, shapes[0]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ShapeError(f"cannot join shapes {', '.join(map(str, shapes))} along axis {axis}")
        return *first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :]

    def __call__(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Reshape(Foldable):
    """The same elements, in row-major order, in another shape."""

    to: Shape

    def shape(self, *shapes: Shape) -> Shape:
        if math.prod(shapes[0]) != math.prod(self.to):
            raise ShapeError(f"cannot reshape {shapes[0]} to {self.to}")
        return self.to

    def __call__(self, *arrays: Array) -> Array:
        return arrays[0].reshape(self.to)


@dataclass(frozen=True)
class Transpose(Foldable):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        if sorted(self.order) != list(range(len(shapes[0]))):
            raise ShapeError(f"{self.order} is not an order of the axes of shape {shapes[0]}")
        return tuple(shapes[0][axis] for axis in self.order)

    def __call__(self, *arrays: Array) -> Array:
        return arrays[0].transpose(self.order)


@dataclass(frozen=True)
class Slice(Foldable):
    """The positions of a `range` along each axis. All lie in the input; steps may be negative."""

    ranges: tuple[range, ...]

    def shape(self, *_: Shape) -> Shape:
        return tuple(map(len, self.ranges))

    def __call__(self, *arrays: Array) -> Array:
        slices = (slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in self.ranges)
        return np.asarray(arrays[0][tuple(slices)])


@dataclass(frozen=True)
class Broadcast(Foldable):
    """The input repeated to a shape that it broadcasts to."""

    to: Shape

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(self.to, *shapes)

    def __call__(self, *arrays: Array) -> Array:
        return np.broadcast_to(arrays[0], self.to)
