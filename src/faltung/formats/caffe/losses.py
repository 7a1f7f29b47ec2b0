"""Layers that compare results with labels and give one number. Labels are float32, as in Caffe."""

from __future__ import annotations

import math
from typing import Any

from onnx import TensorProto

from faltung.formats.caffe.builder import Builder, translates
from faltung.formats.caffe.schema import chosen
from faltung.graph.model import ModelError

# Keeps the gradient of a distance finite for equal vectors, and vanishes beside any other.
_TINY = 1e-20


def _labels(b: Builder, labels: str, scores: str, axis: int) -> str:
    """The labels in the shape that the scores have without `axis`."""
    b.labels.add(labels)
    shape = b.shape(scores)[:axis] + b.shape(scores)[axis + 1 :]
    if math.prod(shape) != math.prod(b.shape(labels)):
        raise ModelError(
            f"scores of shape {b.shape(scores)} need {math.prod(shape)} labels, not shape "
            f"{b.shape(labels)}; input_shape can give each input's shape by name"
        )
    if shape == b.shape(labels):
        return labels
    sides = b.add("Shape", scores, end=axis), b.add("Shape", scores, start=axis + 1)
    return b.add("Reshape", labels, b.add("Concat", *sides, axis=0))


def _cast(b: Builder, x: str, to: int) -> str:
    return b.add("Cast", x, shape=b.shape(x), to=to)


def _differs(b: Builder, labels: str, value: int) -> str:
    """1 where a label is not `value`, and 0 where it is."""
    return b.add("Min", b.add("Abs", b.add("Sub", labels, value) if value else labels), 1.0)


def _mean(b: Builder, x: str) -> str:
    return b.add("ReduceMean", x, keepdims=0)


def _divided(b: Builder, total: str, counted: str) -> str:
    """`total` over the sum of `counted`, or over 1 if nothing counts."""
    return b.add("Div", total, b.add("Max", b.add("ReduceSum", counted, keepdims=0), 1.0))


@translates("SoftmaxWithLoss", least=2, most=2)
def softmax_with_loss(b: Builder, layer: Any, x: str, labels: str) -> list[str]:
    options, axis, rank = layer.loss_param, b.axis(x, layer.softmax_param.axis), len(b.shape(x))
    labels = _labels(b, labels, x, axis)
    mode = chosen(options, "normalization")
    if not options.HasField("normalization") and not options.normalize:
        mode = "BATCH_SIZE"
    ignored = {"ignore_index": options.ignore_label} if options.HasField("ignore_label") else {}
    plain = not ignored and mode in ("VALID", "FULL")
    scores = x
    if axis != 1:
        order = [other for other in range(rank) if other != axis]
        scores = b.add("Transpose", x, perm=(*order[:1], axis, *order[1:]))
    classes, reduction = _cast(b, labels, TensorProto.INT64), "mean" if plain else "sum"
    loss = b.add(
        "SoftmaxCrossEntropyLoss", scores, classes, shape=(), reduction=reduction, **ignored
    )
    if mode == "VALID" and ignored:
        loss = _divided(b, loss, _differs(b, labels, options.ignore_label))
    elif mode != "NONE" and not plain:
        sizes = b.add("Shape", labels, end=axis if mode == "BATCH_SIZE" else rank)
        count = b.add("ReduceProd", sizes, shape=(), keepdims=0)
        loss = b.add("Div", loss, _cast(b, count, TensorProto.FLOAT))
    return [loss, b.add("Softmax", x, axis=axis)] if len(layer.top) > 1 else [loss]


def _squared_distances(b: Builder, left: str, right: str) -> str:
    """A column, with one for each item of the batch."""
    left, right = (x if len(b.shape(x)) == 2 else b.add("Flatten", x) for x in (left, right))
    if b.shape(left) != b.shape(right):
        raise ModelError(f"cannot compare the shapes {b.shape(left)} and {b.shape(right)}")
    difference = b.add("Sub", left, right)
    return b.add("ReduceSum", b.add("Mul", difference, difference), [1])


@translates("EuclideanLoss", least=2, most=2)
def euclidean_loss(b: Builder, _layer: Any, x: str, target: str) -> str:
    b.labels.add(target)
    return b.add("Mul", _mean(b, _squared_distances(b, x, target)), 0.5)


@translates("ContrastiveLoss", least=3, most=3)
def contrastive_loss(b: Builder, layer: Any, left: str, right: str, labels: str) -> str:
    options, squares = layer.contrastive_loss_param, _squared_distances(b, left, right)
    similar = b.add("Unsqueeze", _differs(b, _labels(b, labels, squares, 1), 0), [1])
    if options.legacy_version:
        apart = b.add("Relu", b.add("Sub", options.margin, squares))
    else:
        distances = b.add("Sqrt", b.add("Add", squares, _TINY))
        gap = b.add("Relu", b.add("Sub", options.margin, distances))
        apart = b.add("Mul", gap, gap)
    terms = b.add("Mul", squares, similar), b.add("Mul", apart, b.add("Sub", 1.0, similar))
    return b.add("Mul", _mean(b, b.add("Add", *terms)), 0.5)


@translates("Accuracy", least=2, most=2)
def accuracy(b: Builder, layer: Any, x: str, labels: str) -> str:
    options, shape = layer.accuracy_param, b.shape(x)
    axis = b.axis(x, options.axis)
    if not 1 <= options.top_k <= shape[axis]:
        raise ModelError(f"top_k must be from 1 to {shape[axis]}, not {options.top_k}")
    labels, counted = b.add("Unsqueeze", _labels(b, labels, x, axis), [axis]), None
    if options.HasField("ignore_label"):
        counted = _differs(b, labels, options.ignore_label)
        labels = b.add("Mul", labels, counted)
    each = b.shape(labels)
    true = b.add("GatherElements", x, _cast(b, labels, TensorProto.INT64), shape=each, axis=axis)
    # A tie counts against the true class, as in Caffe, and so does a NaN.
    rivals = b.add("Not", b.add("Less", x, true, shape=shape), shape=shape)
    place = b.add("ReduceSum", _cast(b, rivals, TensorProto.FLOAT), [axis])
    hits = _cast(b, b.add("LessOrEqual", place, options.top_k, shape=each), TensorProto.FLOAT)
    if counted is None:
        return _mean(b, hits)
    return _divided(b, b.add("ReduceSum", b.add("Mul", hits, counted), keepdims=0), counted)
