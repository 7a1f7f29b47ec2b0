"""Every activation, defined once over an arithmetic that each back end supplies.

NaN passes through all of them. Infinities follow the formulas, as they do in PyTorch: those that
multiply `x` by a gate give NaN at minus infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar


class Real(Protocol):
    """A back end's floating-point value. Comparisons give what `Math.where` takes."""

    def __add__(self, other: Self | float, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __rsub__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __rtruediv__(self, other: float, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __lt__(self, other: Self | float, /) -> Any: ...
    def __gt__(self, other: Self | float, /) -> Any: ...


T = TypeVar("T", bound=Real)


class Math(Protocol[T]):
    """The element-wise functions that activations are made of."""

    def maximum(self, a: T, b: T | float, /) -> T:
        """`b if a < b else a`, so a NaN in `a` is kept."""

    def minimum(self, a: T, b: T | float, /) -> T:
        """`b if a > b else a`, so a NaN in `a` is kept."""

    def where(self, condition: Any, a: T, b: T, /) -> T:
        """`a if condition else b`."""

    def abs(self, x: T, /) -> T:
        """The magnitude."""

    def exp(self, x: T, /) -> T:
        """The exponential, which overflows to infinity."""

    def expm1(self, x: T, /) -> T:
        """`exp(x) - 1`, accurate near zero too."""

    def tanh(self, x: T, /) -> T:
        """The hyperbolic tangent."""

    def erf(self, x: T, /) -> T:
        """The error function."""


class Formula(Protocol):
    """An activation in any arithmetic. One that takes no `alpha` never touches that argument."""

    def __call__(self, m: Math[T], x: T, alpha: T, /) -> T: ...


@dataclass(frozen=True, slots=True)
class Activation:
    """A formula, its gradients, and its default `alpha` if it takes one.

    `gradients` are those of `x` and of any `alpha`, as `elementwise.GRADIENTS` describes them.
    """

    apply: Formula
    gradients: tuple[Callable[..., Any], ...]
    default_alpha: float | None = None


def _relu(m: Math[T], x: T, _alpha: T) -> T:
    return m.maximum(x, 0.0)


def _relu_gradient(m: Any, dy: Any, y: Any) -> Any:
    return m.where(y > 0.0, dy, 0.0)


def _relu6(m: Math[T], x: T, _alpha: T) -> T:
    return m.minimum(m.maximum(x, 0.0), 6.0)


def _relu6_gradient(m: Any, dy: Any, y: Any) -> Any:
    return m.where(y < 6.0, _relu_gradient(m, dy, y), 0.0)


def _leaky_relu(m: Math[T], x: T, alpha: T) -> T:
    return m.where(x > 0.0, x, x * alpha)


_LEAKY_RELU_GRADIENTS = (
    lambda m, dy, x, alpha: m.where(x > 0.0, dy, dy * alpha),
    lambda m, dy, x: m.where(x > 0.0, 0.0, dy * x),
)


def _elu(m: Math[T], x: T, alpha: T) -> T:
    return m.where(x > 0.0, x, alpha * m.expm1(x))


_ELU_GRADIENTS = (
    lambda m, dy, x, alpha: m.where(x > 0.0, dy, dy * alpha * m.exp(x)),
    lambda m, dy, x: m.where(x > 0.0, 0.0, dy * m.expm1(x)),
)


def _sigmoid(m: Math[T], x: T, _alpha: T) -> T:
    return 1.0 / (1.0 + m.exp(-x))


def _tanh(m: Math[T], x: T, _alpha: T) -> T:
    return m.tanh(x)


def _silu(m: Math[T], x: T, _alpha: T) -> T:
    return x / (1.0 + m.exp(-x))


def _silu_gradient(m: Math[T], dy: T, x: T) -> T:
    gate = _sigmoid(m, x, x)
    return dy * gate * (1.0 + x * (1.0 - gate))


def _gelu(m: Math[T], x: T, _alpha: T) -> T:
    return x * (m.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _gelu_gradient(m: Math[T], dy: T, x: T) -> T:
    density = m.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * (m.erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)


def _hardswish(m: Math[T], x: T, _alpha: T) -> T:
    # Scaling the gate first keeps the largest finite inputs finite.
    return x * (m.minimum(m.maximum(x + 3.0, 0.0), 6.0) * (1 / 6))


def _hardswish_gradient(m: Any, dy: Any, x: Any) -> Any:
    return m.where(x > -3.0, m.where(x < 3.0, dy * (x * (1 / 3) + 0.5), dy), 0.0)


ACTIVATIONS: Mapping[str, Activation] = {
    "relu": Activation(_relu, (_relu_gradient,)),
    "relu6": Activation(_relu6, (_relu6_gradient,)),
    "leaky_relu": Activation(_leaky_relu, _LEAKY_RELU_GRADIENTS, default_alpha=0.01),
    "prelu": Activation(_leaky_relu, _LEAKY_RELU_GRADIENTS, default_alpha=0.25),
    "elu": Activation(_elu, _ELU_GRADIENTS, default_alpha=1.0),
    "sigmoid": Activation(_sigmoid, (lambda _m, dy, y: dy * y * (1.0 - y),)),
    "tanh": Activation(_tanh, (lambda _m, dy, y: dy * (1.0 - y * y),)),
    "silu": Activation(_silu, (_silu_gradient,)),
    "gelu": Activation(_gelu, (_gelu_gradient,)),
    "hardswish": Activation(_hardswish, (_hardswish_gradient,)),
}
