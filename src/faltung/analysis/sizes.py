"""Input sizes: those that a network's windows fit exactly, and the one that an output needs."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from faltung.analysis.tracking import Pair, image_axes, like_first
from faltung.analysis.walk import NodeStep, declared_shape, input_shapes, input_tensors, walk
from faltung.graph.model import Graph, Node
from faltung.graph.primitives import Conv, Pool, Shape
from faltung.graph.segments import needed
from faltung.workload import Axis, ShapeError

SIDES = "height", "width"

# A model that declares no size is tried with these: the usual ones, then a run of 64.
_TRIAL_SIZES = 256, 224, 512, 1024, *range(513, 577)
# Multiples of the usual total strides, so that a size stays valid when one of them is added.
_GROWTHS = 2**10 * 3 * 5, 2**8 * 3**3 * 7
_FARTHEST = 256


class Misfit(NamedTuple):
    """A window that does not end where its input does. Each figure is (rows, columns).

    `discarded` are never read. `padded` are added beyond the padding that the layer states, to
    round its output's size up or because "same" padding cannot be even.
    """

    discarded: Pair
    padded: Pair

    def __str__(self) -> str:
        return ", ".join(
            f"{verb} {count} {noun}{'s' * (count > 1)}"
            for verb, counts in zip(("discards", "pads"), self, strict=True)
            for noun, count in zip(("row", "column"), counts, strict=True)
            if count
        )


def _excess(node: Node, axis: Axis, side: int) -> int:
    """Implicit padding, or if negative, unread inputs."""
    beyond = axis.window(0, axis.output)[1] - axis.size
    if beyond < 0:  # A window that is shorter than its stride skips inputs by design.
        return beyond if axis.span >= axis.stride else 0
    if node.attributes.get("auto_pad", "").startswith("SAME"):
        return abs(axis.after - axis.before) if axis.stride > 1 else 0
    pads = node.attributes.get("pads", ())
    return max(beyond - (pads[side - 2] if pads else 0), 0)


def misfit(step: NodeStep) -> Misfit | None:
    """How a node's window fails to fit its input, if it has one and it does."""
    for call in step.calls:
        if isinstance(primitive := call.primitive, Conv | Pool):
            plane = primitive.workload if isinstance(primitive, Conv) else primitive
            down, across = _excess(step.node, plane.height, 0), _excess(step.node, plane.width, 1)
            if down or across:
                return Misfit((max(-down, 0), max(-across, 0)), (max(down, 0), max(across, 0)))
    return None


class Resizer:
    """Traces some nodes again, with one side of the image changed."""

    def __init__(
        self, graph: Graph, nodes: Sequence[Node], shapes: Mapping[str, Shape], axes: Pair
    ) -> None:
        self._graph, self._nodes, self._shapes, self._axes = graph, nodes, shapes, axes
        self._images = like_first(shapes, axes)

    def size(self, side: int) -> int:
        """The present one."""
        return self._shapes[self._images[0]][self._axes[side]]

    def steps(self, side: int, size: int) -> Iterator[NodeStep]:
        """As `walk`, with the inputs as the outputs of a first step."""
        axis, shapes = self._axes[side], dict(self._shapes)
        for name in self._images:
            shapes[name] = (*shapes[name][:axis], size, *shapes[name][axis + 1 :])
        inputs = input_tensors(self._graph, shapes)
        yield NodeStep(Node("Input", "", (), tuple(inputs), {}, 1), {}, inputs, [], native=True)
        yield from walk(self._graph, self._nodes, inputs)

    def fits(self, side: int, size: int) -> bool:
        """Whether the size is valid, and no window discards or pads implicitly along it."""
        with contextlib.suppress(ShapeError):
            return not any(_misfits_along(side, self.steps(side, size)))
        return False

    def nearest(self, side: int) -> tuple[int | None, int | None]:
        """The largest size that fits up to the present one, and the smallest from it on."""
        size = self.size(side)
        lengths = [
            call.output.shape[2 + side]
            for step in self.steps(side, size)
            for call in step.calls
            if isinstance(call.primitive, Conv | Pool)
        ]
        # The pattern repeats with the total stride, and the smallest map bounds that.
        radius = min(2 * size // min(lengths, default=size) + 1, _FARTHEST)
        below, above = (
            next((other for other in others if self.fits(side, other)), None)
            for others in (range(size, max(size - radius, 0), -1), range(size, size + radius))
        )
        return below, above


def _misfits_along(side: int, steps: Iterable[NodeStep]) -> Iterator[bool]:
    return (any(pair[side] for pair in misfit(step) or ()) for step in steps)


def _shapes_of(steps: Iterable[NodeStep]) -> dict[str, Shape]:
    return {name: y.shape for step in steps for name, y in step.outputs.items() if not y.constant}


def _trial_shapes(graph: Graph) -> Iterator[Shape]:
    port = graph.inputs[0]
    if declared := declared_shape(graph, port):
        yield declared
    sizes = (None, 3, None, None) if port.shape is None else port.shape
    if port.name in graph.default_shapes:
        sizes = (*graph.default_shapes[port.name][:2], *sizes[2:])
    for trial in _TRIAL_SIZES:
        yield tuple(s if isinstance(s, int) else trial if a else 1 for a, s in enumerate(sizes))


def _resizer(graph: Graph, output: str) -> Resizer:
    """For the nodes that an output needs, starting from some size that they accept."""
    nodes, errors = needed(graph, [output]), []
    if not graph.inputs:
        raise ValueError("the model has no input")
    for shape in dict.fromkeys(_trial_shapes(graph)):
        if len(shape) < 3:
            raise ValueError(f"the input {graph.inputs[0].name!r} is not an image")
        kinds = [(port.shape, declared_shape(graph, port)) for port in graph.inputs]
        like = (port for port, kind in zip(graph.inputs, kinds, strict=True) if kind == kinds[0])
        shapes = input_shapes(graph, {port.name: shape for port in like})
        inputs = input_tensors(graph, shapes)
        try:
            calls = [call for step in walk(graph, nodes, inputs) for call in step.calls]
        except ShapeError as error:
            errors.append(error)
        else:
            return Resizer(graph, nodes, shapes, image_axes(inputs[graph.inputs[0].name], calls))
    raise ShapeError(f"found no input size that the model accepts: {errors[0]}")


def _size_for(resizer: Resizer, side: int, output: str, wanted: int) -> int:
    size = resizer.size(side)
    small = large = _shapes_of(resizer.steps(side, size))
    if output not in small:
        raise ValueError(f"the shape of {output!r} cannot be told from the input's")
    growth = 0
    for growth in (*_GROWTHS, size):
        with contextlib.suppress(ShapeError):
            large = _shapes_of(resizer.steps(side, size + growth))
            break
    # For each tensor that grows with the image: the axis, and the pixels for each position.
    strides = {
        name: (axis, Fraction(growth, grown - length))
        for name in small.keys() & large.keys()
        for axis, (length, grown) in enumerate(zip(small[name], large[name], strict=False))
        if grown > length
    }
    if output not in strides:
        if large is small and wanted in small[output][1:]:  # The model takes no other size.
            return size
        raise ValueError(f"the shape of {output!r} does not follow the input's {SIDES[side]}")
    axis, stride = strides[output]
    guess = size + round((wanted - small[output][axis]) * stride)
    radius = math.ceil(stride + max(other for _, other in strides.values())) + 1
    found: list[tuple[int, int]] = []
    others = set()
    for candidate in itertools.count(max(guess - radius, 1)):
        with contextlib.suppress(ShapeError):
            steps = list(resizer.steps(side, candidate))
            others.add(length := _shapes_of(steps)[output][axis])
            if length == wanted:
                found.append((sum(_misfits_along(side, steps)), candidate))
            if length > wanted or (found and not found[-1][0]):
                break
        if candidate >= max(guess, 0) + radius:
            break
    if not found:
        near = sorted(sorted(others, key=lambda length: abs(length - wanted))[:2])
        hint = f"; the nearest is {' or '.join(map(str, near))}" if near else ""
        raise ValueError(f"no input gives {output!r} a {SIDES[side]} of {wanted}{hint}")
    return min(found)[1]


def input_size_for(graph: Graph, size: Pair, output: str) -> Pair:
    """Of the input sizes that give this output size, the least with the fewest `Misfit`s."""
    resizer = _resizer(graph, output)
    return _size_for(resizer, 0, output, size[0]), _size_for(resizer, 1, output, size[1])
