"""Interpolation points. A tile of `size` inputs takes `size - 1` finite ones, and infinity."""

from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from numbers import Real

Point = int | float | str | Fraction
Points = tuple[Fraction, ...]

_BY_SIZE = {
    1: "",
    2: "0",
    3: "0 1",
    4: "0 1 -1",
    5: "0 1 -1 2",
    6: "0 2/3 -2/3 3/2 -3/2",
    7: "0 1 -1 2 -2 1/2",
    8: "0 1 -1 2 -2 1/2 -1/2",
    9: "0 1 -1 2 -2 1/2 -1/2 4",
    10: "0 1 -1 2 -2 1/2 -1/2 4 -4",
}


@cache
def default_points(size: int) -> Points:
    """The finite points for tiles of `size` inputs, chosen for float32 accuracy up to size 10."""
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    points = [Fraction(text) for text in _BY_SIZE[min(size, max(_BY_SIZE))].split()]
    # Larger tiles are of use only in exact arithmetic, where any distinct points serve.
    whole = 1
    while len(points) < size - 1:
        points += [Fraction(p) for p in (whole, -whole) if p not in points]
        whole += 1
    return tuple(points[: size - 1])


def parse_points(points: Iterable[Point], count: int) -> Points:
    """Exactly `count` distinct fractions. A float means the decimal it prints as: 0.1 is 1/10."""
    if isinstance(points, str | bytes) or not isinstance(points, Iterable):
        raise TypeError(f"points must be a sequence of numbers, not {type(points).__name__}")
    parsed = tuple(_parse_point(point) for point in points)
    if len(parsed) != count:
        raise ValueError(
            f"expected m + r - 2 = {count} points (infinity is implied), but got {len(parsed)}"
        )
    if len(set(parsed)) != count:
        raise ValueError(f"points must be distinct, but got {', '.join(map(str, parsed))}")
    return parsed


def _parse_point(point: object) -> Fraction:
    if isinstance(point, bool) or not isinstance(point, Real | str):
        raise TypeError(f"a point must be a real number or a string such as '2/3', not {point!r}")
    try:
        # Going through text also keeps NumPy's wrapping integers out of the fraction.
        return Fraction(str(point))
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"a point must be a finite number (infinity is implied), not {point!r}"
        ) from None
