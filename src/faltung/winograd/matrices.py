"""The three matrices of F(m, r), by the Toom-Cook construction.

Two polynomials can be multiplied by evaluating both at some points, multiplying the values and
interpolating. Cross-correlation is the transpose of that product, y = AT @ ((G @ g) * (BT @ d)):
G evaluates the kernel, AT is a transposed evaluation and BT a transposed interpolation.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from math import prod
from typing import NamedTuple

from faltung.winograd.points import Points

Row = tuple[Fraction, ...]
Matrix = tuple[Row, ...]

_ZERO, _ONE = Fraction(0), Fraction(1)


class Matrices(NamedTuple):
    """AT (m x size), G (size x r) and BT (size x size)."""

    output: Matrix
    weight: Matrix
    input: Matrix

    def scale_output_columns(self, scales: Sequence[Fraction]) -> "Matrices":
        """The same algorithm with each column of AT multiplied by its scale, which G undoes."""
        return self._replace(
            output=tuple(
                tuple(x * scale for x, scale in zip(row, scales, strict=True))
                for row in self.output
            ),
            weight=_divide_rows(self.weight, scales),
        )


def direct(m: int, r: int) -> Matrices:
    """Plain summation, which already has the fewest products when m or r is 1."""
    size = m + r - 1
    return Matrices(
        output=_identity(m) if r == 1 else ((_ONE,) * r,),
        weight=((_ONE,),) * m if r == 1 else _identity(r),
        input=_identity(size),
    )


def toom_cook(m: int, r: int, points: Points) -> Matrices:
    """F(m, r) on the m + r - 2 distinct `points`, followed by infinity."""
    numerators, denominators = _lagrange_basis(points)
    return Matrices(
        output=tuple(zip(*_evaluation(points, m), strict=True)),
        weight=_divide_rows(_evaluation(points, r), denominators),
        input=numerators,
    )


def _evaluation(points: Points, terms: int) -> Matrix:
    """Maps a polynomial's coefficients to its values. At infinity that is the leading one."""
    at_infinity = (_ZERO,) * (terms - 1) + (_ONE,)
    return (*(tuple(p**k for k in range(terms)) for p in points), at_infinity)


@cache
def _lagrange_basis(points: Points) -> tuple[Matrix, Row]:
    """For each point, the monic polynomial that is zero at all other points, and its value there.

    A leading coefficient of 1 lets every row of BT start without a multiply.
    """
    numerators, denominators = [], []
    for point in points:
        others = [p for p in points if p is not point]
        numerators.append((*_polynomial(others), _ZERO))
        denominators.append(prod((point - p for p in others), start=_ONE))
    return (*numerators, _polynomial(points)), (*denominators, _ONE)


def _polynomial(roots: Sequence[Fraction]) -> Row:
    """The monic polynomial with these roots, constant term first."""
    # Multiplying out (denominator * x - numerator) in integers is much quicker than in fractions.
    terms = [1]
    for root in roots:
        top, bottom = root.as_integer_ratio()
        terms = [bottom * a - top * b for a, b in zip([0, *terms], [*terms, 0], strict=True)]
    return tuple(Fraction(term, terms[-1]) for term in terms)


def _divide_rows(matrix: Matrix, divisors: Sequence[Fraction]) -> Matrix:
    return tuple(tuple(x / d for x in row) for row, d in zip(matrix, divisors, strict=True))


def _identity(size: int) -> Matrix:
    return tuple(tuple(_ONE if i == j else _ZERO for j in range(size)) for i in range(size))
