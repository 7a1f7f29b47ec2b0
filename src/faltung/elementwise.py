"""Element-wise functions, and straight-line programs of them, over any back end's arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from faltung.activations import ACTIVATIONS, Activation, Math, T

Formula = Callable[..., Any]


def _activation(activation: Activation) -> Formula:
    if activation.default_alpha is None:
        return lambda m, x: activation.apply(m, x, x)
    return activation.apply


def _either_nan(m: Math[Any], a: Any, b: Any, result: Any) -> Any:
    """`result`, which is NaN if `a` is, made NaN if `b` is too."""
    return m.where(m.is_nan(b), b, result)


# Each takes the arithmetic, then its operands. An activation's `alpha` is its second operand.
FUNCTIONS: Mapping[str, Formula] = {
    "add": lambda _m, a, b: a + b,
    "subtract": lambda _m, a, b: a - b,
    "multiply": lambda _m, a, b: a * b,
    "divide": lambda _m, a, b: a / b,
    "affine": lambda m, x, scale, shift: m.multiply_add(x, scale, shift),
    "maximum": lambda m, a, b: _either_nan(m, a, b, m.maximum(a, b)),
    "minimum": lambda m, a, b: _either_nan(m, a, b, m.minimum(a, b)),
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
