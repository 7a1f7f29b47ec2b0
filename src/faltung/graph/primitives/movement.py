"""Primitives that move elements and compute nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faltung.graph.fields import Reach, Track
from faltung.graph.primitives.base import (
    Array,
    Foldable,
    Shape,
    Shapes,
    broadcast,
)
from faltung.workload import ShapeError

if TYPE_CHECKING:
    from faltung.graph.trace import Call, Tensor, Trace


def _shifted(track: Track, start: int, shape: Shape, result: Shape, step: int = 1) -> Track | None:
    size, output = shape[track.axis], result[track.axis]
    if (start, step, size) == (0, 1, output):
        return track
    return track.through(Reach.shift(start, step), size, output)


@dataclass(frozen=True)
class Pad(Foldable):
    """Surrounds `x` with `value`, a scalar input: (before, after) for each axis, none negative."""

    widths: tuple[tuple[int, int], ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(shapes[0], self.widths, strict=True))

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        if index:
            return None
        return _shifted(track, -self.widths[track.axis][0], shapes[0], result)

    def __call__(self, *arrays: Array) -> Array:
        return np.pad(arrays[0], self.widths, constant_values=arrays[1])

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        sizes = zip(self.widths, call.inputs[0].shape, strict=True)
        dx = t.apply(Slice(tuple([range(start, start + n) for (start, _), n in sizes])), dy)
        if index == 0:
            return dx
        return t.compute("subtract", dy, t.apply(self, dx, t.scalar(0, dy.dtype)))


@dataclass(frozen=True)
class Concat(Foldable):
    """Joins its inputs along a non-negative axis."""

    axis: int

    def shape(self, *shapes: Shape) -> Shape:
        axis, first = self.axis, shapes[0]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ShapeError(f"cannot join shapes {', '.join(map(str, shapes))} along axis {axis}")
        return *first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :]

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        before = sum(shape[self.axis] for shape in shapes[:index]) if track.axis == self.axis else 0
        return _shifted(track, -before, shapes[index], result)

    def __call__(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        ranges = list(map(range, dy.shape))
        start = sum(x.shape[self.axis] for x in call.inputs[:index])
        ranges[self.axis] = range(start, start + call.inputs[index].shape[self.axis])
        return t.apply(Slice(tuple(ranges)), dy)


@dataclass(frozen=True)
class Reshape(Foldable):
    """The same elements, in row-major order, in another shape."""

    to: Shape

    def shape(self, *shapes: Shape) -> Shape:
        if math.prod(shapes[0]) != math.prod(self.to):
            raise ShapeError(f"cannot reshape {shapes[0]} to {self.to}")
        return self.to

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return track.reshaped(shapes[0], result)

    def __call__(self, *arrays: Array) -> Array:
        return arrays[0].reshape(self.to)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        return t.reshape(dy, call.inputs[0].shape)


@dataclass(frozen=True)
class Transpose(Foldable):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        if sorted(self.order) != list(range(len(shapes[0]))):
            raise ShapeError(f"{self.order} is not an order of the axes of shape {shapes[0]}")
        return tuple(shapes[0][axis] for axis in self.order)

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return track._replace(axis=self.order.index(track.axis))

    def __call__(self, *arrays: Array) -> Array:
        return arrays[0].transpose(self.order)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        return t.apply(Transpose(tuple(map(self.order.index, range(len(self.order))))), dy)


@dataclass(frozen=True)
class Slice(Foldable):
    """The positions of a `range` along each axis. All lie in the input; steps may be negative."""

    ranges: tuple[range, ...]

    def shape(self, *_: Shape) -> Shape:
        return tuple(map(len, self.ranges))

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        chosen = self.ranges[track.axis]
        return _shifted(track, chosen.start, shapes[0], result, chosen.step)

    def __call__(self, *arrays: Array) -> Array:
        slices = (slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in self.ranges)
        return np.asarray(arrays[0][tuple(slices)])

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        def along(x: Tensor, axis: int, kept: range) -> Tensor:
            ranges = [kept if i == axis else range(size) for i, size in enumerate(x.shape)]
            return t.apply(Slice(tuple(ranges)), x)

        zero, widths = t.scalar(0, dy.dtype), []
        for axis, size in enumerate(call.inputs[0].shape):
            kept = self.ranges[axis]
            if kept.step < 0:
                dy, kept = along(dy, axis, range(len(kept))[::-1]), kept[::-1]
            if kept.step > 1:  # Zeros go between the positions, along an axis of their own.
                before, after = dy.shape[:axis], dy.shape[axis + 1 :]
                gaps = [(0, 0)] * (axis + 1) + [(0, kept.step - 1)] + [(0, 0)] * len(after)
                dy = t.reshape(dy, (*before, len(kept), 1, *after))
                dy = t.apply(Pad(tuple(gaps)), dy, zero)
                dy = t.reshape(dy, (*before, len(kept) * kept.step, *after))
                dy = along(dy, axis, range(kept[-1] - kept[0] + 1))
            widths.append((kept[0], size - 1 - kept[-1]))
        return t.apply(Pad(tuple(widths)), dy, zero) if any(map(any, widths)) else dy


@dataclass(frozen=True)
class Broadcast(Foldable):
    """The input repeated to a shape that it broadcasts to."""

    to: Shape

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(self.to, *shapes)

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return track.broadcast(shapes[0], result)

    def __call__(self, *arrays: Array) -> Array:
        return np.broadcast_to(arrays[0], self.to)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        return dy
