"""Primitives that make, read and multiply integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.graph.fields import Track
from faltung.graph.primitives.arithmetic import Elementwise
from faltung.graph.primitives.base import (
    Array,
    Foldable,
    Primitive,
    Shape,
    Shapes,
    broadcast,
)
from faltung.graph.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from faltung.graph.primitives.products import Conv, ConvTranspose, MatMul
from faltung.graph.primitives.windows import Pool, Resample

if TYPE_CHECKING:
    pass


class Recode(Foldable):
    """Changes how each element is stored. Any further inputs broadcast to the first."""

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def follow(self, track: Track, index: int, shapes: Shapes, result: Shape) -> Track | None:
        return track.broadcast(shapes[index], result)


@dataclass(frozen=True)
class Convert(Recode):
    """The same values, stored in another type. An integer type must be able to hold them."""

    to: np.dtype[Any]

    def __call__(self, *arrays: Array) -> Array:
        return arrays[0].astype(self.to)


@dataclass(frozen=True)
class Quantize(Recode):
    """`round(x / scale) + zero_point`, clamped to the zero point's type. Passes replace it."""

    def __call__(self, *arrays: Array) -> Array:
        x, scale, zero_point = arrays
        limits, zero = np.iinfo(zero_point.dtype), zero_point.astype(x.dtype)
        codes = Elementwise("quantize")(x / scale, zero, limits.min - zero, limits.max - zero)
        return codes.astype(zero_point.dtype)


@dataclass(frozen=True)
class Dequantize(Recode):
    """`(x - zero_point) * scale`, from `x`, `scale` and `zero_point`. Passes replace it."""

    def __call__(self, *arrays: Array) -> Array:
        x, scale, zero_point = arrays
        return np.asarray(np.subtract(x, zero_point, dtype=scale.dtype) * scale)


@dataclass(frozen=True)
class IntegerConv(Conv):
    """The exact int32 sums of bytes `x` and `w`, less their zero points, which are two more inputs.

    `x` has one zero point, which is also its padding. `w` is constant, and may have one for each
    output channel.
    """


@dataclass(frozen=True)
class IntegerConvTranspose(ConvTranspose):
    """As `IntegerConv`, for one group and taps that reach every output."""


@dataclass(frozen=True)
class IntegerMatMul(MatMul):
    """As `IntegerConv`, for weights of two axes."""

    def shape(self, *shapes: Shape) -> Shape:
        return super().shape(*shapes[:2])


INTEGER_PRODUCTS = (IntegerConv, IntegerConvTranspose, IntegerMatMul)


def only_selects(primitive: Primitive) -> bool:
    """Whether each result is one of the inputs' elements, so that bytes stay bytes."""
    if isinstance(primitive, Resample):
        return all(taps.indices.shape[1] == 1 for taps in (primitive.height, primitive.width))
    if isinstance(primitive, Pool):
        return primitive.kind == "max"
    return isinstance(primitive, Reshape | Transpose | Slice | Broadcast | Concat | Pad)
