"""Sliding windows and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import (
    check_broadcasts,
    check_rank,
    check_shape,
    choice,
    count,
    integer,
    integers,
    number,
    per_axis,
)
from faltung.graph.operators.registry import FLOATS, operator
from faltung.graph.primitives import Conv, ConvTranspose, MatMul, Pool, Shape, Transpose
from faltung.graph.trace import BYTES, NotNativeError, Tensor, Trace, check_size
from faltung.workload import Axis, ShapeError, Workload

_ONE_ROW = Axis(1)


def _auto_pad(node: Node) -> str:
    return choice(node, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"


def _windows(node: Node, x: Tensor, kernel: Shape, auto_pad: str) -> list[Axis]:
    """The window along each spatial axis, with explicit padding if `auto_pad` leaves it to us."""
    rank = len(x.shape) - 2
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads = per_axis(node, "pads", 2 * rank, 0) if auto_pad == "NOTSET" else (0,) * 2 * rank
    axes = list(map(Axis, x.shape[2:], kernel, strides, dilations, pads, pads[rank:]))
    if "dilations" in node.attributes and max(axis.span for axis in axes) >= 2**31:
        raise ShapeError(f"a kernel of {kernel} with dilations {dilations} is too large")
    return axes


def _padded_windows(node: Node, x: Tensor, kernel: Shape) -> list[Axis]:
    axes = _windows(node, x, kernel, auto_pad := _auto_pad(node))
    if auto_pad.startswith("SAME"):
        return [axis.same(lower=auto_pad == "SAME_LOWER") for axis in axes]
    return axes


def _plane(axes: Sequence[Axis]) -> tuple[Axis, Axis]:
    """Height and width. A signal is an image of one row."""
    if len(axes) > 2:
        raise NotNativeError
    return axes[0] if len(axes) == 2 else _ONE_ROW, axes[-1]


def _as_image(t: Trace, x: Tensor) -> Tensor:
    return x if len(x.shape) == 4 else t.reshape(x, (*x.shape[:2], 1, x.shape[2]))


def _like(t: Trace, image: Tensor, x: Tensor) -> Tensor:
    return image if len(x.shape) == 4 else t.reshape(image, (*image.shape[:2], image.shape[3]))


def _kernel(node: Node, x: Tensor, w: Tensor) -> Shape:
    check_rank(x, 3)
    if len(w.shape) != len(x.shape):
        raise ShapeError(f"weights of shape {w.shape} do not fit an input of shape {x.shape}")
    kernel = w.shape[2:]
    if (declared := integers(node, "kernel_shape", default=kernel)) != kernel:
        raise ShapeError(f"kernel_shape is {declared}, but the weights have shape {w.shape}")
    return kernel


def _check_channels(x: Tensor, expected: int) -> None:
    if x.shape[1] != expected:
        raise ShapeError(f"the weights need {expected} channels, but the input has shape {x.shape}")


def _convolve(
    t: Trace, primitive: Conv | ConvTranspose, x: Tensor, w: Tensor, bias: Tensor | None
) -> Tensor:
    y = t.apply(primitive, _as_image(t, x), _as_image(t, w))
    if bias is not None:
        check_shape("the bias", bias, y.shape[1:2])
        y = t.compute("add", y, t.reshape(bias, (1, y.shape[1], 1, 1)))
    return _like(t, y, x)


@operator("Conv")
def conv(t: Trace, node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    axes, groups = _padded_windows(node, x, _kernel(node, x, w)), count(node, "group", 1)
    _check_channels(x, w.shape[1] * groups)
    workload = Workload(x.shape[0], x.shape[1], w.shape[0], groups, *_plane(axes))
    return _convolve(t, Conv(workload), x, w, bias)


def _transposed(axis: Axis, extra: int, size: int | None, auto_pad: str) -> Axis:
    """The window of the convolution that takes the result back to `axis.size` positions."""
    reach = (axis.size - 1) * axis.stride + axis.span
    if size is None and auto_pad.startswith("SAME"):
        size = axis.size * axis.stride
    if size is None:
        size, before = reach + extra - axis.before - axis.after, axis.before
    else:  # Positions that no tap reaches come last.
        before = (max(reach + extra - size, 0) + (auto_pad != "SAME_UPPER")) // 2
    check_size((reach,), "the result before cropping")
    return axis._replace(size=size, before=before, after=reach - size - before)


@operator("ConvTranspose")
def conv_transpose(
    t: Trace, node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Tensor:
    auto_pad, groups = _auto_pad(node), count(node, "group", 1)
    axes = _windows(node, x, _kernel(node, x, w), auto_pad)
    _check_channels(x, w.shape[0])
    rank, sizes = len(axes), integers(node, "output_shape", default=())
    if len(sizes) not in (0, rank, rank + 2):
        raise ModelError(f"output_shape must have {rank} or {rank + 2} entries, not {sizes}")
    extras = per_axis(node, "output_padding", rank, 0)
    axes = [
        _transposed(axis, extras[i], sizes[i - rank] if sizes else None, auto_pad)
        for i, axis in enumerate(axes)
    ]
    if min(result := tuple(axis.size for axis in axes)) < 1:
        raise ShapeError(f"an input of shape {x.shape} would give a result of size {result}")
    workload = Workload(x.shape[0], w.shape[1] * groups, w.shape[0], groups, *_plane(axes))
    return _convolve(t, ConvTranspose(workload), x, w, bias)


def _rounded_up(axis: Axis) -> Axis:
    """With the padding that a last, partial window needs, unless it would start past the image."""
    last = -((axis.span - axis.size - axis.before - axis.after) // axis.stride)
    if last * axis.stride >= axis.size + axis.before:
        last -= 1
    return axis._replace(after=max(axis.window(0, last + 1)[1] - axis.size, 0))


def _may_miss_image(axis: Axis) -> bool:
    last_start = (axis.output - 1) * axis.stride - axis.before
    straddles = axis.before > 0 and axis.dilation > axis.size
    return axis.before >= axis.span or last_start >= axis.size or straddles


@operator("MaxPool", "AveragePool", types=(*FLOATS, *BYTES))
def pool(t: Trace, node: Node, x: Tensor) -> Tensor:
    check_rank(x, 3)
    if "kernel_shape" not in node.attributes:
        raise ModelError("kernel_shape is missing")
    axes = declared = _padded_windows(node, x, per_axis(node, "kernel_shape", len(x.shape) - 2, 1))
    if integer(node, "ceil_mode", 0) and _auto_pad(node) == "NOTSET":
        axes = [_rounded_up(axis) for axis in axes]
    if min(axis.output for axis in axes) < 1:
        spans = tuple(axis.span for axis in axes)
        raise ShapeError(f"a window of {spans} does not fit an input of shape {x.shape}")
    if any(map(_may_miss_image, axes)):
        raise NotNativeError
    height, width = _plane(axes)
    counted = 0, 0, 0, 0
    if integer(node, "count_include_pad", 0):
        down, across = _plane(declared)
        bottom, right = min(down.after, height.after), min(across.after, width.after)
        counted = down.before, bottom, across.before, right
    kind: Literal["max", "average"] = "max" if node.op == "MaxPool" else "average"
    return _like(t, t.apply(Pool(kind, height, width, counted), _as_image(t, x)), x)


@operator("MatMul")
def matmul(t: Trace, _node: Node, a: Tensor, b: Tensor) -> Tensor:
    check_rank(a, 1)
    check_rank(b, 1)
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]  # empty for a vector
    left = a if rows else t.reshape(a, (1, *a.shape))
    right = b if columns else t.reshape(b, (*b.shape, 1))
    y = t.apply(MatMul(), left, right)
    return t.reshape(y, y.shape[:-2] + rows + columns)


@operator("Gemm")
def gemm(t: Trace, node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    def matrix(x: Tensor, flag: str) -> Tensor:
        if (rank := len(x.shape)) < 2 or not integer(node, flag, 0):
            return x
        return t.apply(Transpose((*range(rank - 2), rank - 1, rank - 2)), x)

    def scaled(x: Tensor, name: str) -> Tensor:
        factor = number(node, name, 1.0)
        return x if factor == 1 else t.compute("multiply", x, factor)

    check_rank(b, 2, exact=True)
    if node.opset < 29:
        check_rank(a, 2, exact=True)
    y = scaled(matmul(t, node, matrix(a, "transA"), matrix(b, "transB")), "alpha")
    if c is None or number(node, "beta", 1.0) == 0:
        return y
    check_broadcasts("C", c, y.shape)
    return t.compute("add", y, scaled(c, "beta"))
