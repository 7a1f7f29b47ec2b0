"""The slow float64 meaning of each operation.

Nothing here shares a formula with the kernels, so it can judge them. Images are NHWC and weights
OHWI, as everywhere below the public calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faltung.workload import Axis, Workload

Doubles = NDArray[np.float64]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])

_ACTIVATIONS: dict[str, Callable[[Doubles, Doubles], Doubles]] = {
    "relu": lambda x, _: np.clip(x, 0, None),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "prelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "sigmoid": lambda x, _: np.exp(-np.logaddexp(0, -x)),
    "tanh": lambda x, _: np.tanh(x),
    "silu": lambda x, _: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x, _: x / 2 * _erfc(-x / math.sqrt(2)),
    "hardswish": lambda x, _: x * np.clip(x / 6 + 0.5, 0, 1),
}


def activate(name: str, x: ArrayLike, alpha: ArrayLike | None = None) -> Doubles:
    """Apply an activation. Any `alpha` must be given, as a scalar or along the last axis."""
    with np.errstate(all="ignore"):
        return _ACTIVATIONS[name](np.asarray(x, np.float64), np.asarray(alpha, np.float64))


def conv2d(
    workload: Workload,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    alpha: ArrayLike | None = None,
) -> Doubles:
    """`activation(conv(x, w) + bias + residual)`, where `conv` is cross-correlation."""
    groups, inputs, outputs = workload.groups, workload.group_inputs, workload.group_outputs
    images = np.asarray(x, np.float64).reshape(workload.input_shape)
    weights = np.asarray(w, np.float64).reshape(workload.weight_shape)
    sums = np.zeros((groups, workload.pixels, outputs))
    with np.errstate(all="ignore"):
        for row in range(workload.height.kernel):
            rows = _under_tap(images, 1, workload.height, row)
            for column in range(workload.width.kernel):
                pixels = _under_tap(rows, 2, workload.width, column).reshape(-1, groups, inputs)
                tap = weights[:, row, column].reshape(groups, outputs, inputs)
                sums += pixels.transpose(1, 0, 2) @ tap.transpose(0, 2, 1)
    y = sums.transpose(1, 0, 2).reshape(workload.output_shape)
    return _finished(y, bias, residual, activation, alpha)


def conv_transpose2d(
    workload: Workload,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    alpha: ArrayLike | None = None,
) -> Doubles:
    """Like `conv2d` backwards: each pixel of `x` adds to the pixels that its window covers."""
    groups, inputs, outputs = workload.groups, workload.group_inputs, workload.group_outputs
    images = np.asarray(x, np.float64).reshape(*workload.output_shape[:3], groups, outputs)
    weights = np.asarray(w, np.float64).reshape(groups, outputs, *workload.weight_shape[1:])
    y = np.zeros((*workload.input_shape[:3], groups, inputs))
    with np.errstate(all="ignore"):
        for row, column in np.ndindex(workload.height.kernel, workload.width.kernel):
            rows, down = _tap_positions(workload.height, row)
            columns, across = _tap_positions(workload.width, column)
            pixels, tap = images[:, down][:, :, across], weights[:, :, row, column]
            spread = np.einsum("nhwgo,goi->nhwgi", pixels, tap, optimize=True)
            y[:, rows[down, None], columns[across]] += spread
    return _finished(y.reshape(workload.input_shape), bias, residual, activation, alpha)


def conv2d_grad_weight(workload: Workload, x: ArrayLike, dy: ArrayLike) -> Doubles:
    """For each tap, the sum over all outputs of `dy` times the pixel under that tap."""
    groups, inputs, outputs = workload.groups, workload.group_inputs, workload.group_outputs
    images = np.asarray(x, np.float64).reshape(workload.input_shape)
    gradients = np.asarray(dy, np.float64).reshape(-1, groups, outputs).transpose(1, 2, 0)
    dw = np.empty(workload.weight_shape)
    with np.errstate(all="ignore"):
        for row in range(workload.height.kernel):
            rows = _under_tap(images, 1, workload.height, row)
            for column in range(workload.width.kernel):
                pixels = _under_tap(rows, 2, workload.width, column).reshape(-1, groups, inputs)
                dw[:, row, column] = (gradients @ pixels.transpose(1, 0, 2)).reshape(-1, inputs)
    return dw


def _finished(
    y: Doubles,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    activation: str | None,
    alpha: ArrayLike | None,
) -> Doubles:
    with np.errstate(all="ignore"):
        for term in (bias, residual):
            if term is not None:
                y += np.asarray(term, np.float64)
    return y if activation is None else activate(activation, y, alpha)


def _tap_positions(axis: Axis, tap: int) -> tuple[NDArray[np.int_], NDArray[np.bool_]]:
    """Where one tap lies for each output along an axis, and whether that is inside the image."""
    positions = np.arange(axis.output) * axis.stride + tap * axis.dilation - axis.before
    return positions, (positions >= 0) & (positions < axis.size)


def _under_tap(images: Doubles, dimension: int, axis: Axis, tap: int) -> Doubles:
    """What one tap reads for each output along an axis: a pixel, or zero in the padding."""
    positions, inside = _tap_positions(axis, tap)
    pixels = images.take(positions, dimension, mode="clip")
    np.moveaxis(pixels, dimension, 0)[~inside] = 0
    return pixels
