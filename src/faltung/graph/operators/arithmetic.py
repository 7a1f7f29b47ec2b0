"""Element-wise operators: arithmetic and activations."""

from __future__ import annotations

import functools
import math

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.model import Node
from faltung.graph.operators.arguments import check_broadcasts, choice, number
from faltung.graph.operators.registry import FLOATS, NUMBERS, operator
from faltung.graph.primitives import broadcast
from faltung.graph.trace import NotNativeError, Tensor, Trace, common_type

_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}
_EXACT = {"Neg": "negative", "Abs": "abs", "Relu": "relu"}
_REAL = ("Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Tanh", "HardSwish")
_DEFAULT_ALPHA = {"LeakyRelu": ("leaky_relu", 0.01), "Elu": ("elu", 1.0)}


@operator(*_BINARY, types=NUMBERS)
def binary(t: Trace, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return t.compute(_BINARY[node.op], a, b)


@operator(*_VARIADIC, types=NUMBERS)
def variadic(t: Trace, node: Node, first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(t.compute, _VARIADIC[node.op]), others, first)


@operator("Mean")
def mean(t: Trace, _node: Node, first: Tensor, *others: Tensor) -> Tensor:
    total = functools.reduce(functools.partial(t.compute, "add"), others, first)
    return t.compute("divide", total, len(others) + 1)


def _divide_towards_zero(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


@operator("Div", types=NUMBERS)
def divide(t: Trace, _node: Node, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return t.compute("divide", a, b)
    if a.constant is None or b.constant is None:
        raise NotNativeError
    shape, dtype = broadcast(a.shape, b.shape), common_type((a, b))
    return Tensor.of(a.constant.derive(_divide_towards_zero, b.constant, shape=shape, dtype=dtype))


def raised(t: Trace, x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, without a logarithm for the usual exponents."""
    if exponent == 1:
        return x
    if exponent in (2, 3):
        return t.compute("multiply", raised(t, x, exponent - 1), x)
    if exponent == 0.5:
        return t.compute("sqrt", x)
    if exponent == 0.75:
        root = t.compute("sqrt", x)
        return t.compute("multiply", root, t.compute("sqrt", root))
    return t.compute("power", x, exponent)


@operator("Pow")
def power(t: Trace, _node: Node, x: Tensor, exponent: Tensor) -> Tensor:
    exponent = exponent.cast(x.dtype)
    if exponent.constant and math.prod(exponent.shape) == 1 and len(exponent.shape) <= len(x.shape):
        return raised(t, x, exponent.constant.value.item())
    return t.compute("power", x, exponent)


@operator(*_EXACT, types=NUMBERS)
def exact_function(t: Trace, node: Node, x: Tensor) -> Tensor:
    return t.compute(_EXACT[node.op], x)


@operator(*_REAL)
def real_function(t: Trace, node: Node, x: Tensor) -> Tensor:
    return t.compute(node.op.lower(), x)


@operator(*_DEFAULT_ALPHA)
def function_with_alpha(t: Trace, node: Node, x: Tensor) -> Tensor:
    function, default = _DEFAULT_ALPHA[node.op]
    return t.compute(function, x, number(node, "alpha", default))


@operator("PRelu")
def prelu(t: Trace, _node: Node, x: Tensor, slope: Tensor) -> Tensor:
    check_broadcasts("the slope", slope, x.shape)
    return t.compute("prelu", x, slope)


@operator("Selu")
def selu(t: Trace, node: Node, x: Tensor) -> Tensor:
    y = t.compute("elu", x, number(node, "alpha", 1.6732632423543772))
    return t.compute("multiply", y, number(node, "gamma", 1.0507009873554805))


@operator("Celu")
def celu(t: Trace, node: Node, x: Tensor) -> Tensor:
    if (alpha := number(node, "alpha", 1.0)) <= 0:
        raise NotNativeError
    return t.compute("multiply", t.compute("elu", t.compute("divide", x, alpha), 1), alpha)


@operator("Clip")
def clip(
    t: Trace, node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    return t.compute(
        "clip",
        x,
        t.reshape(low, ()) if low else number(node, "min", -math.inf),
        t.reshape(high, ()) if high else number(node, "max", math.inf),
    )


@operator("HardSigmoid")
def hard_sigmoid(t: Trace, node: Node, x: Tensor) -> Tensor:
    line = t.compute("affine", x, number(node, "alpha", 0.2), number(node, "beta", 0.5))
    return t.compute("clip", line, 0, 1)


@operator("Gelu")
def gelu(t: Trace, node: Node, x: Tensor) -> Tensor:
    if choice(node, "approximate", "none", "tanh") == "none":
        return t.compute("gelu", x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
    scale = 2 * math.sqrt(2 / math.pi)
    slope = t.compute("affine", raised(t, x, 2), 0.044715 * scale, scale)
    return t.compute("multiply", x, t.compute("sigmoid", t.compute("multiply", x, slope)))


@operator("Swish")
def swish(t: Trace, node: Node, x: Tensor) -> Tensor:
    if (alpha := number(node, "alpha", 1.0)) == 1:
        return t.compute("silu", x)
    return t.compute("multiply", x, t.compute("sigmoid", t.compute("multiply", x, alpha)))


@operator("Softplus")
def softplus(t: Trace, _node: Node, x: Tensor) -> Tensor:
    # The exponential of -|x| cannot overflow.
    small = t.compute("exp", t.compute("negative", t.compute("abs", x)))
    large = t.compute("maximum", x, 0)  # whose gradient at 0 is a half, unlike a ReLU's
    return t.compute("add", large, t.compute("log", t.compute("add", small, 1)))


@operator("Mish")
def mish(t: Trace, _node: Node, x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2). From x = 20 on, it rounds to 1.
    e = t.compute("exp", t.compute("clip", x, -math.inf, 20))
    n = t.compute("multiply", e, t.compute("add", e, 2))
    return t.compute("multiply", x, t.compute("divide", n, t.compute("add", n, 2)))


@operator("Softsign")
def softsign(t: Trace, _node: Node, x: Tensor) -> Tensor:
    return t.compute("divide", x, t.compute("add", t.compute("abs", x), 1))
