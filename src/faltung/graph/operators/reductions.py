"""Reductions, and the normalizations that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from faltung.graph.model import Node
from faltung.graph.operators.arguments import (
    axis_of,
    check_broadcasts,
    check_rank,
    check_shape,
    count,
    integer,
    integers,
    number,
)
from faltung.graph.operators.arithmetic import raised
from faltung.graph.operators.layout import sliced
from faltung.graph.operators.registry import operator
from faltung.graph.primitives import Broadcast, Pad, Reduce
from faltung.graph.trace import NotNativeError, Tensor, Trace, remembered
from faltung.workload import ShapeError

Kind = Literal["sum", "mean", "max", "min"]

_REDUCTIONS: dict[str, Kind] = {
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    **dict.fromkeys(("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2"), "sum"),
}

# A window is one slice and one addition for each channel in it.
_WIDEST_LRN = 64


def reduced(t: Trace, kind: Kind, x: Tensor, axes: Iterable[int]) -> Tensor:
    """`x` with a size of 1 along the sorted `axes`."""
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    if any(x.shape[axis] == 0 for axis in axes):
        raise NotNativeError
    return t.apply(Reduce(kind, axes), x) if axes else x


@operator(*_REDUCTIONS, parameters=(1,))
def reduce(t: Trace, node: Node, x: Tensor, chosen: Tensor | None = None) -> Tensor:
    rank = len(x.shape)
    axes = sorted({axis_of(axis, rank) for axis in integers(node, "axes", chosen, ())})
    if not axes and not integer(node, "noop_with_empty_axes", 0):
        axes = list(range(rank))
    if node.op in ("ReduceL2", "ReduceSumSquare"):
        x = raised(t, x, 2)
    elif node.op == "ReduceL1":
        x = t.compute("abs", x)
    y = reduced(t, _REDUCTIONS[node.op], x, axes)
    if node.op == "ReduceL2":
        y = t.compute("sqrt", y)
    if integer(node, "keepdims", 1):
        return y
    return t.reshape(y, tuple(size for axis, size in enumerate(y.shape) if axis not in axes))


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(t: Trace, node: Node, x: Tensor) -> Tensor:
    check_rank(x, 2)
    return reduced(t, "max" if node.op == "GlobalMaxPool" else "mean", x, range(2, len(x.shape)))


def _below_maximum(t: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    with t.without_gradient():  # A softmax does not depend on the shift.
        top = reduced(t, "max", x, axes)
    return t.compute("subtract", x, top)


def log_softmax(t: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The logarithm of the softmax over some axes."""
    shifted = _below_maximum(t, x, axes)
    powers = t.compute("exp", shifted)
    # Beside the maximum's 1, small powers would be rounded away, and a confident result would be
    # exactly 0. They are summed apart, and what the total loses of them corrects the logarithm.
    with t.without_gradient():
        tops = t.compute("relu", t.compute("affine", powers, 2.0, -1.0))
    large, small = (reduced(t, "sum", p, axes) for p in (tops, t.compute("subtract", powers, tops)))
    total = t.compute("add", large, small)
    with t.without_gradient():
        lost = t.compute("add", t.compute("subtract", large, total), small)
        correction = t.compute("divide", lost, total)
    return t.compute("subtract", shifted, t.compute("add", t.compute("log", total), correction))


@operator("Softmax", "LogSoftmax")
def softmax(t: Trace, node: Node, x: Tensor) -> Tensor:
    rank, flattens = len(x.shape), node.opset < 13
    axis = axis_of(integer(node, "axis", 1 if flattens else -1), rank)
    axes = range(axis, rank if flattens else axis + 1)
    if node.op == "LogSoftmax":
        return log_softmax(t, x, axes)
    powers = t.compute("exp", _below_maximum(t, x, axes))
    return t.compute("divide", powers, reduced(t, "sum", powers, axes))


def _per_channel(t: Trace, name: str, vector: Tensor, x: Tensor) -> Tensor:
    check_shape(name, vector, x.shape[1:2])
    return t.reshape(vector.cast(x.dtype), (1, *vector.shape) + (1,) * (len(x.shape) - 2))


def _deviation(t: Trace, node: Node, variance: Tensor) -> Tensor:
    return t.compute("sqrt", t.compute("add", variance, number(node, "epsilon", 1e-5)))


@operator("BatchNormalization")
def batch_norm(
    t: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor | tuple[Tensor, ...]:
    if len(x.shape) == 1:
        raise NotNativeError
    check_rank(x, 2)
    spatial = integer(node, "spatial", 1)
    vectors = scale, bias, mean, variance
    for name, vector in zip(("scale", "bias", "mean", "variance"), vectors, strict=True):
        check_shape(f"the {name}", vector, x.shape[1:2] if spatial else x.shape[1:])
    if integer(node, "training_mode", 0):
        return _normalize_batch(t, node, x, *vectors)

    def coefficients() -> tuple[Tensor, Tensor]:
        shape = (1, *scale.shape) + (1,) * (len(x.shape) - len(scale.shape) - 1)
        gain, offset, centre, spread = (t.reshape(v.cast(x.dtype), shape) for v in vectors)
        factor = t.compute("divide", gain, _deviation(t, node, spread))
        return factor, t.compute("subtract", offset, t.compute("multiply", centre, factor))

    key = node, len(x.shape), x.dtype
    return t.compute("affine", x, *remembered(key, vectors, coefficients))


def _normalize_batch(
    t: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor
) -> tuple[Tensor, ...]:
    """By the batch's own mean and variance, which also update the `running` ones."""
    axes, momentum = (0, *range(2, len(x.shape))), number(node, "momentum", 0.9)
    mean = reduced(t, "mean", x, axes)
    centred = t.compute("subtract", x, mean)
    variance = reduced(t, "mean", raised(t, centred, 2), axes)
    gain, offset = _per_channel(t, "the scale", scale, x), _per_channel(t, "the bias", bias, x)
    results = [
        t.compute(
            "affine", centred, t.compute("divide", gain, _deviation(t, node, variance)), offset
        )
    ]
    for old, new in zip(running, (mean, variance), strict=True):
        share = t.reshape(t.compute("multiply", new, 1 - momentum), old.shape).cast(old.dtype)
        results.append(t.compute("affine", old, momentum, share))
    return tuple(results)


def _moments(
    t: Trace, node: Node, x: Tensor, average: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation.

    Callers subtract the mean again: with one consumer each, neither difference has to be stored.
    """
    mean = average(x)
    return mean, _deviation(t, node, average(raised(t, t.compute("subtract", x, mean), 2)))


def _normalize_groups(
    t: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor, groups: int
) -> Tensor:
    batch, channels = x.shape[:2]

    def average(values: Tensor) -> Tensor:
        means = reduced(t, "mean", values, range(2, len(x.shape)))
        if groups == channels:
            return means
        grouped = t.reshape(means, (batch, groups, channels // groups))
        spread = t.apply(Broadcast(grouped.shape), reduced(t, "mean", grouped, (2,)))
        return t.reshape(spread, means.shape)

    mean, deviation = _moments(t, node, x, average)
    factor = t.compute("divide", _per_channel(t, "the scale", scale, x), deviation)
    offset = _per_channel(t, "the bias", bias, x)
    return t.compute("affine", t.compute("subtract", x, mean), factor, offset)


@operator("InstanceNormalization")
def instance_norm(t: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    check_rank(x, 3)
    return _normalize_groups(t, node, x, scale, bias, x.shape[1])


@operator("GroupNormalization")
def group_norm(t: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    check_rank(x, 2)
    groups, channels = count(node, "num_groups"), x.shape[1]
    if channels % groups:
        raise ShapeError(f"cannot split {channels} channels into {groups} equal groups")

    def repeated(name: str, vector: Tensor) -> Tensor:
        check_shape(name, vector, (groups,))
        column = t.reshape(vector, (groups, 1))
        return t.reshape(t.apply(Broadcast((groups, channels // groups)), column), (channels,))

    if node.opset < 21:  # which has one scale and one bias for each group
        scale, bias = repeated("the scale", scale), repeated("the bias", bias)
    return _normalize_groups(t, node, x, scale, bias, groups)


@operator("LayerNormalization")
def layer_norm(
    t: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    axes = range(axis_of(integer(node, "axis", -1), len(x.shape)), len(x.shape))
    mean, deviation = _moments(t, node, x, lambda values: reduced(t, "mean", values, axes))
    inverse = t.compute("reciprocal", deviation)
    y = t.compute("multiply", t.compute("subtract", x, mean), inverse)
    check_broadcasts("the scale", scale, x.shape)
    if bias is None:
        return t.compute("multiply", y, scale), mean, inverse
    check_broadcasts("the bias", bias, x.shape)
    return t.compute("affine", y, scale, bias), mean, inverse


@operator("LRN")
def local_response_norm(t: Trace, node: Node, x: Tensor) -> Tensor:
    check_rank(x, 2)
    if (size := count(node, "size")) > _WIDEST_LRN:
        raise NotNativeError
    widths = ((0, 0), ((size - 1) // 2, size // 2)) + ((0, 0),) * (len(x.shape) - 2)
    squares = t.apply(Pad(widths), raised(t, x, 2), t.scalar(0, x.dtype))
    total, *others = (sliced(t, squares, {1: range(i, i + x.shape[1])}) for i in range(size))
    for other in others:
        total = t.compute("add", total, other)
    base = t.compute("affine", total, number(node, "alpha", 1e-4) / size, number(node, "bias", 1))
    return t.compute("divide", x, raised(t, base, number(node, "beta", 0.75)))
