"""A layer's weights as symmetric int8 with a scale for each output channel, and its int32 bias."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from faltung.graph.constants import Array
from faltung.quantization.calibration import SMALLEST_SCALE
from faltung.quantization.layers import Layer

# Half of int32's range is for the bias, and half for the products.
_LARGEST_BIAS = 2**30


class Integers(NamedTuple):
    """The bias is in units of `bias_scale`, which is the input's scale times the weights'."""

    weights: Array
    scale: Array
    bias: Array
    bias_scale: Array


def _mean_response(layer: Layer, w: Array, means: Array) -> Array:
    """What weights give on average for inputs with these channel means, away from any border."""
    if layer.node.op in ("Gemm", "MatMul"):
        return np.asarray(means @ (w if layer.axis else w.T))
    get = layer.node.attributes.get
    groups = get("group", 1)
    sums = w.reshape(groups, -1, w.shape[1], w[0, 0].size).sum(3, np.float64)
    if layer.node.op == "ConvTranspose":  # where an output meets only some of the taps
        sums = sums.transpose(0, 2, 1) / np.prod(get("strides", 1))
    return np.asarray(sums @ means.reshape(groups, -1, 1)).ravel()


def quantize_weights(layer: Layer, input_scale: np.float32, means: Array) -> Integers:
    """Round the weights, and take the mean error that this causes out of the bias."""
    w = layer.weights
    bias = np.zeros(layer.outputs) if layer.bias is None else layer.bias.astype(np.float64)
    largest = np.abs(w).max(tuple(axis for axis in range(w.ndim) if axis != layer.axis))
    # A channel that a norm has all but switched off has tiny weights and an ordinary bias.
    least = np.abs(bias).reshape(layer.repeats, -1).max(0) / input_scale / _LARGEST_BIAS
    scale = np.maximum(np.maximum(largest / 127, least), SMALLEST_SCALE).astype(np.float32)
    rounded = np.rint(w / layer.along_axis(scale))
    bias -= _mean_response(layer, rounded * layer.along_axis(scale) - w, means)
    bias_scale = np.tile(scale * input_scale, layer.repeats)
    whole = np.rint(bias / bias_scale).astype(np.int32)
    return Integers(rounded.astype(np.int8), scale, whole, bias_scale)
