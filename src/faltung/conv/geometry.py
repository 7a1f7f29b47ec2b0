"""Check the options that fix a convolution's sizes, and turn them into a workload."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import numpy as np

from faltung.workload import Axis, ShapeError, Workload

Pair = SupportsIndex | Sequence[SupportsIndex]
Padding = str | SupportsIndex | Sequence[Pair]

# Kernels may keep a position along one axis in 32 bits.
AXIS_LIMIT = 2**31
# Terabytes: no real array is this large, and byte offsets stay far from overflowing 64 bits.
ELEMENT_LIMIT = 2**40

_PADDING_FORMS = 'an int, (h, w), ((top, bottom), (left, right)), "valid", "same" or "same_lower"'
_AXIS_NAMES = "height", "width"

T = TypeVar("T")


class Layout(NamedTuple):
    """An order of four axes, and its permutations to and from the engine's NHWC or OHWI."""

    letters: str
    inward: tuple[int, ...]
    outward: tuple[int, ...]

    def to_engine(self, values: Sequence[T]) -> tuple[T, T, T, T]:
        """Put sizes or strides given in this layout into the engine's order."""
        a, b, c, d = self.inward
        return values[a], values[b], values[c], values[d]

    def from_engine(self, values: Sequence[T]) -> tuple[T, ...]:
        """Put sizes or strides given in the engine's order into this layout."""
        return tuple(values[axis] for axis in self.outward)

    def sizes(self, shape: Sequence[int], name: str) -> tuple[int, int, int, int]:
        """Check an array's shape, and put it into the engine's order."""
        if len(shape) != 4:
            raise ShapeError(f"{name} must have 4 axes ({self.letters}), not shape {tuple(shape)}")
        check_size(shape, name)
        return self.to_engine(shape)


class Geometry(NamedTuple):
    """Checked options. `padding` is "same", "same_lower" or (before, after) for each axis."""

    stride: tuple[int, int]
    padding: str | tuple[tuple[int, int], tuple[int, int]]
    dilation: tuple[int, int]
    groups: int
    layout: Layout
    weight_layout: Layout

    @classmethod
    def parse(
        cls,
        stride: Pair,
        padding: Padding,
        dilation: Pair,
        groups: SupportsIndex,
        layout: str,
        weight_layout: str,
        weight_axes: str = "OHWI",
    ) -> Geometry:
        """Check the options as a caller wrote them.

        `weight_axes` are the caller's letters for the workload's OHWI.
        """
        return cls(
            pair(stride, "stride", least=1),
            _padding(padding),
            pair(dilation, "dilation", least=1),
            integer(groups, "groups", least=1),
            _layout(text(layout, "layout"), "layout", "NHWC"),
            _layout(text(weight_layout, "weight_layout"), "weight_layout", weight_axes),
        )

    def weight_sizes(self, w_shape: Sequence[int]) -> tuple[int, int, int, int]:
        """Check all that the weights' shape alone decides, and put it into OHWI order."""
        sizes = self.weight_layout.sizes(w_shape, "w")
        if 0 in sizes:
            raise ShapeError(f"w cannot be empty, but has shape {tuple(w_shape)}")
        if sizes[0] % self.groups:
            side = (
                "output"
                if self.weight_layout.to_engine(self.weight_layout.letters)[0] == "O"
                else "input"
            )
            raise ShapeError(
                f"cannot split {sizes[0]} {side} channels into {self.groups} equal groups"
            )
        return sizes

    def workload(self, x_shape: Sequence[int], w_shape: Sequence[int]) -> Workload:
        """The convolution of arrays that have these shapes in the caller's layouts."""
        batch, height, width, channels = self.layout.sizes(x_shape, "x")
        outputs, rows, columns, group_inputs = self.weight_sizes(w_shape)
        self._check_channels(x_shape, w_shape, channels, group_inputs * self.groups)
        axes = self._axis(0, height, rows), self._axis(1, width, columns)
        return self._within_limits(Workload(batch, channels, outputs, self.groups, *axes))

    def transposed_workload(
        self, x_shape: Sequence[int], w_shape: Sequence[int], output_padding: tuple[int, int]
    ) -> Workload:
        """The convolution with these weights whose output has the shape of x."""
        batch, height, width, channels = self.layout.sizes(x_shape, "x")
        outputs, rows, columns, group_inputs = self.weight_sizes(w_shape)
        self._check_channels(x_shape, w_shape, channels, outputs)
        down = self._transposed_axis(0, height, rows, output_padding[0])
        across = self._transposed_axis(1, width, columns, output_padding[1])
        workload = Workload(batch, group_inputs * self.groups, outputs, self.groups, down, across)
        check_size(self.layout.from_engine(workload.input_shape), "the result")
        return self._within_limits(workload)

    def _check_channels(
        self, x_shape: Sequence[int], w_shape: Sequence[int], channels: int, needed: int
    ) -> None:
        if channels != needed:
            raise ShapeError(
                f"x has {channels} channels ({self.layout.letters} {tuple(x_shape)}), but w "
                f"({self.weight_layout.letters} {tuple(w_shape)}) with groups={self.groups} "
                f"needs {needed}"
            )

    def _within_limits(self, workload: Workload) -> Workload:
        for name, axis in zip(_AXIS_NAMES, (workload.height, workload.width), strict=True):
            if (padded := axis.before + axis.size + axis.after) >= AXIS_LIMIT:
                raise ShapeError(f"the padded {name} must be below 2**31, not {padded}")
        check_size(self.layout.from_engine(workload.output_shape), "the result")
        return workload

    def _axis(self, index: int, size: int, kernel: int) -> Axis:
        window = size, kernel, self.stride[index], self.dilation[index]
        if isinstance(self.padding, str):
            return Axis(*window).same(lower=self.padding == "same_lower")
        return Axis(*window, *self.padding[index])

    def _transposed_axis(self, index: int, outputs: int, kernel: int, extra: int) -> Axis:
        name, stride = _AXIS_NAMES[index], self.stride[index]
        if outputs < 1:
            raise ShapeError(f"{name}: the size must be at least 1, not {outputs}")
        axis = self._axis(index, outputs * stride, kernel)
        if isinstance(self.padding, str):
            if extra:
                raise ValueError(
                    f"padding={self.padding!r} fixes the size, so output_padding must be 0"
                )
            return axis
        if extra >= max(stride, axis.dilation):
            raise ValueError(
                f"{name}: output_padding must be below the stride ({stride}) or the dilation "
                f"({axis.dilation}), not {extra}"
            )
        size = axis.window(0, outputs)[1] - axis.after + extra
        if size < 1:
            raise ShapeError(f"{name}: the padding would leave a result of {size} pixels")
        return axis._replace(size=size, after=axis.after - extra)


def check_size(shape: Sequence[int], name: str) -> None:
    """Refuse a shape so large that kernels' arithmetic on it could overflow."""
    if max(shape) >= AXIS_LIMIT or math.prod(filter(None, shape)) >= ELEMENT_LIMIT:
        raise ShapeError(
            f"{name} is too large: shape {tuple(shape)} must stay below 2**31 along each axis and "
            "2**40 in all"
        )


def integer(value: Any, name: str, *, least: int) -> int:
    """Check for a whole number from `least` up to the limit of an axis."""
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= number < AXIS_LIMIT:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {number}")
    return number


def pair(value: Any, name: str, *, least: int) -> tuple[int, int]:
    """Check for two integers, or one that stands for both."""
    if not _is_sequence(value):
        value = value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, not {value!r}")
    return integer(value[0], name, least=least), integer(value[1], name, least=least)


def shape_argument(value: Any, name: str) -> tuple[int, ...]:
    """Check a shape that the caller wrote down."""
    if not _is_sequence(value):
        raise TypeError(f"{name} must be a sequence of sizes, not {value!r}")
    return tuple(integer(size, f"each size in {name}", least=0) for size in value)


def text(value: object, name: str) -> str:
    """Check for a string."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _padding(value: Any) -> str | tuple[tuple[int, int], tuple[int, int]]:
    if isinstance(value, str):
        if value in ("same", "same_lower"):
            return value
        if value == "valid":
            return (0, 0), (0, 0)
    elif not _is_sequence(value):
        both = pair(value, "padding", least=0)
        return both, both
    elif len(value) == 2:
        return pair(value[0], "padding", least=0), pair(value[1], "padding", least=0)
    elif len(value) == 4:
        raise ValueError(
            f"padding {value!r} is ambiguous, since frameworks order four numbers differently: "
            "write ((top, bottom), (left, right))"
        )
    raise ValueError(f"padding must be {_PADDING_FORMS}, not {value!r}")


@functools.cache
def _layout(letters: str, name: str, engine: str) -> Layout:
    if sorted(letters) != sorted(engine):
        raise ValueError(f"{name} must be an order of the letters {engine}, not {letters!r}")
    return Layout(letters, tuple(map(letters.index, engine)), tuple(map(engine.index, letters)))
