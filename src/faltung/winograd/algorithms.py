"""F(m, r): m outputs of a cross-correlation with r taps, from m + r - 1 products."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import hypot, sqrt
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from faltung.winograd.matrices import Matrices, direct, toom_cook
from faltung.winograd.points import Point, Points, default_points, parse_points
from faltung.winograd.program import Program


@dataclass(frozen=True)
class Algorithm:
    """The programs of F(m, r), with y = output(weight(g) * input(d)). Made by `algorithm`.

    Without points it is plain summation. The programs are scaled to be short, so they go with
    one another and with `matrices`, but not always with the matrices from `transforms`.
    """

    m: int
    r: int
    points: Points

    @property
    def size(self) -> int:
        """The number of inputs in a tile, which is also the number of products."""
        return self.m + self.r - 1

    @cached_property
    def matrices(self) -> Matrices:
        """The exact matrices that the three programs apply."""
        return self._unscaled.scale_output_columns(self._output_scales())

    @cached_property
    def energy_gain(self) -> float:
        """The energy of all products over that of one output, for independent data."""
        rows = zip(self.matrices.input, self.matrices.weight, strict=True)
        total = sum(sum(b * b for b in left) * sum(g * g for g in right) for left, right in rows)
        return float(total / self.r)

    @cached_property
    def input(self) -> Program:
        """Maps `size` inputs to `size` factors."""
        return Program.from_matrix(self.matrices.input)

    @cached_property
    def weight(self) -> Program:
        """Maps r taps to `size` factors."""
        return Program.from_matrix(self.matrices.weight)

    @cached_property
    def output(self) -> Program:
        """Maps `size` products, or their sums over channels, to m outputs."""
        return Program.from_matrix(self.matrices.output)

    @cached_property
    def error_growth(self) -> float:
        """See the function `error_growth`."""
        # On unit-variance data, product i has the standard deviation |G[i]| |BT[i]|. Its sum
        # over channels has a rounding error in proportion, independent of the other products',
        # and AT adds those errors up. Direct summation adds r errors of size 1.
        output, weight, data = self._unscaled
        spread = [hypot(*g) * hypot(*b) for g, b in zip(weight, data, strict=True)]
        worst = max(
            sum((float(a) * s) ** 2 for a, s in zip(row, spread, strict=True)) for row in output
        )
        return sqrt(worst / self.r)

    @cached_property
    def _unscaled(self) -> Matrices:
        return toom_cook(self.m, self.r, self.points) if self.points else direct(self.m, self.r)

    def _output_scales(self) -> list[Fraction]:
        """Column scales that put a 1, which saves a multiply, in as many rows of AT as they can.

        The point 1 serves every row, 0 the first and infinity the last. Any other point can be
        scaled to serve one row; p and -p are scaled alike, so that they still share their terms.
        """
        scales = [Fraction(1)] * self.size
        if 1 not in self.points:
            rows = range(1 if 0 in self.points else 0, self.m - 1)
            leaders = [p for p in self.points if p > 0 or -p not in self.points]
            for row, leader in zip(rows, leaders, strict=False):
                for column, point in enumerate(self.points):
                    if abs(point) == abs(leader):
                        scales[column] = leader**-row
        return scales


_shared_algorithm = cache(Algorithm)


def algorithm(m: int, r: int, points: Iterable[Point] | None = None) -> Algorithm:
    """F(m, r), with the arguments of `transforms`. Equal arguments give the same object."""
    m, r = _positive("m", m), _positive("r", r)
    if points is not None:
        return _shared_algorithm(m, r, parse_points(points, m + r - 2))
    return _shared_algorithm(m, r, () if 1 in (m, r) else default_points(m + r - 1))


def transforms(
    m: int, r: int, points: Iterable[Point] | None = None
) -> tuple[NDArray[np.object_], NDArray[np.object_], NDArray[np.object_]]:
    """The matrices AT, G and BT of F(m, r), as new arrays of `Fraction`.

    For r taps g and m + r - 1 inputs d, `AT @ ((G @ g) * (BT @ d))` is the cross-correlation
    `y[i] = sum(g[k] * d[i + k] for k in range(r))`.

    `points` are m + r - 2 distinct finite numbers, or strings such as "2/3"; infinity is implied
    as the last. The default is `default_points`, or plain summation when m or r is 1.
    """
    output, weight, data = algorithm(m, r, points)._unscaled
    return np.array(output, object), np.array(weight, object), np.array(data, object)


def error_growth(m: int, r: int, points: Iterable[Point] | None = None) -> float:
    """The RMS rounding error of F(m, r)'s worst output, over that of direct summation.

    This holds for independent data of equal variance, summed over many channels, against a direct
    sum that adds up each tap's channels separately. The factors of two axes multiply.
    """
    return algorithm(m, r, points).error_growth


def _positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)
