"""What each tensor of a graph is and costs, for one set of input shapes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from faltung.analysis.sizes import Misfit, Resizer, misfit
from faltung.analysis.tracking import Pair, ReceptiveField, follow, image_axes, like_first
from faltung.analysis.walk import NodeStep, input_shapes, input_tensors, walk
from faltung.cpu.convolution import Convolution, TransposedConvolution
from faltung.cpu.jit.target import host
from faltung.graph.model import Graph
from faltung.graph.operators import lookup
from faltung.graph.primitives import (
    Conv,
    ConvTranspose,
    Elementwise,
    MatMul,
    Pool,
    Reduce,
    Resample,
    Shape,
)
from faltung.graph.segments import needed
from faltung.graph.trace import Call, Tensor
from faltung.schedule import UnservedError


def flops(calls: Iterable[Call]) -> int:
    """Two for each product of the direct algorithm. Without products, one for each other step."""
    products = others = 0
    for call in calls:
        elements, primitive = math.prod(call.output.shape), call.primitive
        if workload := getattr(primitive, "workload", None):
            products += workload.flops
        elif isinstance(primitive, MatMul):
            products += 2 * elements * call.inputs[0].shape[-1]
        elif isinstance(primitive, Pool):
            others += elements * primitive.height.kernel * primitive.width.kernel
        elif isinstance(primitive, Resample):
            taps = primitive.height.indices.shape[1] * primitive.width.indices.shape[1]
            others += 2 * elements * taps if taps > 1 else 0
        elif isinstance(primitive, Reduce):
            others += math.prod(call.inputs[0].shape)
        elif isinstance(primitive, Elementwise):
            others += elements
    return products or others


def _bytes(x: Tensor) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def _parameters(step: NodeStep) -> dict[str, int]:
    """The elements of each constant that a node computes with, other than scalars and settings."""
    settings = operator.parameters if (operator := lookup(step.node)) else ()
    names = (name for index, name in enumerate(step.node.inputs) if index not in settings)
    return {
        name: math.prod(x.shape)
        for name in names
        if (x := step.inputs.get(name)) and x.constant and x.shape
    }


def _layers(graph: Graph, steps: Iterable[NodeStep]) -> Iterator[list[NodeStep]]:
    """The steps that depend on an input. One that makes no blob goes with its only reader."""
    varying = [s for s in steps if not (s.outputs and all(y.constant for y in s.outputs.values()))]
    readers = Counter(name for step in varying for name in step.inputs)
    waiting: dict[str, list[NodeStep]] = {}
    for step in varying:
        layer = [*(earlier for name in step.inputs for earlier in waiting.pop(name, ())), step]
        name, *others = step.node.outputs or ("",)
        if graph.blobs is None or others or name in graph.blobs or readers[name] != 1:
            yield layer
        else:
            waiting[name] = layer


@dataclass(frozen=True)
class TensorInfo:
    """A tensor and the layer that makes it. What cannot be known is None.

    `bytes` is the tensor's own size, and `traffic` that of all that its layer reads and writes. A
    layer with several outputs has its costs on the first.
    """

    name: str
    operator: str
    layer: str
    inputs: tuple[str, ...]
    shape: Shape | None
    dtype: np.dtype[Any] | None
    bytes: int
    receptive_field: ReceptiveField | None
    flops: int = 0
    parameters: int = 0
    traffic: int = 0
    misfit: Misfit | None = None
    _steps: Sequence[NodeStep] = field(default=(), repr=False, compare=False)
    _algorithm: str = field(default="auto", repr=False)

    @property
    def intensity(self) -> float:
        """FLOPs for each byte of `traffic`."""
        return self.flops / max(self.traffic, 1)

    @functools.cached_property
    def algorithm(self) -> str | None:
        """What this machine would choose for a convolution, or "NumPy" for a cold node."""
        for call in (call for step in self._steps for call in step.calls):
            if isinstance(primitive := call.primitive, Conv | ConvTranspose):
                kind = Convolution if isinstance(primitive, Conv) else TransposedConvolution
                schedule = functools.partial(kind, primitive.workload, call.output.dtype, host())
                try:
                    return str(schedule(self._algorithm))
                except UnservedError:
                    return str(schedule("auto"))
        return "NumPy" if any(step.outputs and not step.native for step in self._steps) else None


class Analysis(Mapping[str, TensorInfo]):
    """The inputs, and the tensors that are computed from them, by name and in order.

    Receptive fields lie in the first input, whose height and width are its `image_axes`.
    """

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], algorithm: str = "auto") -> None:
        self.input_shapes = shapes = input_shapes(graph, shapes)
        inputs = input_tensors(graph, shapes)
        steps = list(walk(graph, graph.nodes, inputs))
        self.image_axes: Pair | None = None
        self._graph, self._fields = graph, dict[Tensor, ReceptiveField]()
        if (image := next(iter(inputs.values()), None)) and len(image.shape) >= 3:
            calls = [call for step in steps for call in step.calls]
            self.image_axes = axes = image_axes(image, calls)
            size = image.shape[axes[0]], image.shape[axes[1]]
            images = [inputs[name] for name in like_first(shapes, axes)]
            for x, tracks in follow(images, axes, calls).items():
                if tracks:
                    down, across = (track and track.reach for track in tracks)
                    self._fields[x] = ReceptiveField((down, across), size)

        self._infos = {n: TensorInfo(n, "Input", n, (), *self._facts(x)) for n, x in inputs.items()}
        weights: dict[str, int] = {}
        for layer in _layers(graph, steps):
            weights |= (
                own := {n: count for step in layer for n, count in _parameters(step).items()}
            )
            last, made = layer[-1], {name for step in layer for name in step.outputs}
            read = {n: x for step in layer for n, x in step.inputs.items() if n not in made}
            names = dict.fromkeys(name for step in layer for name in step.node.inputs)
            costs = (
                flops(call for step in layer for call in step.calls),
                sum(own.values()),
                sum(map(_bytes, (*read.values(), *last.outputs.values()))),
                next(filter(None, map(misfit, layer)), None),
            )
            operator = " + ".join(dict.fromkeys(step.node.op for step in layer))
            head = operator, layer[0].node.name, tuple(n for n in names if n in self._infos)
            for name in filter(None, last.node.outputs):
                facts = name, *head, *self._facts(last.outputs.get(name))
                self._infos[name] = TensorInfo(*facts, *costs, layer, algorithm)
                costs = 0, 0, 0, None
        self.flops = sum(info.flops for info in self._infos.values())
        self.parameters = sum(weights.values())
        """With shared weights counted once."""

    def _facts(
        self, x: Tensor | None
    ) -> tuple[Shape | None, np.dtype[Any] | None, int, ReceptiveField | None]:
        return (x.shape, x.dtype, _bytes(x), self._fields.get(x)) if x else (None, None, 0, None)

    @property
    def misfits(self) -> dict[str, Misfit]:
        """The tensors whose layers discard input pixels or pad implicitly."""
        return {name: info.misfit for name, info in self.items() if info.misfit}

    def nearest_sizes(self) -> tuple[tuple[int | None, int | None], ...]:
        """For height and width, the closest sizes with no misfit: (at most, at least) the input's.

        Layers after the last window do not count, so a dense layer may refuse them.
        """
        if self.image_axes is None:
            raise ValueError("the first input is not an image")
        windows = [
            name
            for name, info in self.items()
            if any(isinstance(c.primitive, Conv | Pool) for s in info._steps for c in s.calls)
        ]
        nodes = needed(self._graph, windows)
        resizer = Resizer(self._graph, nodes, self.input_shapes, self.image_axes)
        return resizer.nearest(0), resizer.nearest(1)

    def __getitem__(self, name: str) -> TensorInfo:
        return self._infos[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def __repr__(self) -> str:
        return (
            f"<Analysis of {len(self)} tensors: {self.flops:,} FLOPs, {self.parameters:,} weights>"
        )
