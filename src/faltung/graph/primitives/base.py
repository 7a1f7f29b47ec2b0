"""What all primitives share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from faltung.graph.fields import Reach, Track
from faltung.workload import ShapeError

if TYPE_CHECKING:
    from faltung.graph.trace import Call, Tensor, Trace

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]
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


class NoGradientError(Exception):
    """A primitive that has no gradient rule."""


def across_image(track: Track, *reaches: Reach | None, shape: Shape, result: Shape) -> Track | None:
    """`follow` for an image whose height and width have these reaches."""
    if (axis := track.axis) < 2:
        return track
    return track.through(reaches[axis - 2], shape[axis], result[axis])


class Primitive(ABC):
    """An operation with all its numbers explicit. Subclasses are frozen dataclasses."""

    @abstractmethod
    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `ShapeError`."""

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        """Where an image's axis goes from input `index`; None if a result may read all of it."""
        return None

    def gradient(self, t: Trace, call: Call, dy: Tensor, index: int) -> Tensor:
        """Record in `t` the gradient of a call's input, given `dy`, that of its result.

        Where the input was broadcast, the caller sums the gradient to its shape.
        """
        raise NoGradientError


class Foldable(Primitive):
    """A primitive that NumPy evaluates when all its inputs are constant."""

    @abstractmethod
    def __call__(self, *arrays: Array) -> Array:
        """The result."""


@dataclass(frozen=True)
class Supplied(Primitive):
    """A tensor of shape `to` that NumPy makes before each run of a plan, such as a dropout mask.

    Its inputs, of any types, are constants, inputs of the segment, or supplied too.
    """

    to: Shape

    def shape(self, *_: Shape) -> Shape:
        return self.to

    @abstractmethod
    def __call__(self, *arrays: Array, random: np.random.Generator | None = None) -> Array:
        """The values, which the caller converts to the tensor's type."""
