"""Convolutions and matrix products."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faltung.graph.fields import Reach, Track
from faltung.graph.primitives.base import (
    Array,
    Foldable,
    Primitive,
    Shape,
    Shapes,
    across_image,
    broadcast,
)
from faltung.graph.primitives.movement import Transpose
from faltung.workload import ShapeError, Workload

if TYPE_CHECKING:
    from faltung.graph.trace import Call, Tensor, Trace


@dataclass(frozen=True)
class Conv(Primitive):
    """Convolves `x` with `w`. A bias is a separate addition."""

    workload: Workload

    def shape(self, *_: Shape) -> Shape:
        batch, height, width, channels = self.workload.output_shape
        return batch, channels, height, width

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        if index or track.axis == 1:
            return None
        reaches = map(Reach.window, (self.workload.height, self.workload.width))
        return across_image(track, *reaches, shape=shapes[0], result=result)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        x, w = call.inputs
        if index == 0:
            return t.apply(ConvTranspose(self.workload), dy, w)
        return t.apply(ConvWeightGradient(self.workload), x, dy)


@dataclass(frozen=True)
class ConvTranspose(Primitive):
    """The transpose of the `Conv` of `workload`: from `x` of its output's shape, and its `w`, to
    its input's shape. The workload's padding may be negative.
    """

    workload: Workload

    def shape(self, *_: Shape) -> Shape:
        batch, height, width, channels = self.workload.input_shape
        return batch, channels, height, width

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        if index or track.axis == 1:
            return None
        reaches = map(Reach.transposed, (self.workload.height, self.workload.width))
        return across_image(track, *reaches, shape=shapes[0], result=result)

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        x, w = call.inputs
        if index == 0:
            return t.apply(Conv(self.workload), dy, w)
        return t.apply(ConvWeightGradient(self.workload), dy, x)


@dataclass(frozen=True)
class ConvWeightGradient(Primitive):
    """The gradient of the weights of the `Conv` of `workload`, from its `x` and its `dy`."""

    workload: Workload

    def shape(self, *_: Shape) -> Shape:
        outputs, height, width, inputs = self.workload.weight_shape
        return outputs, inputs, height, width


@dataclass(frozen=True)
class MatMul(Foldable):
    """`a @ b` for two axes or more each. The leading axes broadcast."""

    def shape(self, *shapes: Shape) -> Shape:
        a, b = shapes
        if a[-1] != b[-2]:
            raise ShapeError(f"cannot multiply matrices of shapes {a} and {b}")
        return *broadcast(a[:-2], b[:-2]), a[-2], b[-1]

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        shape = shapes[index]
        if track.axis == len(shape) - 1 - index:
            return None
        return track.broadcast(shape, result)

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(np.matmul(*arrays))

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        def swapped(x: Tensor) -> Tensor:
            *leading, rows, columns = range(len(x.shape))
            return t.apply(Transpose((*leading, columns, rows)), x)

        a, b = call.inputs
        if index == 0:
            return t.apply(self, dy, swapped(b))
        if len(b.shape) == 2:  # One product sums over all the matrices that share `b`.
            a, dy = (t.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, dy))
        return t.apply(self, swapped(a), dy)
