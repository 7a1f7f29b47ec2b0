"""Follows an image's two axes through a trace."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from faltung.analysis.walk import Opaque
from faltung.graph.fields import Reach, Track
from faltung.graph.primitives import Conv, ConvTranspose, Pool, Reshape, Shape
from faltung.graph.trace import Call, Tensor

Pair = tuple[int, int]
Tracks = tuple[Track | None, ...]
"""Down and across, or empty if nothing is known."""

_WINDOWS = Conv, ConvTranspose, Pool


@dataclass(frozen=True)
class ReceptiveField:
    """The pixels of an image of size `image` that a tensor's positions depend on.

    Each figure is (height, width). Along an axis that is `whole`, the size is the image's, and
    stride and padding are 0.
    """

    reaches: tuple[Reach | None, Reach | None]
    image: Pair

    def _axes(self) -> tuple[Reach, Reach]:
        down, across = self.reaches
        height, width = (Reach(0, (range(size),)) for size in self.image)
        return down or height, across or width

    @property
    def whole(self) -> tuple[bool, bool]:
        """Whether a global operator came before."""
        return self.reaches[0] is None, self.reaches[1] is None

    @property
    def size(self) -> Pair:
        """From the first pixel to the last. After upsampling, the most that any position has."""
        down, across = (max(map(len, reach.phases)) for reach in self._axes())
        return down, across

    @property
    def stride(self) -> tuple[int | Fraction, int | Fraction]:
        """Pixels from one position to the next, which upsampling makes a `Fraction`."""
        strides = (reach.stride for reach in self._axes())
        down, across = (s.numerator if s.denominator == 1 else s for s in strides)
        return down, across

    @property
    def padding(self) -> Pair:
        """How far the first position's field starts above and to the left of the image."""
        down, across = (
            next((math.floor(p * r.stride) - x[0] for p, x in enumerate(r.phases) if x), 0)
            for r in self._axes()
        )
        return down, across

    def window(self, row: int, column: int) -> tuple[range, range]:
        """The rows and columns that one position depends on. Those outside are padding."""
        down, across = self._axes()
        return down.at(row), across.at(column)

    def __str__(self) -> str:
        if all(self.whole):
            return "whole image"
        sizes = ("whole" if w else size for w, size in zip(self.whole, self.size, strict=True))
        return "/".join(map(both, (sizes, map(_decimal, self.stride), self.padding)))


def _decimal(stride: int | Fraction) -> str:
    return str(stride) if isinstance(stride, int) else f"{float(stride):g}"


def both(pair: Iterable[object]) -> str:
    """A height and a width, or one figure if they are equal."""
    return "x".join(dict.fromkeys(map(str, pair)))


def like_first(shapes: Mapping[str, Shape], axes: Pair) -> list[str]:
    """The inputs that are images with the first one's size."""
    first = next(iter(shapes.values()))
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == len(first) and all(shape[axis] == first[axis] for axis in axes)
    ]


def _start(x: Tensor, axes: Pair) -> Tracks:
    return tuple(Track(axis, x.shape[axis]) for axis in axes)


def image_axes(image: Tensor, calls: Iterable[Call]) -> Pair:
    """The last two axes of an input, unless its first window slides along the two before last."""
    rank = len(image.shape)
    channels_last = rank - 3, rank - 2
    tracks = {image: _start(image, channels_last)}
    for call in calls:
        if isinstance(call.primitive, _WINDOWS) and call.inputs[0] in tracks:
            if {track and track.axis for track in tracks[call.inputs[0]]} == {2, 3}:
                return channels_last
            break
        _advance(tracks, call)
    return rank - 2, rank - 1


def follow(images: Iterable[Tensor], axes: Pair, calls: Iterable[Call]) -> dict[Tensor, Tracks]:
    """The tracks of each tensor that depends on the images."""
    tracks = {image: _start(image, axes) for image in images}
    for call in calls:
        _advance(tracks, call)
    return tracks


def _advance(tracks: dict[Tensor, Tracks], call: Call) -> None:
    sources = [(index, tracks[x]) for index, x in enumerate(call.inputs) if x in tracks]
    primitive, result = call.primitive, call.output.shape
    if not sources:
        return
    if isinstance(primitive, Opaque) or not all(pair for _, pair in sources):
        tracks[call.output] = ()
        return
    shapes = tuple([x.shape for x in call.inputs])
    found: list[Track | None] = []
    for side in 0, 1:
        track, *others = [
            (source := pair[side]) and primitive.follow(source, index, shapes, result)
            for index, pair in sources
        ]
        for other in others:
            track = track and track.joined(other)
        found.append(track)
    down, across = found
    # What merges into an axis of the image makes it finer, unless that is the other axis.
    if isinstance(primitive, Reshape) and not (down and across and down.axis == across.axis):
        found = [track and (track.unmerged(result[track.axis]) or track) for track in found]
    tracks[call.output] = tuple(found)
