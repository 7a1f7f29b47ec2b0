"""The few operations that every operator is made of, once the sizes are known.

Images are NCHW and weights OIHW here, whatever order a back end stores them in. A primitive has
one result. Its rules stand together: shape, gradient, and if it is cheap enough to fold, value.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faltung.elementwise import FUNCTIONS, GRADIENTS, gradient_function, operand_names
from faltung.graph import adjoints
from faltung.graph.fields import Reach, Track
from faltung.graph.numpy_math import NumpyMath
from faltung.workload import Axis, ShapeError, Workload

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


def _across_image(
    track: Track, *reaches: Reach | None, shape: Shape, result: Shape
) -> Track | None:
    if (axis := track.axis) < 2:
        return track
    return track.through(reaches[axis - 2], shape[axis], result[axis])


def _shifted(track: Track, start: int, shape: Shape, result: Shape, step: int = 1) -> Track | None:
    size, output = shape[track.axis], result[track.axis]
    if (start, step, size) == (0, 1, output):
        return track
    return track.through(Reach.shift(start, step), size, output)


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
        return _across_image(track, *reaches, shape=shapes[0], result=result)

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
        return _across_image(track, *reaches, shape=shapes[0], result=result)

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
        return _across_image(track, *reaches, shape=shapes[0], result=result)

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
        return _across_image(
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


@dataclass(frozen=True)
class Exact(Elementwise):
    """An element-wise call whose rounding matters, so that passes leave it as it is."""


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
        return primitive.height.indices.shape[1] == primitive.width.indices.shape[1] == 1
    if isinstance(primitive, Pool):
        return primitive.kind == "max"
    return isinstance(primitive, Reshape | Transpose | Slice | Broadcast | Concat | Pad)
