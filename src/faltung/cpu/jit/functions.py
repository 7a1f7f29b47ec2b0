"""Elementary functions for kernels, accurate to a few units in the last place.

LLVM turns a vector `exp` into one library call a lane, so these are polynomials of our own, each
fitted for its element type while generating.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Polynomial

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import INT32, Operand, Type, Value

_LN2 = math.log(2)
# ln 2 = high + low. `high` has so few bits that its product with an exponent is exact.
_LN2_HIGH = round(_LN2 * 2**9) / 2**9
# The series 2 * atanh(1/3) gives ln 2 to more digits than a double holds.
_LN2_LOW = (sum(2**129 // (n * 3**n) for n in range(1, 81, 2)) - int(_LN2_HIGH * 2**128)) / 2**128

# By element bits: the lowest degrees that keep the errors within about two units.
_EXP_DEGREE = {32: 5, 64: 10}
_LOG_TERMS = {32: 5, 64: 11}
_ERF_DEGREE = {32: 7, 64: 20}
# By element bits: from here on, erf rounds to one.
_ERF_LIMIT = {32: 4.0, 64: 6.0}
# From here on, tanh rounds to one even in float64.
_TANH_LIMIT = 20.0


class VectorMath:
    """The arithmetic that activations need, on a builder's float32 or float64 values.

    Every function passes NaN on. Results within a factor of two of the denormals may be zero.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def maximum(self, a: Value, b: Operand) -> Value:
        """The larger operand, or `a` if either is NaN."""
        return self._builder.maximum(a, b)

    def minimum(self, a: Value, b: Operand) -> Value:
        """The smaller operand, or `a` if either is NaN."""
        return self._builder.minimum(a, b)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        """Choose between two values, lane by lane."""
        return self._builder.where(condition, a, b)

    def abs(self, x: Value) -> Value:
        """The magnitude."""
        return abs(x)

    def is_nan(self, x: Value) -> Value:
        """Which lanes are NaN."""
        return x.ne(x)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        """`a * b + c`."""
        return self._builder.multiply_add(a, b, c)

    def round(self, x: Value) -> Value:
        """The nearest whole number, or the even one of two, for sizes below 2**22."""
        return self._builder.round(x)

    def sqrt(self, x: Value) -> Value:
        """The square root."""
        return x.sqrt()

    def log(self, x: Value) -> Value:
        """The natural logarithm, from `x = 2**n * m` and `log m = 2 atanh((m - 1) / (m + 1))`."""
        k, info, integer = self._builder, np.finfo(f"f{x.type.bits // 8}"), Type("i", x.type.bits)
        bits = x.bitcast(integer)
        n = (bits - k.constant(math.sqrt(0.5), x.type).bitcast(integer)) >> info.nmant
        m = (bits - (n << info.nmant)).bitcast(x.type)
        z = (m - 1.0) / (m + 1.0)
        series = [2 / (2 * i + 1) for i in range(_LOG_TERMS[x.type.bits])]
        result = k.multiply_add(n.to(INT32).to(x.type), _LN2, z * self._polynomial(series, z * z))
        special = k.where(x.eq(0.0), -math.inf, k.where(x < 0.0, math.nan, x))
        return k.where((x > 0.0) & (x < math.inf), result, special)

    def power(self, x: Value, exponent: Value) -> Value:
        """`x ** exponent`, with the error of `exp` at an argument that was rounded."""
        k, large = self._builder, 2.0 ** np.finfo(f"f{x.type.bits // 8}").nmant

        def is_whole(size: Value) -> Value:
            return (size >= large) | ((size + large) - large).eq(size)

        size = self.exp(exponent * self.log(abs(x)))
        size = k.where(exponent.eq(0.0) | abs(x).eq(1.0), 1.0, size)
        signed = k.where(is_whole(abs(exponent) * 0.5), size, -size)
        return k.where(x < 0.0, k.where(is_whole(abs(exponent)), signed, math.nan), size)

    def exp(self, x: Value) -> Value:
        """The exponential, which overflows to infinity."""
        half_power, r = self._reduce(x)
        doubled = [2 * c for c in (1.0, *_expm1_over_x(x.type.bits))]
        return half_power * self._polynomial(doubled, r)

    def expm1(self, x: Value) -> Value:
        """`exp(x) - 1`, accurate near zero too."""
        half_power, r = self._reduce(x)
        reduced = r * self._polynomial(_expm1_over_x(x.type.bits), r)
        return self._builder.multiply_add(half_power, reduced, half_power - 0.5) * 2.0

    def tanh(self, x: Value) -> Value:
        """The hyperbolic tangent."""
        rise = self.expm1(self.minimum(x, _TANH_LIMIT) * 2.0)
        return rise / (rise + 2.0)

    def erf(self, x: Value) -> Value:
        """The error function, as `-expm1(log(erfc(x)))`: one formula from zero to the tail."""
        size = self.minimum(abs(x), _ERF_LIMIT[x.type.bits])
        negative = self.expm1(size * self._polynomial(_log_erfc_over_x(x.type.bits), size))
        return self.where(x < 0.0, negative, -negative)

    def _reduce(self, x: Value) -> tuple[Value, Value]:
        """Split `x = n ln 2 + r` with `|r| <= ln 2 / 2`, and return `2 ** (n - 1)` and `r`.

        Half the power stays finite for the largest `n`, and is exactly zero for the smallest.
        """
        k, info = self._builder, np.finfo(f"f{x.type.bits // 8}")
        x = k.minimum(k.maximum(x, info.minexp * _LN2), (info.maxexp + 0.25) * _LN2)
        # Adding this rounds to a whole number, and leaves the biased `n - 1` in the lowest bits.
        shifter = 1.5 * 2.0**info.nmant - info.minexp
        shifted = k.multiply_add(x, 1 / _LN2, shifter)
        n = shifted - shifter
        r = k.multiply_add(n, -_LN2_LOW, k.multiply_add(n, -_LN2_HIGH, x))
        return (shifted.bitcast(Type("i", x.type.bits)) << info.nmant).bitcast(x.type), r

    def _polynomial(self, coefficients: Sequence[float], x: Value) -> Value:
        total = self._builder.constant(coefficients[-1], x.type)
        for coefficient in reversed(coefficients[:-1]):
            total = self._builder.multiply_add(total, x, coefficient)
        return total


@functools.cache
def _expm1_over_x(bits: int) -> list[float]:
    return _fit(lambda x: math.expm1(x) / x, lambda _: 1.0, -_LN2 / 2, _LN2 / 2, _EXP_DEGREE[bits])


@functools.cache
def _log_erfc_over_x(bits: int) -> list[float]:
    def function(x: float) -> float:
        return (math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))) / x

    def effect_on_erf(x: float) -> float:
        # The floor keeps the fit close in the tail too, so that erf reaches exactly one.
        return x * math.erfc(x) / math.erf(x) + math.sqrt(0.5**bits)

    return _fit(function, effect_on_erf, 0.0, _ERF_LIMIT[bits], _ERF_DEGREE[bits])


def _fit(
    function: Callable[[float], float],
    weight: Callable[[float], float],
    low: float,
    high: float,
    degree: int,
) -> list[float]:
    """The coefficients, constant first, of the polynomial with the least weighted squared error.

    Projecting on orthogonal polynomials needs no LAPACK, whose last bits may vary between runs.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0.5, 255.5, 256) * np.pi / 256)
    wanted = np.array([function(point) for point in x])
    weights = np.array([weight(point) for point in x]) ** 2

    def project(values: np.typing.ArrayLike, onto: Polynomial) -> Polynomial:
        samples = np.asarray(onto(x), np.float64)
        share = math.fsum(weights * samples * values) / math.fsum(weights * samples**2)
        return Polynomial(np.multiply(onto.coef, share))

    basis = [Polynomial([1.0])]
    while len(basis) <= degree:
        following = basis[-1] * Polynomial([0.0, 1.0])
        for earlier in basis[-2:]:
            following -= project(following(x), earlier)
        basis.append(following)
    fitted = Polynomial([0.0])
    # The second round removes what rounding left behind in the first.
    for polynomial in basis * 2:
        fitted += project(wanted - fitted(x), polynomial)
    return [float(coefficient) for coefficient in fitted.coef]
