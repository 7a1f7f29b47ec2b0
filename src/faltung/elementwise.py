"""Element-wise functions, and straight-line programs of them, over any back end's arithmetic."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from faltung.activations import ACTIVATIONS, Activation, Math, T

Formula = Callable[..., Any]


def _activation(activation: Activation) -> Formula:
    if activation.default_alpha is None:
        return lambda m, x: activation.apply(m, x, x)
    return activation.apply


def _either_nan(m: Any, b: Any, result: Any) -> Any:
    """An extreme that keeps a NaN in its first operand, made to keep one in `b` too."""
    return m.where(m.is_nan(b), b, result)


def _if_equal(m: Any, a: Any, b: Any, value: Any) -> Any:
    """`value`, or 0 where `a` is less or greater than `b`."""
    return m.where(a < b, 0.0, m.where(a > b, 0.0, value))


def _if_greater(m: Any, a: Any, b: Any, value: Any) -> Any:
    """`value` where `a` is greater, and half of it for a tie, as in PyTorch."""
    return m.where(a > b, value, m.where(a < b, 0.0, value * 0.5))


def _power_gradient(m: Any, dy: Any, x: Any, exponent: Any) -> Any:
    return m.where(m.abs(exponent) > 0.0, dy * exponent * m.power(x, exponent - 1.0), 0.0)


# Each takes the arithmetic, then its operands. An activation's `alpha` is its second operand.
_FORMULAS: Mapping[str, Formula] = {
    "if_equal": _if_equal,
    "add": lambda _m, a, b: a + b,
    "subtract": lambda _m, a, b: a - b,
    "multiply": lambda _m, a, b: a * b,
    "divide": lambda _m, a, b: a / b,
    "affine": lambda m, x, scale, shift: m.multiply_add(x, scale, shift),
    "maximum": lambda m, a, b: _either_nan(m, b, m.maximum(a, b)),
    "minimum": lambda m, a, b: _either_nan(m, b, m.minimum(a, b)),
    "clip": lambda m, x, low, high: m.minimum(m.maximum(x, low), high),
    # Rounds to even before the zero point is added, as ONNX does. NaN becomes the lowest value.
    "quantize": lambda m, x, zero_point, low, high: (
        m.round(m.minimum(m.maximum(low, x), high)) + zero_point
    ),
    "power": lambda m, x, exponent: m.power(x, exponent),
    "negative": lambda _m, x: -x,
    "abs": lambda m, x: m.abs(x),
    "reciprocal": lambda _m, x: 1.0 / x,
    "sqrt": lambda m, x: m.sqrt(x),
    "exp": lambda m, x: m.exp(x),
    "log": lambda m, x: m.log(x),
    "erf": lambda m, x: m.erf(x),
    **{name: _activation(activation) for name, activation in ACTIVATIONS.items()},
}

# The gradient of each operand, or None if it is `dy` itself. After the arithmetic, each takes what
# it names: `dy`, the result `y`, or operands of the formula. The forward pass stores only those, so
# a gradient that can do with `y` leaves an activation fused into its convolution.
GRADIENTS: Mapping[str, Sequence[Formula | None]] = {
    "add": (None, None),
    "subtract": (None, lambda _m, dy: -dy),
    "multiply": (lambda _m, dy, b: dy * b, lambda _m, dy, a: dy * a),
    "divide": (lambda _m, dy, b: dy / b, lambda _m, dy, y, b: -dy * y / b),
    "affine": (lambda _m, dy, scale: dy * scale, lambda _m, dy, x: dy * x, None),
    "maximum": (
        lambda m, dy, a, b: _if_greater(m, a, b, dy),
        lambda m, dy, a, b: _if_greater(m, b, a, dy),
    ),
    "minimum": (
        lambda m, dy, a, b: _if_greater(m, b, a, dy),
        lambda m, dy, a, b: _if_greater(m, a, b, dy),
    ),
    "clip": (
        lambda m, dy, y, low, high: m.where(y < high, m.where(y > low, dy, 0.0), 0.0),
        lambda m, dy, y, low, high: m.where(y < high, m.where(y > low, 0.0, dy), 0.0),
        lambda m, dy, y, high: m.where(y < high, 0.0, dy),
    ),
    "if_equal": (
        *[lambda _m, dy: dy * 0.0] * 2,
        lambda m, dy, a, b: _if_equal(m, a, b, dy),
    ),
    "power": (
        _power_gradient,
        lambda m, dy, x, y: m.where(m.abs(x) > 0.0, dy * y * m.log(x), 0.0),
    ),
    "negative": (lambda _m, dy: -dy,),
    "abs": (lambda m, dy, x: m.where(x > 0.0, dy, m.where(x < 0.0, -dy, 0.0)),),
    "reciprocal": (lambda _m, dy, y: -dy * y * y,),
    "sqrt": (lambda _m, dy, y: dy * 0.5 / y,),
    "exp": (lambda _m, dy, y: dy * y,),
    "log": (lambda _m, dy, x: dy / x,),
    "erf": (lambda m, dy, x: dy * m.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    **{name: activation.gradients for name, activation in ACTIVATIONS.items()},
}


def gradient_function(name: str, operand: int) -> str:
    """The name in `FUNCTIONS` of one of the `GRADIENTS`."""
    return f"{name}_gradient{operand}"


FUNCTIONS: Mapping[str, Formula] = {
    **_FORMULAS,
    **{
        gradient_function(name, operand): formula
        for name, formulas in GRADIENTS.items()
        for operand, formula in enumerate(formulas)
        if formula is not None
    },
}


@functools.cache
def operand_names(name: str) -> tuple[str, ...]:
    """What one of the `FUNCTIONS` calls its operands."""
    return tuple(inspect.signature(FUNCTIONS[name]).parameters)[1:]


@dataclass(frozen=True, slots=True)
class Program:
    """Calls of `FUNCTIONS`. Values are numbered: first the inputs, then each call's result.

    The program's result is its last value, or with no calls, its first input.
    """

    calls: tuple[tuple[str, tuple[int, ...]], ...] = ()

    def __call__(self, m: Math[T], inputs: Sequence[T]) -> T:
        """Run or emit the program."""
        values = list(inputs)
        for name, operands in self.calls:
            values.append(FUNCTIONS[name](m, *(values[i] for i in operands)))
        return values[-1 if self.calls else 0]

    def __str__(self) -> str:
        return ", ".join(name for name, _ in self.calls)
