"""Operators that read or change a tensor's shape or type, and leave its elements in order."""

from __future__ import annotations

import math

import numpy as np

from faltung.graph.constants import Constant
from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import axes_of, axis_of, integer, integers
from faltung.graph.operators.registry import ANY, NUMBERS, operator
from faltung.graph.primitives import Broadcast, Shape, broadcast
from faltung.graph.trace import NotNativeError, Tensor, Trace
from faltung.workload import ShapeError


@operator("Identity", types=ANY)
def identity(_t: Trace, _node: Node, x: Tensor) -> Tensor:
    return x


@operator("Cast", types=ANY)
def cast(t: Trace, node: Node, x: Tensor) -> Tensor:
    from onnx.helper import tensor_dtype_to_np_dtype

    try:
        dtype = tensor_dtype_to_np_dtype(code := integer(node, "to"))
    except KeyError:
        raise ModelError(f"there is no type number {code}") from None
    return t.cast(x, dtype)


@operator("CastLike", types=ANY)
def cast_like(t: Trace, _node: Node, x: Tensor, like: Tensor) -> Tensor:
    return t.cast(x, like.dtype)


@operator("Shape", types=ANY, reads_only_shapes=True)
def shape_of(_t: Trace, node: Node, x: Tensor) -> Tensor:
    sizes = x.shape[integer(node, "start", 0) : integer(node, "end", len(x.shape))]
    return Tensor.of(Constant.of(np.array(sizes, np.int64)))


@operator("Size", types=ANY, reads_only_shapes=True)
def size_of(t: Trace, _node: Node, x: Tensor) -> Tensor:
    return t.scalar(math.prod(x.shape), np.dtype(np.int64))


def expanded(t: Trace, x: Tensor, sizes: Shape) -> Tensor:
    """`x` broadcast against a shape."""
    if min(sizes, default=0) < 0:
        raise ShapeError(f"the shape {sizes} has a negative size")
    shape = broadcast(sizes, x.shape) if sizes else x.shape
    return x if shape == x.shape else t.apply(Broadcast(shape), x)


@operator("Expand", types=ANY, parameters=(1,))
def expand(t: Trace, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return expanded(t, x, integers(node, "the shape", shape))


@operator("ConstantOfShape", types=ANY, parameters=(0,))
def constant_of_shape(t: Trace, node: Node, shape: Tensor) -> Tensor:
    value = node.attributes.get("value", np.zeros(1, np.float32))
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise ModelError("value must be a tensor of one element")
    if value.dtype not in NUMBERS and value.dtype != bool:
        raise NotNativeError
    return expanded(t, t.scalar(value.item(), value.dtype), integers(node, "the shape", shape))


@operator("Reshape", types=ANY, parameters=(1,))
def reshape(t: Trace, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    wanted = integers(node, "the shape", shape)
    sizes, copies = list(wanted), not integer(node, "allowzero", 0)
    if (
        wanted.count(-1) > 1
        or min(wanted, default=0) < -1
        or (copies and 0 in wanted[len(x.shape) :])
    ):
        raise ShapeError(f"cannot reshape {x.shape} to {wanted}")
    if copies and 0 in wanted:
        sizes = [size or x.shape[axis] for axis, size in enumerate(wanted)]
    if -1 in sizes:
        # An empty batch on both sides is left out, so the free size is what any batch would give.
        source = filter(None, x.shape) if 0 in sizes else x.shape
        free, rest = divmod(math.prod(source), -math.prod(filter(None, sizes)))
        if rest:
            raise ShapeError(f"cannot reshape {x.shape} to {wanted}")
        sizes[sizes.index(-1)] = free
    return t.reshape(x, tuple(sizes))


@operator("Flatten", types=ANY)
def flatten(t: Trace, node: Node, x: Tensor) -> Tensor:
    if (axis := integer(node, "axis", 1)) != len(x.shape):
        axis = axis_of(axis, len(x.shape))
    return t.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", types=ANY, parameters=(1,))
def squeeze(t: Trace, node: Node, x: Tensor, chosen: Tensor | None = None) -> Tensor:
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    axes = {axis_of(axis, len(x.shape)) for axis in integers(node, "axes", chosen, tuple(ones))}
    if not axes <= ones:
        raise ShapeError(f"the axes {sorted(axes)} of shape {x.shape} are not all of size 1")
    return t.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@operator("Unsqueeze", types=ANY, parameters=(1,))
def unsqueeze(t: Trace, node: Node, x: Tensor, chosen: Tensor | None = None) -> Tensor:
    axes, sizes = integers(node, "axes", chosen), list(x.shape)
    for axis in sorted(axes_of(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return t.reshape(x, tuple(sizes))
