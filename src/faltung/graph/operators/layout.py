"""Operators that move elements: joining, cutting and reordering."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import (
    axes_of,
    axis_of,
    check_rank,
    choice,
    count,
    integer,
    integers,
)
from faltung.graph.operators.registry import ANY, operator
from faltung.graph.primitives import Concat, Shape, Slice, Transpose
from faltung.graph.trace import NotNativeError, Tensor, Trace, check_size
from faltung.workload import ShapeError


def sliced(t: Trace, x: Tensor, chosen: Mapping[int, range]) -> Tensor:
    """`x` at the chosen positions of some axes, which must lie within them."""
    whole = tuple(map(range, x.shape))
    ranges = list(whole)
    for axis, positions in chosen.items():
        # A step that is never taken may be too large for native code.
        lone = positions[0] if positions else 0
        ranges[axis] = positions if len(positions) > 1 else range(lone, lone + len(positions))
    return x if tuple(ranges) == whole else t.apply(Slice(tuple(ranges)), x)


@operator("Concat", types=ANY)
def concat(t: Trace, node: Node, first: Tensor, *others: Tensor) -> Tensor:
    join = Concat(axis_of(integer(node, "axis"), len(first.shape)))
    join.shape(first.shape, *[x.shape for x in others])
    parts = [x for x in (first, *others) if x.shape[join.axis]] or [first]
    return t.apply(join, *parts) if len(parts) > 1 else parts[0]


@operator("Split", types=ANY, parameters=(1,))
def split(t: Trace, node: Node, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis = axis_of(integer(node, "axis", 0), len(x.shape))
    size, parts = x.shape[axis], len(node.outputs)
    sizes = integers(node, "split", lengths, ())
    if not sizes and parts:
        each = -(-size // count(node, "num_outputs", parts))
        sizes = (each,) * (parts - 1) + (size - each * (parts - 1) if node.opset >= 18 else each,)
    if len(sizes) != parts or sum(sizes) != size or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot split {size} positions into {parts} parts of sizes {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(t, x, {axis: range(*pair)}) for pair in bounds]


@operator("Slice", types=ANY, parameters=(1, 2, 3, 4))
def slice_(
    t: Trace,
    node: Node,
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    along: Tensor | None = None,
    by: Tensor | None = None,
) -> Tensor:
    starts, ends = integers(node, "starts", first), integers(node, "ends", last)
    axes = axes_of(integers(node, "axes", along, tuple(range(len(starts)))), len(x.shape))
    steps = integers(node, "steps", by, (1,) * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps must have the same length")
    if 0 in steps:
        raise ModelError("a step cannot be 0")
    chosen = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Unlike Python, ONNX moves a start before the axis to 0 when stepping backwards too.
        chosen[axis] = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
    return sliced(t, x, chosen)


@dataclass(frozen=True)
class _Take:
    axis: int
    node: Node

    def __call__(self, x: Array, indices: Array) -> Array:
        if indices.size:
            _check_index(int(indices.min()), x.shape[self.axis], f"{self.node}: ")
            _check_index(int(indices.max()), x.shape[self.axis], f"{self.node}: ")
        return np.asarray(np.take(x, indices, self.axis))


def _check_index(index: int, size: int, prefix: str = "") -> None:
    if not -size <= index < size:
        raise ShapeError(f"{prefix}index {index} is outside an axis of size {size}")


@operator("Gather", types=ANY)
def gather(t: Trace, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(integer(node, "axis", 0), len(x.shape))
    if indices.dtype.kind != "i":
        raise ModelError(f"indices must be integers, not {indices.dtype}")
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    check_size(shape)
    if x.constant and indices.constant:
        take = _Take(axis, node)
        return Tensor.of(x.constant.derive(take, indices.constant, shape=shape, dtype=x.dtype))
    if indices.constant is None or math.prod(indices.shape) != 1:
        raise NotNativeError
    _check_index(index := indices.constant.value.item(), size := x.shape[axis])
    return t.reshape(sliced(t, x, {axis: range(index % size, index % size + 1)}), shape)


@operator("Transpose", types=ANY)
def transpose(t: Trace, node: Node, x: Tensor) -> Tensor:
    unchanged = tuple(range(len(x.shape)))
    order = integers(node, "perm", default=unchanged[::-1])
    return x if order == unchanged else t.apply(Transpose(order), x)


def _shuffled(t: Trace, x: Tensor, parts: Shape, order: Shape, shape: Shape) -> Tensor:
    return t.reshape(t.apply(Transpose(order), t.reshape(x, parts)), shape)


@operator("DepthToSpace", types=ANY)
def depth_to_space(t: Trace, node: Node, x: Tensor) -> Tensor:
    check_rank(x, 4, exact=True)
    (n, depth, h, w), block = x.shape, count(node, "blocksize")
    c, rest = divmod(depth, block * block)
    if rest:
        raise ShapeError(f"cannot spread {depth} channels over blocks of {block}x{block}")
    shape = n, c, h * block, w * block
    if choice(node, "mode", "DCR", "CRD") == "DCR":
        return _shuffled(t, x, (n, block, block, c, h, w), (0, 3, 4, 1, 5, 2), shape)
    return _shuffled(t, x, (n, c, block, block, h, w), (0, 1, 4, 2, 5, 3), shape)


@operator("SpaceToDepth", types=ANY)
def space_to_depth(t: Trace, node: Node, x: Tensor) -> Tensor:
    check_rank(x, 4, exact=True)
    (n, c, height, width), block = x.shape, count(node, "blocksize")
    if height % block or width % block:
        raise ShapeError(f"cannot cut {height}x{width} pixels into blocks of {block}x{block}")
    h, w = height // block, width // block
    order = (
        (0, 3, 5, 1, 2, 4) if choice(node, "mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    return _shuffled(t, x, (n, c, h, block, w, block), order, (n, c * block * block, h, w))
