"""Winograd in integers, exact modulo a power of two.

The rows of the input and weight transforms are scaled to coprime integers, and the output
transform to integers too, so that it gives `scale` times the answer. Sums may wrap. The odd part
of the scale is undone by its modular inverse and the rest by a shift, which costs range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from faltung.winograd.algorithms import transforms
from faltung.winograd.program import Program

# With 1/2 and -2, where 2 and -2 would be cheaper, the scale has one factor of two and not three.
_POINTS = (0, 1, -1, Fraction(1, 2), -2)
LARGEST_SIZE = len(_POINTS) + 1


@dataclass(frozen=True)
class IntegerAlgorithm:
    """F(m, r) with whole coefficients. The gains are how much a transform can enlarge values."""

    input: Program
    weight: Program
    output: Program
    scale: int
    input_gain: int
    weight_gain: int


def _to_integers(values: Sequence[Fraction]) -> Fraction:
    """The factor that makes numbers coprime integers."""
    common = math.lcm(*(value.denominator for value in values))
    return Fraction(common, math.gcd(*(int(value * common) for value in values)))


@functools.cache
def integer_algorithm(m: int, r: int) -> IntegerAlgorithm:
    """F(m, r), of at most `LARGEST_SIZE` products."""
    AT, G, BT = transforms(m, r, None if 1 in (m, r) else _POINTS[: m + r - 2])
    for product in range(m + r - 1):
        for matrix in G, BT:
            factor = _to_integers(matrix[product])
            matrix[product] *= factor
            AT[:, product] /= factor
    scale = math.lcm(*(value.denominator for value in AT.ravel().tolist()))
    data, weight, output = (
        Program.from_matrix(M.tolist(), whole=True) for M in (BT, G, AT * scale)
    )
    gains = (int(abs(matrix).sum(axis=1).max()) for matrix in (BT, G))
    return IntegerAlgorithm(data, weight, output, scale, *gains)
