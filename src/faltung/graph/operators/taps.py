"""The filters of resizing and of padding that repeats pixels, along one axis."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.fields import Reach
from faltung.graph.primitives import Taps
from faltung.workload import ShapeError

# 1 GiB of indices and weights.
_MOST_TAPS = 2**26
# In pixels. A filter that drifts by less counts as periodic, which keeps tiles within 1e-4.
_DRIFT = 2e-5


class Method(NamedTuple):
    """The attributes of Resize that are the same for all axes."""

    mode: str
    transform: str
    rounding: str
    cubic_a: float
    antialias: bool
    exclude_outside: bool


class Stretch(NamedTuple):
    """One axis of a Resize. Without a `scale`, it is exactly `output / size`."""

    size: int
    output: int
    scale: float | None
    start: float
    end: float


def _check_length(outputs: int, taps: int = 1) -> None:
    if outputs * taps > _MOST_TAPS:
        raise ShapeError(f"an axis of {outputs:,} outputs with {taps:,} taps each is too large")


def _picking(indices: Array) -> Taps:
    return Taps(indices.astype(np.int64)[:, None], np.ones((len(indices), 1)))


@functools.lru_cache(256)
def padding_taps(size: int, before: int = 0, after: int = 0, mode: Any = "edge") -> Taps:
    """Copies an axis, with pixels around it as one of `np.pad`'s modes repeats them."""
    _check_length(before + size + after)
    taps = _picking(np.pad(np.arange(size), (before, after), mode))
    return taps if mode == "wrap" else taps._replace(reach=Reach.shift(-before), periodic=True)


def _pattern(stretch: Stretch, x: Array, first: Array, last: Array) -> tuple[Reach | None, bool]:
    """The reach of outputs that lie at `x` and read from `first` to `last`, and if it is exact."""
    if not len(x):
        return None, False
    nominal = 1 / Fraction(stretch.scale or Fraction(stretch.output, stretch.size))
    slope = Fraction(float(x[-1] - x[0])) / max(len(x) - 1, 1)
    for stride in nominal.limit_denominator(64), slope.limit_denominator(4):
        period = stride.denominator
        if stride > 0 and 2 * period <= len(x):
            periods, phases = np.divmod(np.arange(len(x)), period)
            if np.abs(x - x[phases] - periods * stride.numerator).max() < _DRIFT:
                reads = map(range, first[:period].tolist(), (last[:period] + 1).tolist())
                return Reach.enclosing(reads, stride), True
    stride = nominal.limit_denominator(4) if nominal > 1 else 1 / (1 / nominal).limit_denominator(4)
    if stride.denominator > len(x):
        stride = Fraction(math.ceil(stride * len(x)), len(x))
    reads = map(range, first.tolist(), (last + 1).tolist())
    return Reach.enclosing(reads, stride), stretch.size == 1 or len(x) == 1


def _coordinates(method: Method, stretch: Stretch) -> Array:
    """Where in the input each output lies."""
    size, output, scale, start, end = stretch
    transform = method.transform
    # A float32 scale such as 1/3 picks the pixels that were meant only in float32 arithmetic.
    narrow = method.mode == "nearest" and scale is not None
    o: Array = np.arange(output, dtype=np.float32 if narrow else np.float64)

    def unscaled(x: Array) -> Array:
        return np.asarray(x * size / output if scale is None else x / scale)

    if transform == "asymmetric":
        return unscaled(o)
    if transform == "tf_half_pixel_for_nn":
        return unscaled(o + 0.5)
    if transform == "align_corners":
        return np.asarray(o * (size - 1) / max(output - 1, 1))
    if transform == "tf_crop_and_resize":
        along = o * (size - 1) / (output - 1) if output > 1 else o + (size - 1) / 2
        return np.asarray(start * (size - 1) + along * (end - start))
    if transform == "pytorch_half_pixel" and output == 1:
        return o
    centres = unscaled(o + 0.5) - 0.5
    if transform == "half_pixel_symmetric" and scale is not None:
        return centres + (size - output / scale) / 2
    return centres


def _nearest(x: Array, rounding: str) -> Array:
    if rounding == "round_prefer_floor":
        return np.asarray(np.ceil(x - 0.5))
    if rounding == "round_prefer_ceil":
        return np.asarray(np.floor(x + 0.5))
    return np.asarray(np.floor(x) if rounding == "floor" else np.ceil(x))


def _cubic(d: Array, a: float) -> Array:
    """Keys' cubic convolution kernel at distances `d`."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _interpolating(method: Method, stretch: Stretch, x: Array) -> Taps:
    size, cubic = stretch.size, method.mode == "cubic"
    shrink = min(stretch.scale or stretch.output / size, 1) if method.antialias else 1
    radius = math.ceil((1 + cubic) / shrink)
    _check_length(len(x), 2 * radius)
    indices = np.floor(x).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    distances = np.abs(indices - x[:, None]) * shrink
    weights = _cubic(distances, method.cubic_a) if cubic else np.maximum(1 - distances, 0)
    read = np.abs(weights) > 1e-9  # Rounding leaves less than that on taps that should be zero.
    ends = indices[:, 0] + read.argmax(1), indices[:, -1] - read[:, ::-1].argmax(1)
    pattern = _pattern(stretch, x, *ends)
    if method.exclude_outside:
        weights[(indices < 0) | (indices >= size)] = 0
    totals = weights.sum(1, keepdims=True)
    return Taps(indices.clip(0, size - 1), weights / np.where(totals == 0, 1, totals), *pattern)


@functools.lru_cache(256)
def resizing_taps(method: Method, stretch: Stretch) -> tuple[Taps, tuple[int, int]]:
    """The filter, and how many outputs before and after it a crop puts outside the input."""
    _check_length(stretch.output)
    x, before = _coordinates(method, stretch), 0
    if method.transform == "tf_crop_and_resize":
        inside = (x >= 0) & (x <= stretch.size - 1)
        x, before = x[inside], int(inside.argmax())
    if method.mode == "nearest":
        picked = _nearest(x, method.rounding).astype(np.int64)
        reach, periodic = _pattern(stretch, picked, picked, picked)
        taps = _picking(picked.clip(0, stretch.size - 1))._replace(reach=reach, periodic=periodic)
    else:
        taps = _interpolating(method, stretch, x)
    return taps, (before, stretch.output - before - len(x))
