"""Operators for training: losses, and dropout with a mask."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from faltung.graph.constants import Array, Constant
from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import (
    check_rank,
    check_shape,
    choice,
    integer,
    integers,
    numbers,
)
from faltung.graph.operators.reductions import log_softmax, reduced
from faltung.graph.operators.registry import operator
from faltung.graph.operators.shapes import expanded
from faltung.graph.primitives import Supplied
from faltung.graph.trace import NotNativeError, Tensor, Trace

_LABEL_TYPES = np.dtype(np.int32), np.dtype(np.int64)
# float32 tells this many classes apart.
_MOST_CLASSES = 2**24


@dataclass(frozen=True)
class Labels(Supplied):
    """Checked class numbers as floats, with -1 for those that are ignored."""

    node: Node
    classes: int
    ignored: int | None

    def __call__(self, *arrays: Array, random: np.random.Generator | None = None) -> Array:
        (labels,) = arrays
        counted = np.not_equal(labels, self.ignored) if self.ignored is not None else True
        if (wrong := labels[((labels < 0) | (labels >= self.classes)) & counted]).size:
            raise ValueError(f"{self.node}: label {wrong[0]} is not from 0 to {self.classes - 1}")
        return np.where(counted, labels, -1)


@dataclass(frozen=True)
class Mask(Supplied):
    """Which elements a dropout keeps. A node's own seed gives the same ones on every run."""

    ratio: float
    seed: int | None

    def __call__(self, *_: Array, random: np.random.Generator | None = None) -> Array:
        if self.seed is not None:  # as ONNX's reference draws them
            return np.asarray(np.random.RandomState(self.seed).random(self.to) >= self.ratio)
        return np.asarray(np.random.default_rng(random).random(self.to, np.float32) >= self.ratio)


@dataclass(frozen=True)
class Converted(Supplied):
    """Its input in another type."""

    def __call__(self, *arrays: Array, random: np.random.Generator | None = None) -> Array:
        return arrays[0]


@operator("Dropout", parameters=(1, 2))
def dropout(
    t: Trace, node: Node, x: Tensor, share: Tensor | None = None, training: Tensor | None = None
) -> tuple[Tensor, ...]:
    ratio = 0.0
    if any(integers(node, "training_mode", training, ())):
        ratio, *others = numbers(node, "ratio", share) or (0.5,)
        if others or not 0 <= ratio < 1:
            raise ModelError(f"the ratio must be one number from 0 up to 1, not {ratio}")
    if not ratio:
        one = t.scalar(1, x.dtype if node.opset < 10 else np.dtype(bool))
        return (x, expanded(t, one, x.shape)) if any(node.outputs[1:]) else (x,)
    seed = integer(node, "seed") % 2**32 if "seed" in node.attributes else None
    mask = t.supply(Mask(x.shape, ratio, seed), np.dtype(bool))
    kept = t.compute("multiply", x, t.supply(Converted(x.shape), x.dtype, mask))
    return t.compute("multiply", kept, 1 / (1 - ratio)), mask


@operator("NegativeLogLikelihoodLoss")
def likelihood_loss(
    t: Trace, node: Node, x: Tensor, target: Tensor, weights: Tensor | None = None
) -> Tensor:
    check_rank(x, 2)
    batch, classes, *others = x.shape
    check_shape("the labels", target, (batch, *others))
    if target.dtype not in _LABEL_TYPES:
        raise ModelError(f"the labels must be int32 or int64, not {target.dtype}")
    if classes > _MOST_CLASSES:
        raise NotNativeError
    ignored = integer(node, "ignore_index") if "ignore_index" in node.attributes else None
    labels = t.supply(Labels(target.shape, node, classes, ignored), x.dtype, target)
    labels, column = t.reshape(labels, (batch, 1, *others)), (classes,) + (1,) * len(others)

    def picked(values: Tensor) -> Tensor:
        """Selecting, unlike a product with zeros, leaves out other classes' infinities."""
        each = Tensor.of(Constant.of(np.arange(classes, dtype=x.dtype).reshape(column)))
        return reduced(t, "sum", t.compute("if_equal", labels, each, values), (1,))

    losses = t.compute("negative", picked(x))
    if weights is None:
        shares = t.compute("clip", t.compute("add", labels, 1), 0, 1)
    else:
        check_shape("the weights", weights, (classes,))
        shares = picked(t.reshape(weights, column))
        losses = t.compute("multiply", losses, shares)
    if (reduction := choice(node, "reduction", "mean", "sum", "none")) == "none":
        return t.reshape(losses, target.shape)
    total = reduced(t, "sum", losses, axes := range(len(x.shape)))
    if reduction == "mean":
        total = t.compute("divide", total, reduced(t, "sum", shares, axes))
    return t.reshape(total, ())


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(
    t: Trace, node: Node, x: Tensor, target: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    check_rank(x, 2)
    logarithms = log_softmax(t, x, (1,))
    return likelihood_loss(t, node, logarithms, target, weights), logarithms
