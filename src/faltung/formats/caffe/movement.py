"""Layers that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from faltung.formats.caffe.builder import Builder, translates
from faltung.graph.model import ModelError

_END = 2**63 - 1


@translates("Split")
def split(_b: Builder, layer: Any, x: str) -> list[str]:
    return [x] * len(layer.top)


@translates("Silence", most=None)
def silence(_b: Builder, _layer: Any, *_bottoms: str) -> list[str]:
    return []


@translates("Concat", most=None)
def concat(b: Builder, layer: Any, *bottoms: str) -> str:
    options = layer.concat_param
    axis = options.concat_dim if options.HasField("concat_dim") else options.axis
    return b.add("Concat", *bottoms, axis=b.axis(bottoms[0], axis))


@translates("Slice")
def slice_(b: Builder, layer: Any, x: str) -> Sequence[str]:
    options, parts = layer.slice_param, len(layer.top)
    axis = b.axis(x, options.slice_dim if options.HasField("slice_dim") else options.axis)
    size, points = b.shape(x)[axis], list(options.slice_point)
    if not points:
        if not parts or size % parts:
            raise ModelError(f"cannot cut {size} positions into {parts} equal parts")
        return b.add_several("Split", x, parts, axis=axis, num_outputs=parts)
    if any(start >= end for start, end in itertools.pairwise([0, *points, size])):
        raise ModelError(f"the slice points {points} must rise, between 0 and {size}")
    bounds = itertools.pairwise([0, *points, _END])
    return [b.add("Slice", x, [start], [end], [axis]) for start, end in bounds]


@translates("Crop", least=2, most=2)
def crop(b: Builder, layer: Any, x: str, like: str) -> str:
    options, shape, wanted = layer.crop_param, b.shape(x), b.shape(like)
    axes = list(range(b.axis(x, options.axis), len(shape)))
    offsets = list(options.offset) or [0]
    if len(offsets) not in (1, len(axes)):
        raise ModelError(f"it has {len(offsets)} offsets for {len(axes)} axes")
    offsets *= len(axes) // len(offsets)
    if len(wanted) != len(shape) or any(
        offset + wanted[axis] > shape[axis] for axis, offset in zip(axes, offsets, strict=True)
    ):
        raise ModelError(f"cannot crop shape {shape} to {wanted} at the offsets {offsets}")
    return b.add(
        "Slice", x, offsets, b.add("Add", b.add("Shape", like, start=axes[0]), offsets), axes
    )


def _replace_axes(b: Builder, x: str, start: int, end: int, sizes: list[int]) -> str:
    """Reshape the axes from `start` to before `end`. As in ONNX, 0 copies a size."""
    rank = len(b.shape(x))
    if not 0 <= start <= end <= rank:
        raise ModelError(f"its axes do not fit a bottom of shape {b.shape(x)}")
    front = [0] * start + sizes
    if end == rank:
        return b.add("Reshape", x, front)
    return b.add("Reshape", x, b.add("Concat", front, b.add("Shape", x, start=end), axis=0))


@translates("Flatten")
def flatten(b: Builder, layer: Any, x: str) -> str:
    start, last = b.axis(x, layer.flatten_param.axis), b.axis(x, layer.flatten_param.end_axis)
    if start == 1 and last == len(b.shape(x)) - 1:
        return b.add("Flatten", x, axis=1)
    return _replace_axes(b, x, start, last + 1, [-1])


@translates("Reshape")
def reshape(b: Builder, layer: Any, x: str) -> str:
    options, rank = layer.reshape_param, len(b.shape(x))
    start = options.axis if options.axis >= 0 else rank + options.axis + 1
    end = rank if options.num_axes == -1 else start + options.num_axes
    return _replace_axes(b, x, start, end, list(options.shape.dim))
