"""Interpolation points. A tile of `size` inputs takes `size - 1` finite ones, and infinity."""

from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from numbers import Real

Point = int | float | str | Fraction
Points = tuple[Fraction, ...]

# From a search of simple fractions for the least error growth, checked for sizes 4 to 8 by
# simulating float32 tiles summed over 64 channels. Points come in pairs, p and -p, which share
# their even and odd terms; where scores were close, fractions that are exact in binary won.
_BY_SIZE = {
    1: "",
    2: "0",
    3: "0 1",
    4: "0 1 -1",
    # Odd sizes leave out 0 to keep the pairs whole. That costs 2 operations, and the 2-D error
    # is 0.3 (size 5) and 0.4 (size 7) of that with the usual 0, 1, -1, 2, -2, 1/2.
    5: "7/16 -7/16 5/4 -5/4",
    # A quarter of the 2-D error of 0, 1, -1, 2, -2, in as many operations.
    6: "0 2/3 -2/3 3/2 -3/2",
    7: "1/4 -1/4 7/8 -7/8 7/4 -7/4",
    # Other points lowered the worst output's error by 5% at most, and raised the average error.
    8: "0 1 -1 2 -2 1/2 -1/2",
    9: "1/4 -1/4 3/4 -3/4 1 -1 5/2 -5/2",
    10: "0 1/2 -1/2 3/4 -3/4 5/4 -5/4 5/2 -5/2",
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
