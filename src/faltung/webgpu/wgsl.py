"""WGSL's `vec4f` as an operand of `elementwise.Program` and `winograd.Program`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

# A WGSL compiler may assume that no value is NaN, so comparisons look at the bits. The built-in
# tanh overflows on some drivers, pow takes no negative base, and there is no erf or expm1.
LIBRARY = """
fn magnitude_bits(x: vec4f) -> vec4u { return bitcast<vec4u>(x) & vec4u(0x7fffffffu); }
fn is_nan(x: vec4f) -> vec4<bool> { return magnitude_bits(x) > vec4u(0x7f800000u); }
fn less(a: vec4f, b: vec4f) -> vec4<bool> { return (a < b) & !is_nan(a) & !is_nan(b); }
fn with_sign(x: vec4f, other: vec4f) -> vec4f {
  return bitcast<vec4f>(magnitude_bits(x) | (bitcast<vec4u>(other) & vec4u(0x80000000u)));
}
fn exponential(x: vec4f) -> vec4f { return select(exp(x), x, is_nan(x)); }
fn expm1(x: vec4f) -> vec4f {
  let tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x * (1.0 / 40320))));
  let series = x + x * x * (0.5 + x * (1.0 / 6 + x * tail));
  return select(exponential(x) - 1.0, series, less(abs(x), vec4f(0.5)));
}
fn hyperbolic_tangent(x: vec4f) -> vec4f {
  let t = expm1(-2.0 * abs(x));
  return with_sign(t / (t + 2.0), x);
}
fn erf(x: vec4f) -> vec4f {
  // Taylor's series near zero, and otherwise formula 7.1.26 of Abramowitz and Stegun.
  let s = x * x;
  let tail = -1.0 / 42 + s * (1.0 / 216 + s * (-1.0 / 1320));
  let series = 1.1283791671 * x * (1.0 + s * (-1.0 / 3 + s * (0.1 + s * tail)));
  let t = 1.0 / (1.0 + 0.3275911 * abs(x));
  let inner = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
  let rest = t * (0.254829592 + t * (-0.284496736 + t * inner)) * exponential(-s);
  return select(with_sign(1.0 - rest, x), series, less(s, vec4f(0.25)));
}
fn power(x: vec4f, y: vec4f) -> vec4f {
  let zero = vec4f();
  let size = exp2(y * log2(abs(x)));
  let signed_size = select(size, with_sign(size, x), fract(y * 0.5) == vec4f(0.5));
  let invalid = (less(x, zero) & (floor(y) != y)) | is_nan(x) | is_nan(y);
  let one = (magnitude_bits(y) == vec4u()) | (bitcast<vec4u>(x) == vec4u(0x3f800000u));
  let nan = bitcast<vec4f>(bitcast<vec4u>(x) | vec4u(0x7fc00000u));
  return select(select(signed_size, nan, invalid), vec4f(1.0), one);
}
"""


def _operator(template: str) -> Callable[[Value, Value | float], Value]:
    return lambda a, b: a.block.let(template, a, b)


@dataclass(frozen=True, slots=True)
class Value:
    """Four floats, or the four results of a comparison, under a name in a block."""

    block: Block
    name: str

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{1} / {0}")
    __lt__, __gt__ = _operator("less({}, {})"), _operator("less({1}, {0})")

    def __neg__(self) -> Value:
        return self.block.let("-{}", self)

    def __str__(self) -> str:
        return self.name


def _function(template: str) -> Callable[..., Value]:
    return lambda block, *operands: block.let(template, *operands)


class Block:
    """Straight-line statements, and the `activations.Math` that appends to them."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def let(self, template: str, *operands: Value | float) -> Value:
        """Name an expression, with `{}` for each operand."""
        texts = [x.name if isinstance(x, Value) else f"vec4f({float(x)!r})" for x in operands]
        value = Value(self, f"v{len(self._lines)}")
        self._lines.append(f"let {value} = {template.format(*texts)};")
        return value

    def __str__(self) -> str:
        return "\n".join(self._lines)

    maximum = _function("select({0}, {1}, less({0}, {1}))")
    minimum = _function("select({0}, {1}, less({1}, {0}))")
    where = _function("select({2}, {1}, {0})")
    multiply_add = _function("fma({}, {}, {})")
    power = _function("power({}, {})")
    is_nan = _function("is_nan({})")
    abs = _function("abs({})")
    round = _function("round({})")
    sqrt = _function("sqrt({})")
    log = _function("log({})")
    exp = _function("exponential({})")
    expm1 = _function("expm1({})")
    tanh = _function("hyperbolic_tangent({})")
    erf = _function("erf({})")
