"""Quantized operators, as the floating-point ones between `Dequantize` and `Quantize`.

`graph.quantized` then finds the integer form, so a QDQ file and a QOperator file run alike.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import axis_of, check_rank, check_shape, integer, number
from faltung.graph.operators.linear import conv, gemm, matmul
from faltung.graph.operators.registry import OPERATORS, operator
from faltung.graph.primitives import Dequantize, Exact, Quantize, Reduce
from faltung.graph.quantized import SAFE_DEPTH, UNSIGNED
from faltung.graph.trace import BYTES, FLOAT32, INT32, NotNativeError, Tensor, Trace, common_type
from faltung.workload import ShapeError

MICROSOFT = "com.microsoft"
_CODE_TYPES = {2: UNSIGNED, 3: np.dtype(np.int8)}  # by ONNX's numbers
_FLOAT_TYPES = (0, 1, 10)  # unset, float32 and float16


def _along(t: Trace, name: str, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point that broadcasts to `x`, with no axes if it is one number."""
    if math.prod(parameter.shape) == 1:
        return t.reshape(parameter, ())
    rank = len(x.shape)
    if len(parameter.shape) != 1:
        raise NotNativeError
    axis = axis_of(axis, rank)
    check_shape(name, parameter, (x.shape[axis],))
    return t.reshape(parameter, (1,) * axis + parameter.shape + (1,) * (rank - axis - 1))


def _parameters(
    t: Trace, x: Tensor, scale: Tensor | None, zero_point: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    if scale is None:
        raise ModelError("a scale is missing")
    if scale.dtype != FLOAT32 or x.dtype == np.float64:
        raise NotNativeError
    return _along(t, "the scale", scale, x, axis), _along(t, "the zero point", zero_point, x, axis)


def _values(
    t: Trace, x: Tensor | None, scale: Tensor | None, zero_point: Tensor | None, axis: int = 1
) -> Tensor:
    if x is None:
        raise ModelError("a required input is missing")
    if x.dtype not in (*BYTES, INT32):
        raise NotNativeError
    zero_point = zero_point or t.scalar(0, x.dtype)
    common_type((x, zero_point))
    return t.apply(Dequantize(), x, *_parameters(t, x, scale, zero_point, axis), dtype=FLOAT32)


def _codes(t: Trace, x: Tensor, scale: Tensor | None, zero_point: Tensor, axis: int = 1) -> Tensor:
    if zero_point.dtype not in BYTES:
        raise NotNativeError
    parameters = _parameters(t, x, scale, zero_point, axis)
    return t.apply(Quantize(), x, *parameters, dtype=zero_point.dtype)


def _axis(node: Node, *type_attributes: str) -> int:
    unusual = any(integer(node, name, 0) not in _FLOAT_TYPES for name in type_attributes)
    if unusual or integer(node, "block_size", 0):
        raise NotNativeError
    return integer(node, "axis", 1)


@operator("QuantizeLinear", types=(FLOAT32,))
def quantize(
    t: Trace, node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    if zero_point is None:
        if (dtype := _CODE_TYPES.get(integer(node, "output_dtype", 0) or 2)) is None:
            raise NotNativeError
        zero_point = t.scalar(0, dtype)
    return _codes(t, x, scale, zero_point, _axis(node, "precision"))


@operator("DequantizeLinear", types=(*BYTES, INT32))
def dequantize(
    t: Trace, node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    return _values(t, x, scale, zero_point, _axis(node, "output_dtype"))


@operator("DynamicQuantizeLinear", types=(FLOAT32,))
def dynamic_quantize(t: Trace, _node: Node, x: Tensor) -> tuple[Tensor, ...]:
    if not x.shape or 0 in x.shape:
        raise NotNativeError
    axes = tuple(range(len(x.shape)))
    low = t.compute("minimum", t.reshape(t.apply(Reduce("min", axes), x), ()), 0)
    high = t.compute("maximum", t.reshape(t.apply(Reduce("max", axes), x), ()), 0)
    scale = t.apply(Exact("divide"), t.compute("subtract", high, low), t.scalar(255, FLOAT32))
    # This adds 1 to a scale of zero, and nothing to any normal number.
    scale = t.compute("add", scale, t.compute("relu", t.compute("affine", scale, -(2.0**126), 1)))
    zero_point = _codes(t, t.compute("negative", low), scale, t.scalar(0, UNSIGNED))
    return _codes(t, x, scale, zero_point), scale, zero_point


def _with_bias(t: Trace, bias: Tensor | None, x_scale: Tensor, w_scale: Tensor) -> Tensor | None:
    """An int32 bias, which is in steps of the products' scale."""
    return bias and _values(t, bias, t.compute("multiply", x_scale, w_scale), None, -1)


@operator("QLinearConv", types=BYTES)
def linear_conv(t: Trace, node: Node, *inputs: Tensor) -> Tensor:
    if len(inputs) not in (8, 9):
        raise ModelError(f"takes 8 or 9 inputs, not {len(inputs)}")
    x = _values(t, inputs[0], inputs[1], inputs[2])
    w = _values(t, inputs[3], inputs[4], inputs[5], 0)
    bias = _with_bias(t, inputs[8], inputs[1], inputs[4]) if inputs[8:] else None
    return _codes(t, conv(t, node, x, w, bias), inputs[6], inputs[7])


@operator("QLinearMatMul", types=BYTES)
def linear_matmul(t: Trace, node: Node, *inputs: Tensor) -> Tensor:
    if len(inputs) != 8:
        raise ModelError(f"takes 8 inputs, not {len(inputs)}")
    a = _values(t, inputs[0], inputs[1], inputs[2], -2)
    b = _values(t, inputs[3], inputs[4], inputs[5], -1)
    return _codes(t, matmul(t, node, a, b), inputs[6], inputs[7], -2)


@operator("ConvInteger", "MatMulInteger", types=BYTES)
def integer_product(
    t: Trace,
    node: Node,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
) -> Tensor:
    check_rank(w, 1)
    convolves, one = node.op == "ConvInteger", t.scalar(1, FLOAT32)
    a, b = _values(t, x, one, x_zero), _values(t, w, one, w_zero, 0 if convolves else -1)
    # float32 would round the sums, so all that might not run on integers is left to NumPy.
    depth = math.prod(w.shape[1:]) if convolves else w.shape[0]
    uniform = x_zero is None or math.prod(x_zero.shape) == 1
    if x.constant or not (b.constant and uniform and w.dtype in BYTES and depth <= SAFE_DEPTH):
        raise NotNativeError
    if (len(w.shape) != 4 if convolves else len(w.shape) != 2) or len(x.shape) < 2:
        raise NotNativeError
    return t.convert((conv if convolves else matmul)(t, node, a, b), INT32)


def _around(
    t: Trace, node: Node, operands: Sequence[Tensor | None], result: Sequence[Tensor | None]
) -> Tensor:
    """The operator of the same name less "QLinear", on (codes, scale, zero point) triples."""
    if len(operands) % 3 or not operands or operands[0] is None:
        raise ModelError("each input needs a scale and a zero point")
    if integer(node, "channels_last", 0):
        raise NotNativeError
    values = [_values(t, x, s, z) for x, s, z in zip(*[iter(operands)] * 3, strict=True)]
    name, opset = node.op.removeprefix("QLinear"), integer(node, "opset", 13)
    plain = dataclasses.replace(node, op=name, domain="", opset=opset)
    (y,) = OPERATORS[name].expand(t, plain, values)
    return _codes(t, y, result[0], result[1] or t.scalar(0, operands[0].dtype))


@operator("QLinearAdd", "QLinearMul", types=BYTES, domain=MICROSOFT)
def linear_binary(
    t: Trace,
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None = None,
    b: Tensor | None = None,
    b_scale: Tensor | None = None,
    b_zero: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    return _around(t, node, (a, a_scale, a_zero, b, b_scale, b_zero), (scale, zero))


_UNARY = "GlobalAveragePool", "AveragePool", "LeakyRelu", "Sigmoid", "Softmax"


@operator(*[f"QLinear{name}" for name in _UNARY], types=BYTES, domain=MICROSOFT)
def linear_unary(
    t: Trace,
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    return _around(t, node, (x, x_scale, x_zero), (scale, zero))


@operator("QLinearConcat", domain=MICROSOFT)
def linear_concat(t: Trace, node: Node, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    return _around(t, node, parts, (scale, zero))


@operator("QGemm", types=BYTES, domain=MICROSOFT)
def linear_gemm(
    t: Trace,
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    if math.prod(a_scale.shape) != 1:
        raise ShapeError(f"the first scale must be one number, not of shape {a_scale.shape}")
    right = _values(t, b, b_scale, b_zero, 0 if integer(node, "transB", 0) else 1)
    bias = c and t.compute("multiply", c.cast(FLOAT32), t.compute("multiply", a_scale, b_scale))
    # The bias is part of the integer sum, so `alpha` scales it too.
    plain = dataclasses.replace(
        node, attributes={**node.attributes, "beta": number(node, "alpha", 1.0)}
    )
    y = gemm(t, plain, _values(t, a, a_scale, a_zero), right, bias)
    return y if scale is None else _codes(t, y, scale, zero or t.scalar(0, a.dtype))
