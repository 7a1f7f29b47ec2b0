"""Chooses the windows of an image, and proves that they give what one whole pass would.

A window starts at a multiple of every layer's stride, and its size differs from the image's by
such a multiple. Each layer then rounds and pads it exactly as it does the image, so the window's
tensors are parts of the image's, except where they depend on padding that the image does not have
there. Those margins are dropped. All windows have one shape, and so share one plan.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from faltung.analysis.tracking import Pair, follow, image_axes
from faltung.analysis.walk import input_tensors, walk
from faltung.graph.constants import Array
from faltung.graph.fields import Track
from faltung.graph.model import Graph
from faltung.graph.passes import prune
from faltung.graph.primitives import Resample, Shape
from faltung.graph.segments import is_random, needed
from faltung.graph.trace import Call, Tensor
from faltung.regions import ceil_div
from faltung.workload import ShapeError

Index = tuple[slice, ...]
Compute = Callable[[Array], Sequence[Array]]
"""From a window to each of its outputs."""


class TilingError(ValueError):
    """A network whose tiles would differ from one whole pass. The message names the layer."""

    @classmethod
    def at(cls, layer: object, reason: str) -> TilingError:
        """The error for one layer."""
        return cls(f"cannot tile exactly: {layer} {reason}")


class Cut(NamedTuple):
    """Along one axis, a window's result at `kept` goes to the output at `placed`."""

    kept: slice
    placed: slice


class Output(NamedTuple):
    """An output of the whole image: its height and width are `axes`, each cut once a window."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    axes: Pair
    cuts: tuple[list[Cut], ...]

    def part(self, row: int, column: int) -> tuple[Index, Index]:
        """What to keep of one window's result, and where it goes."""
        down, across = self.cuts[0][row], self.cuts[1][column]
        kept, placed = (index(self.axes, *pair) for pair in zip(down, across, strict=True))
        return kept, placed


@dataclass(frozen=True)
class Tiling:
    """Windows of one `size` along the image's `axes`, with the rows and columns they start at."""

    axes: Pair
    size: Pair
    starts: tuple[list[int], ...]
    outputs: tuple[Output, ...]

    @property
    def count(self) -> int:
        """The number of windows."""
        return math.prod(map(len, self.starts))

    def places(self) -> Iterator[tuple[int, ...]]:
        """The row and column of each window."""
        return itertools.product(*(range(len(starts)) for starts in self.starts))

    def window(self, row: int, column: int) -> Index:
        """Its part of the image."""
        top, left = self.starts[0][row], self.starts[1][column]
        return index(self.axes, slice(top, top + self.size[0]), slice(left, left + self.size[1]))


def index(axes: Pair, down: slice, across: slice) -> Index:
    """Slices of two axes, and all of the others."""
    parts = dict(zip(axes, (down, across), strict=True))
    return tuple(parts.get(axis, slice(None)) for axis in range(max(axes) + 1))


class _Pass:
    """The trace of one image size, in which every tensor has a bounded receptive field."""

    def __init__(
        self, graph: Graph, outputs: Sequence[str], shape: Shape, axes: Pair | None = None
    ) -> None:
        tensors = input_tensors(graph, {graph.inputs[0].name: shape})
        (self.image,), calls = tensors.values(), []
        for step in walk(graph, needed(graph, outputs), dict(tensors)):
            if missing := set(filter(None, step.node.outputs)) - step.outputs.keys():
                raise TilingError.at(step.node, f"gives {min(missing)!r} a shape that is not known")
            if is_random(step.node) and not step.native:
                raise TilingError.at(step.node, "is random")
            tensors |= step.outputs
            calls += step.calls
        self.results = [tensors.get(name) or Tensor.of(graph.weights[name]) for name in outputs]
        self.calls = prune(calls, self.results)
        self.axes = axes or image_axes(self.image, self.calls)
        found = follow([self.image], self.axes, self.calls)
        self.tracks: dict[Tensor, list[Track]] = {self.image: list(filter(None, found[self.image]))}
        for call in self.calls:
            if call.output in found:
                self.tracks[call.output] = tracks = list(filter(None, found[call.output]))
                if reason := _obstacle(call, tracks, known=bool(found[call.output])):
                    raise TilingError.at(call.node, reason)
        for name, y in zip(outputs, self.results, strict=True):
            sides = {t.axis for t in self.tracks.get(y, ()) if t.length == y.shape[t.axis]}
            if len(sides) < 2:
                maker = next((c.node for c in self.calls if c.output is y), "the model")
                raise TilingError.at(maker, f"gives {name!r} without the image's two axes")


def _obstacle(call: Call, tracks: Sequence[Track], *, known: bool) -> str | None:
    if not known:
        return "has a receptive field that is not known"
    if len(tracks) < 2:
        return "depends on the whole image"
    if any(track.reach.step <= 0 for track in tracks):
        return "mirrors the image"
    primitive = call.primitive
    if isinstance(primitive, Resample) and not (
        primitive.height.periodic and primitive.width.periodic
    ):
        return "samples at coordinates that depend on the image's size"
    return None


def _same_constant(x: Tensor, y: Tensor) -> bool:
    if x.constant is None or y.constant is None or x.constant is y.constant:
        return x.constant is y.constant
    return np.array_equal(x.constant.value, y.constant.value, equal_nan=x.dtype.kind == "f")


def _check_alike(whole: _Pass, other: _Pass) -> None:
    """Refuse a network unless it does to another size of image just what it does to this one."""
    growths = [other.image.shape[axis] - whole.image.shape[axis] for axis in whole.axes]
    for a, b in itertools.zip_longest(whole.calls, other.calls):
        if not (a and b and a.node is b.node and type(a.primitive) is type(b.primitive)):
            # The call that only one of them has comes earlier in the graph.
            later = {call.node for call in other.calls[other.calls.index(b) :]} if b else set()
            node = b.node if b and (not a or a.node in later) else a.node
            raise TilingError.at(node, "does different things for different sizes of image")
        if not all(map(_same_constant, a.inputs, b.inputs)):
            raise TilingError.at(a.node, "takes a constant that is tied to the image's size")
        tracks, others = whole.tracks.get(a.output, []), other.tracks.get(b.output, [])
        expected = [
            (t.axis, t.reach, t.length + growth / t.reach.stride)
            for t, growth in zip(tracks, growths, strict=False)
        ]
        ours, theirs = (
            Fraction(math.prod(call.output.shape), math.prod(t.length for t in some))
            for call, some in ((a, tracks), (b, others))
        )
        if expected != [(t.axis, t.reach, Fraction(t.length)) for t in others] or ours != theirs:
            raise TilingError.at(a.node, "has a size or position that is tied to the image's size")


def _alignment(whole: _Pass, side: int) -> int:
    """The least shift of the image that shifts every tensor by whole positions."""
    return math.lcm(*(tracks[side].reach.stride.numerator for tracks in whole.tracks.values()))


def _starts(whole: _Pass, side: int, tile: int) -> list[int]:
    """Where the windows start. The last ends with the image, which gives all of them their size."""

    def spare(x: Tensor, margins: Tensor, least: int = 0) -> Fraction:
        """The pixels that the image could lose before `x` is no longer than those margins."""
        track, lost = whole.tracks[x][side], whole.tracks[margins][side]
        return (track.length - lost.head - lost.tail - least) * track.reach.stride

    unit, size = _alignment(whole, side), whole.image.shape[whole.axes[side]]
    units = min([Fraction(size), *(spare(y, y) for y in whole.results)]) // unit
    count = max(ceil_div(units, max(tile // unit, 1)), 1)
    # Padding that mirrors the image must find in the window what it mirrors.
    mirrors = [c for c in whole.calls if isinstance(c.primitive, Resample)]
    slack = min(
        [spare(x, x, 1) for x in whole.tracks]
        + [spare(c.inputs[0], c.output, 1) for c in mirrors if c.output in whole.tracks]
    )
    last = max(min(units * (count - 1) // count, slack // unit), 0)
    return [start * unit for start in (*range(0, last, max(units - last, 1)), last)]


def _cuts(track: Track, starts: Sequence[int]) -> list[Cut]:
    offsets = [int(start / track.reach.stride) for start in starts]
    bounds = 0, *(offset + track.head for offset in offsets[1:]), track.length
    return [
        Cut(slice(low - offset, high - offset), slice(low, high))
        for offset, (low, high) in zip(offsets, itertools.pairwise(bounds), strict=True)
    ]


def plan_tiling(graph: Graph, shape: Shape, tile: Pair, outputs: Sequence[str]) -> Tiling:
    """Windows of an image that are about `tile` pixels apart, for these tensors."""
    if len(graph.inputs) != 1:
        raise TilingError(f"only a network with one input can be tiled, not {len(graph.inputs)}")
    declared = graph.inputs[0].shape
    if len(shape) < 3 or 0 in shape or (declared is not None and len(declared) != len(shape)):
        raise ShapeError(f"an image of shape {shape} does not suit an input of shape {declared}")
    whole = _Pass(graph, outputs, shape)
    axes = whole.axes
    starts = tuple(_starts(whole, side, tile[side]) for side in (0, 1))
    # The larger size makes a refusal independent of whether the image needs more than one window.
    for growths in [_alignment(whole, side) for side in (0, 1)], [-some[-1] for some in starts]:
        grown = dict(zip(axes, growths, strict=True))
        window = tuple(size + grown.get(axis, 0) for axis, size in enumerate(shape))
        try:
            _check_alike(whole, _Pass(graph, outputs, window, axes))
        except ShapeError as error:
            raise TilingError(f"cannot tile, because other sizes fail at {error}") from None
    types = {port.name: port.dtype for port in graph.outputs}
    found = []
    for name, y in zip(outputs, whole.results, strict=True):
        down, across = whole.tracks[y]
        cuts = _cuts(down, starts[0]), _cuts(across, starts[1])
        found.append(
            Output(name, y.shape, types.get(name) or y.dtype, (down.axis, across.axis), cuts)
        )
    return Tiling(axes, (window[axes[0]], window[axes[1]]), starts, tuple(found))
