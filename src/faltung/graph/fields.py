"""Receptive fields along one axis of an image, which each primitive's `follow` carries on."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from faltung.workload import Axis

# Strides that share no factors multiply their periods. Past this one, a field counts as global.
_LONGEST_PERIOD = 4096


class Reach(NamedTuple):
    """The inputs that each position of an endless axis reads, padding included.

    Position `p` reads `phases[p]`, and each later period lies `step` inputs further on.
    """

    step: int = 1
    phases: tuple[range, ...] = (range(1),)

    @staticmethod
    def shift(start: int, step: int = 1) -> Reach:
        """Position `p` is input `start + p * step`."""
        return Reach(step, (range(start, start + 1),))

    @staticmethod
    def window(axis: Axis) -> Reach:
        """That of a convolution or a pooling."""
        return Reach(axis.stride, (range(*axis.window(0, 1), axis.dilation),))

    @staticmethod
    def transposed(axis: Axis) -> Reach | None:
        """For each of a window's inputs, the outputs that read it."""
        if axis.stride > _LONGEST_PERIOD:
            return None
        gap = axis.dilation // math.gcd(axis.dilation, axis.stride)
        phases = [range(0)] * axis.stride
        for tap in range(axis.kernel):
            periods, phase = divmod(tap * axis.dilation - axis.before, axis.stride)
            phases[phase] = range(
                -periods, phases[phase].stop if phases[phase] else 1 - periods, gap
            )
        return Reach(1, tuple(phases))

    @staticmethod
    def enclosing(reads: Iterable[range], stride: Fraction) -> Reach:
        """The narrowest reach of this stride that holds what some first positions read."""
        phases = [range(0)] * stride.denominator
        for position, read in enumerate(reads):
            periods, phase = divmod(position, stride.denominator)
            phases[phase] = _hull((phases[phase], _moved(read, -periods * stride.numerator)))
        return Reach(stride.numerator, tuple(phases))

    @property
    def stride(self) -> Fraction:
        """Inputs for each position."""
        return Fraction(self.step, len(self.phases))

    def at(self, position: int) -> range:
        """What one position reads."""
        periods, phase = divmod(position, len(self.phases))
        return _moved(self.phases[phase], periods * self.step)

    def between(self, start: int, stop: int) -> tuple[int, int]:
        """Bounds on the positions: all between them read only inputs from `start` to `stop`."""
        period, step = len(self.phases), abs(self.step)
        rooms = [(p, r[0] - start, stop - 1 - r[-1]) for p, r in enumerate(self.phases) if r]
        if self.step < 0:
            rooms = [(p, after, before) for p, before, after in rooms]
        return (
            max((p - (before // step + 1) * period + 1 for p, before, _ in rooms), default=0),
            min((p + (after // step + 1) * period for p, _, after in rooms), default=0),
        )


def _moved(read: range, by: int) -> range:
    return range(read.start + by, read.stop + by, read.step)


def _hull(reads: Iterable[range]) -> range:
    some = [read for read in reads if read]
    return range(min(r[0] for r in some), max(r[-1] for r in some) + 1) if some else range(0)


def _shortest(step: int, phases: Sequence[range]) -> Reach:
    """The reach with its least period."""
    common = math.gcd(step, len(phases))
    for repeats in range(common, 1, -1):
        if common % repeats == 0:
            short = Reach(step // repeats, tuple(phases[: len(phases) // repeats]))
            if all(short.at(p) == read for p, read in enumerate(phases)):
                return short
    return Reach(step, tuple(phases))


@functools.lru_cache(1024)
def _composed(first: Reach, second: Reach) -> Reach | None:
    """The image's pixels that `second` reads, where `first` says so for its inputs."""
    period = len(first.phases)
    common = math.gcd(period, second.step)
    if (count := len(second.phases) * period // common) > _LONGEST_PERIOD:
        return None
    # The extremes lie within a period of either end, however long the kernel is.
    ends = ((*read[:period], *read[-period:]) for read in map(second.at, range(count)))
    phases = [_hull(map(first.at, positions)) for positions in ends]
    return _shortest(first.step * second.step // common, phases)


def _joined(a: Reach, b: Reach, length: int) -> Reach | None:
    if a == b:
        return a
    if a.stride != b.stride:  # As after a resize to another branch's size. The two drift apart.
        stride = min(a.stride, b.stride, key=lambda stride: stride.denominator)
        return Reach.enclosing((_hull((a.at(p), b.at(p))) for p in range(length)), stride)
    if (period := math.lcm(len(a.phases), len(b.phases))) > _LONGEST_PERIOD:
        return None
    return _shortest(int(a.stride * period), [_hull((a.at(p), b.at(p))) for p in range(period)])


class Track(NamedTuple):
    """Where one axis of the image lies in a tensor, and which pixels each position depends on.

    Index `i` along the tensor's `axis` has position `i // inner % length`, which is just `i` unless
    axes were merged. The first `head` positions and the last `tail` may depend on some layer's
    padding. In place of a track, None says that an element may depend on the whole axis.
    """

    axis: int
    length: int
    reach: Reach = Reach()
    head: int = 0
    tail: int = 0
    inner: int = 1

    def unmerged(self, size: int) -> Track | None:
        """With a position for each of the `size` indices of its axis."""
        if self.length * self.inner != size or self.inner > _LONGEST_PERIOD:
            return None
        return self if self.inner == 1 else self._then(Reach(1, (range(1),) * self.inner), size)

    def through(self, reach: Reach | None, size: int, output: int) -> Track | None:
        """After an operation that takes its axis from `size` to `output` indices."""
        track = self.unmerged(size)
        return track and reach and track._then(reach, output)

    def _then(self, reach: Reach, length: int) -> Track | None:
        if (composed := _composed(self.reach, reach)) is None:
            return None
        start, stop = reach.between(self.head, self.length - self.tail)
        return Track(self.axis, length, composed, max(start, 0), max(length - stop, 0))

    def broadcast(self, shape: Sequence[int], to: Sequence[int]) -> Track | None:
        """After its tensor is repeated to another shape."""
        axis = self.axis + len(to) - len(shape)
        if shape[self.axis] != to[axis]:
            return None
        return self if axis == self.axis else self._replace(axis=axis)

    def reshaped(self, shape: Sequence[int], to: Sequence[int]) -> Track | None:
        """After a reshape. If its axis is split, it follows the outermost part."""
        if 0 in shape:
            return None
        low = self.inner * math.prod(shape[self.axis + 1 :])
        high = low * self.length
        units = [math.prod(to[axis + 1 :]) for axis in range(len(to))]
        if self.length == 1:  # It has no extent to be found by, so it takes an axis that ends here.
            axes = [a for a, unit in enumerate(units) if unit * to[a] == high]
            rest = shape[self.axis :]
            usual = len(to) - len(rest) if to[-len(rest) :] == rest else self.axis
            likely = [usual] if usual in axes else axes[-1:]
            return self._replace(axis=likely[0], inner=to[likely[0]]) if likely else None
        axis = next(axis for axis, unit in enumerate(units) if unit < high)
        unit = units[axis]
        if unit * to[axis] % high or max(unit, low) % min(unit, low) or high % unit:
            return None
        if unit <= low:
            return self._replace(axis=axis, inner=low // unit)
        block = unit // low
        return self._replace(axis=axis)._then(Reach(block, (range(block),)), high // unit)

    def joined(self, other: Track | None) -> Track | None:
        """The track of an element that depends on both."""
        if other is None or other == self:
            return other
        if (self.axis, self.length, self.inner) != (other.axis, other.length, other.inner):
            return None
        reach = _joined(self.reach, other.reach, self.length)
        head, tail = max(self.head, other.head), max(self.tail, other.tail)
        return reach and self._replace(reach=reach, head=head, tail=tail)
