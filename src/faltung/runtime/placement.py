"""Decides where each tensor of a fused trace lives, as a view in its own order of axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from faltung.cpu.views import Buffer, View, dense_strides
from faltung.graph import primitives
from faltung.graph.fusion import Unit
from faltung.graph.trace import Tensor

ARENA = 0  # the slot of the block that holds all inner tensors
CHANNELS_LAST = (0, 2, 3, 1)

# A back end's way to record a copy from one view to another.
Copy = Callable[[View, View], object]


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], order: Sequence[int] = ()) -> View:
    """A new tensor in the arena, with its axes stored in `order`, outermost first."""
    strides = dense_strides(shape)
    if order:
        stored = dense_strides(tuple([shape[axis] for axis in order]))
        strides = tuple([stored[order.index(axis)] for axis in range(len(shape))])
    return View(Buffer(ARENA, math.prod(shape) * dtype.itemsize), shape, strides, dtype)


def allocate_image(tensor: Tensor) -> View:
    """A new tensor, with its channels innermost if it has the four axes of an image."""
    return allocate(tensor.shape, tensor.dtype, CHANNELS_LAST if len(tensor.shape) == 4 else ())


def allocate_like(tensor: Tensor, others: Sequence[View]) -> View:
    """A new tensor in the layout of others of its shape, preferring those inside the network."""
    full = [view for view in others if view.shape == tensor.shape and all(view.strides)]
    if not full:
        return allocate_image(tensor)
    strides = max(full, key=lambda view: isinstance(view.storage, Buffer)).strides
    order = sorted(range(len(strides)), key=lambda axis: (-abs(strides[axis]), -tensor.shape[axis]))
    return allocate(tensor.shape, tensor.dtype, order)


def parts(unit: Unit, whole: View, axis: int) -> list[View]:
    """Where each input of a concatenation lies in its result."""
    views, start = [], 0
    for tensor in unit.inputs:
        views.append(whole.sliced(axis, start, tensor.shape[axis]))
        start += tensor.shape[axis]
    return views


def destinations(units: Sequence[Unit], outputs: Mapping[Tensor, View]) -> dict[Tensor, View]:
    """The places that tensors are wanted in, so that their producers write them there at once.

    Those are the outputs' buffers, and the inputs' parts of a concatenation or a padded tensor.
    """
    wanted = dict(outputs)
    for unit in reversed(units):
        primitive, view = unit.primitive, wanted.get(unit.output)
        if isinstance(primitive, primitives.Concat | primitives.Pad):
            view = wanted[unit.output] = view or allocate_image(unit.output)
        if view is None:
            continue
        inputs: Sequence[View | None] = ()
        if isinstance(primitive, primitives.Concat):
            inputs = parts(unit, view, primitive.axis)
        elif isinstance(primitive, primitives.Pad):
            inputs = [interior(view, primitive)]
        elif isinstance(primitive, primitives.Transpose):
            inputs = [view.transposed(*map(primitive.order.index, range(len(view.shape))))]
        elif isinstance(primitive, primitives.Reshape):
            inputs = [view.reshaped(unit.inputs[0].shape)]
        for tensor, place in zip(unit.inputs, inputs, strict=False):
            if place is not None:
                wanted.setdefault(tensor, place)
    return wanted


def interior(view: View, pad: primitives.Pad) -> View:
    """A padded tensor without its padding."""
    for axis, (before, after) in enumerate(pad.widths):
        view = view.sliced(axis, before, view.shape[axis] - before - after)
    return view


def rearranged(unit: Unit, x: View, wanted: View | None, copy: Copy) -> View:
    """The result of a primitive that only moves elements, with no copy where strides do."""
    match unit.primitive:
        case primitives.Transpose(order):
            return x.transposed(*order)
        case primitives.Broadcast():
            return x.broadcast(unit.output.shape)
        case primitives.Slice(ranges):
            for axis, kept in enumerate(ranges):
                x = x.sliced(axis, kept.start, len(kept), kept.step if len(kept) > 1 else 1)
            return x
    shape = unit.output.shape
    if (view := x.reshaped(shape)) is not None:
        return view
    for y in wanted, allocate_image(unit.output), allocate(shape, x.dtype):
        if y is not None and (same := y.reshaped(x.shape)) is not None:
            copy(x, same)
            return y
    raise AssertionError("a contiguous tensor takes any shape")


def pad(primitive: primitives.Pad, x: View, value: View, y: View, copy: Copy) -> None:
    """Fill `y` with `x` and a border of `value`."""
    copy(x, interior(y, primitive))
    for axis, (before, after) in enumerate(primitive.widths):
        for start, count in (0, before), (y.shape[axis] - after, after):
            copy(value, y.sliced(axis, start, count))
        y = y.sliced(axis, before, x.shape[axis])


def same_place(a: View, b: View) -> bool:
    """Whether two views of one shape are the same elements."""
    if a.storage is not b.storage or a.offset != b.offset:
        return False
    return all(
        size == 1 or s == t for size, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )
