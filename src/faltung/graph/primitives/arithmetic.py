"""Element-wise functions and reductions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from faltung.elementwise import FUNCTIONS, GRADIENTS, gradient_function, operand_names
from faltung.graph.fields import Track
from faltung.graph.numpy_math import NumpyMath
from faltung.graph.primitives.base import (
    Array,
    Foldable,
    NoGradientError,
    Shape,
    Shapes,
    broadcast,
)
from faltung.graph.primitives.movement import Broadcast

if TYPE_CHECKING:
    from faltung.graph.trace import Call, Tensor, Trace


@dataclass(frozen=True)
class Elementwise(Foldable):
    """One of `elementwise.FUNCTIONS`, on operands of one type that broadcast."""

    function: str

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return track.broadcast(shapes[index], result)

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(FUNCTIONS[self.function](NumpyMath(), *arrays))

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        if self.function not in GRADIENTS:
            raise NoGradientError
        if GRADIENTS[self.function][index] is None:
            return dy
        known = dict(zip(operand_names(self.function), call.inputs, strict=True))
        known |= {"dy": dy, "y": call.output}
        function = gradient_function(self.function, index)
        return t.compute(function, *[known[name] for name in operand_names(function)])


@dataclass(frozen=True)
class Exact(Elementwise):
    """An element-wise call whose rounding matters, so that passes leave it as it is."""


@dataclass(frozen=True)
class Reduce(Foldable):
    """Reduces the sorted `axes` to a size of 1. NaN wins a maximum or a minimum."""

    kind: Literal["sum", "mean", "max", "min"]
    axes: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shapes[0]))

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return None if track.axis in self.axes else track

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(getattr(np, self.kind)(arrays[0], self.axes, keepdims=True))

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        x, y = call.inputs[0], call.output
        if self.kind in ("max", "min"):  # Ties share the gradient.
            ties = t.apply(Reduce("sum", self.axes), t.compute("if_equal", x, y, 1))
            return t.compute("if_equal", x, y, t.compute("divide", dy, ties))
        if self.kind == "mean":
            dy = t.compute("divide", dy, math.prod(x.shape[axis] for axis in self.axes))
        return t.apply(Broadcast(x.shape), dy)
