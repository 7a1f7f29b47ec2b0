"""Layers that compute: windows, products, activations and normalizations."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from faltung.formats.caffe.builder import Builder, translates
from faltung.formats.caffe.schema import chosen
from faltung.graph.model import ModelError
from faltung.graph.primitives import Shape

_PLAIN = {"AbsVal": "Abs", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


def _spatial_rank(b: Builder, x: str) -> int:
    if len(shape := b.shape(x)) not in (3, 4):
        raise ModelError(f"it needs one or two spatial axes, but its bottom has shape {shape}")
    return len(shape) - 2


def _per_axis(options: Any, field: str, rank: int, default: int | None = None) -> Shape:
    """An option that is given once, once for each axis, or as `_h` and `_w`."""
    values, stem = tuple(getattr(options, field)), field.removesuffix("_size")
    pair = f"{stem}_h", f"{stem}_w"
    if field != "dilation" and any(map(options.HasField, pair)):
        if values:
            raise ModelError(f"it has both {field} and {' or '.join(pair)}")
        values = tuple(getattr(options, name) for name in pair)
    if not values:
        if default is None:
            raise ModelError(f"{field} is missing")
        values = (default,)
    if len(values) not in (1, rank):
        raise ModelError(f"{field} has {len(values)} values for {rank} spatial axes")
    if default != 0 and 0 in values:
        raise ModelError(f"{field} must be positive on every axis, not {values}")
    return values * (rank // len(values))


def _window(options: Any, rank: int) -> dict[str, Any]:
    return {
        "kernel_shape": _per_axis(options, "kernel_size", rank),
        "strides": _per_axis(options, "stride", rank, 1),
        "pads": _per_axis(options, "pad", rank, 0) * 2,
    }


def _learned(b: Builder, options: Any, shape: Shape) -> list[str]:
    """The weight, and the bias if there is one."""
    if not options.num_output:
        raise ModelError("num_output is missing")
    names = [b.weight("weight", shape, options.weight_filler)]
    if options.bias_term:
        names.append(b.weight("bias", (options.num_output,), options.bias_filler))
    return names


@translates("Convolution", "Deconvolution", most=None)
def convolution(b: Builder, layer: Any, *bottoms: str) -> list[str]:
    options, rank = layer.convolution_param, _spatial_rank(b, bottoms[0])
    if b.axis(bottoms[0], options.axis) != 1:
        raise ModelError(f"its channels must be on axis 1, not {options.axis}")
    window = _window(options, rank) | {"dilations": _per_axis(options, "dilation", rank, 1)}
    op, rows, columns, groups = "Conv", options.num_output, b.shape(bottoms[0])[1], options.group
    if not groups or rows % groups or columns % groups:
        raise ModelError(f"cannot split {columns} inputs and {rows} outputs into {groups} groups")
    if layer.type == "Deconvolution":
        op, rows, columns = "ConvTranspose", columns, rows
    learned = _learned(b, options, (rows, columns // groups, *window["kernel_shape"]))
    return [b.add(op, x, *learned, group=groups, **window) for x in bottoms]


@translates("Pooling")
def pooling(b: Builder, layer: Any, x: str) -> str:
    options, rank = layer.pooling_param, _spatial_rank(b, x)
    if (method := chosen(options, "pool")) == "STOCHASTIC":
        raise ModelError("stochastic pooling is not supported")
    op = "MaxPool" if method == "MAX" else "AveragePool"
    if options.global_pooling:
        return b.add(f"Global{op}", x)
    window = _window(options, rank)
    if any(pad >= size for pad, size in zip(window["pads"], window["kernel_shape"], strict=False)):
        raise ModelError("its pad must be smaller than its kernel")
    if method == "AVE":  # The divisor counts the padding, but not what rounding up adds.
        window["count_include_pad"] = 1
    rounds_up = options.ceil_mode and chosen(options, "round_mode") == "CEIL"
    return b.add(op, x, ceil_mode=int(rounds_up), **window)


@translates("InnerProduct")
def inner_product(b: Builder, layer: Any, x: str) -> str:
    options, shape = layer.inner_product_param, b.shape(x)
    axis = b.axis(x, options.axis)
    sizes = options.num_output, math.prod(shape[axis:])
    learned = _learned(b, options, sizes[::-1] if options.transpose else sizes)
    rows = x if axis == 1 and len(shape) == 2 else b.add("Flatten", x, axis=axis)
    y = b.add("Gemm", rows, *learned, transB=int(not options.transpose))
    if axis == 1:
        return y
    front = b.add("Shape", x, end=axis)
    return b.add("Reshape", y, b.add("Concat", front, [options.num_output], axis=0))


@translates(*_PLAIN)
def plain(b: Builder, layer: Any, x: str) -> str:
    return b.add(_PLAIN[layer.type], x)


@translates("ReLU")
def relu(b: Builder, layer: Any, x: str) -> str:
    slope = layer.relu_param.negative_slope
    return b.add("LeakyRelu", x, alpha=slope) if slope else b.add("Relu", x)


@translates("ELU")
def elu(b: Builder, layer: Any, x: str) -> str:
    return b.add("Elu", x, alpha=layer.elu_param.alpha)


def _affine(b: Builder, x: str, scale: float, shift: float = 0) -> str:
    x = x if scale == 1 else b.add("Mul", x, scale)
    return b.add("Add", x, shift) if shift else x


@translates("Power")
def power(b: Builder, layer: Any, x: str) -> str:
    options = layer.power_param
    y = _affine(b, x, options.scale, options.shift)
    return y if options.power == 1 else b.add("Pow", y, options.power)


def _aligned(b: Builder, small: str, x: str, axis: int) -> str:
    """`small` with the axes of size 1 that make it broadcast over `x` from `axis` on."""
    shape, whole = b.shape(small), b.shape(x)
    if not shape:
        return small
    if shape != whole[axis : axis + len(shape)]:
        raise ModelError(f"shape {shape} does not match shape {whole} from axis {axis} on")
    added = list(range(len(shape), len(whole) - axis))
    return b.add("Unsqueeze", small, added) if added else small


def _filler(options: Any, default: float) -> Any:
    return options.filler if options.HasField("filler") else default


@translates("PReLU")
def prelu(b: Builder, layer: Any, x: str) -> str:
    options = layer.prelu_param
    shape = () if options.channel_shared else (b.shape(x)[b.axis(x, 1)],)
    return b.add("PRelu", x, _aligned(b, b.weight("weight", shape, _filler(options, 0.25)), x, 1))


@translates("Scale", "Bias", most=2)
def scale(b: Builder, layer: Any, x: str, operand: str | None = None) -> str:
    scales = layer.type == "Scale"
    options = layer.scale_param if scales else layer.bias_param
    if operand is None:
        axis, rank = b.axis(x, options.axis), len(b.shape(x))
        end = rank if options.num_axes == -1 else axis + options.num_axes
        if not axis <= end <= rank:
            raise ModelError(f"num_axes {options.num_axes} does not fit shape {b.shape(x)}")
        role, filler = "weight" if scales else "bias", _filler(options, float(scales))
        operand = b.weight(role, b.shape(x)[axis:end], filler)
    axis = b.axis(x, options.axis) if b.shape(operand) else 0
    y = b.add("Mul" if scales else "Add", x, _aligned(b, operand, x, axis))
    if scales and options.bias_term:
        bias = b.weight("bias", b.shape(operand), options.bias_filler)
        return b.add("Add", y, _aligned(b, bias, x, axis))
    return y


@translates("BatchNorm")
def batch_norm(b: Builder, layer: Any, x: str) -> str:
    options, shape = layer.batch_norm_param, b.shape(x)
    channels = shape[b.axis(x, 1)]
    statistics = b.statistics(channels)
    testing = chosen(layer, "phase") == "TEST"
    if options.use_global_stats if options.HasField("use_global_stats") else testing:
        identity = np.ones(channels, np.float32), np.zeros(channels, np.float32)
        return b.add("BatchNormalization", x, *identity, *statistics, epsilon=options.eps)
    axes = [0, *range(2, len(shape))]
    centred = b.add("Sub", x, b.add("ReduceMean", x, axes))
    variance = b.add("ReduceMean", b.add("Mul", centred, centred), axes)
    return b.add("Div", centred, b.add("Sqrt", b.add("Add", variance, options.eps)))


@translates("LRN")
def local_response_norm(b: Builder, layer: Any, x: str) -> str:
    options, rank = layer.lrn_param, _spatial_rank(b, x)
    size, alpha, beta = options.local_size, options.alpha, options.beta
    if size % 2 == 0:
        raise ModelError(f"local_size must be odd, not {size}")
    if chosen(options, "norm_region") == "ACROSS_CHANNELS":
        return b.add("LRN", x, shape=b.shape(x), size=size, alpha=alpha, beta=beta, bias=options.k)
    window: dict[str, Any] = {"kernel_shape": (size,) * rank, "pads": (size // 2,) * 2 * rank}
    mean = b.add("AveragePool", b.add("Mul", x, x), count_include_pad=1, **window)
    # Within a channel, Caffe adds 1 whatever k is.
    return b.add("Mul", x, b.add("Pow", _affine(b, mean, alpha, 1), -beta))


@translates("Dropout")
def dropout(b: Builder, layer: Any, x: str) -> str:
    if not 0 <= (ratio := layer.dropout_param.dropout_ratio) < 1:
        raise ModelError(f"dropout_ratio must be at least 0 and below 1, not {ratio}")
    if chosen(layer, "phase") == "TEST":
        return x
    return b.add("Dropout", x, ratio, np.array(True), shape=b.shape(x))


@translates("Softmax")
def softmax(b: Builder, layer: Any, x: str) -> str:
    return b.add("Softmax", x, axis=b.axis(x, layer.softmax_param.axis))


@translates("Eltwise", least=2, most=None)
def eltwise(b: Builder, layer: Any, *bottoms: str) -> str:
    options = layer.eltwise_param
    op = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[chosen(options, "operation")]
    if len(set(shapes := list(map(b.shape, bottoms)))) > 1:
        raise ModelError(f"its bottoms must have one shape, not {shapes}")
    if options.coeff and (op == "Mul" or len(options.coeff) != len(bottoms)):
        raise ModelError("coeff is only for sums, and needs one value for each bottom")
    if options.coeff and op == "Add":
        bottoms = tuple(_affine(b, x, c) for x, c in zip(bottoms, options.coeff, strict=True))
    return functools.reduce(lambda left, right: b.add(op, left, right), bottoms)
