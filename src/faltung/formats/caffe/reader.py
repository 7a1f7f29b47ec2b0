"""Translate a Caffe network to a graph of ONNX operators."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from faltung.formats.caffe import layers as _layers  # noqa: F401
from faltung.formats.caffe import losses as _losses  # noqa: F401
from faltung.formats.caffe import movement as _movement  # noqa: F401
from faltung.formats.caffe import prototxt
from faltung.formats.caffe.builder import LAYERS, OPSET, Builder, Names
from faltung.formats.caffe.inputs import DATA_LAYERS, INPUT_LAYERS, InputShape, default_shapes
from faltung.formats.caffe.weights import FLOAT, read_blobs
from faltung.graph.model import Graph, Header, ModelError, Port
from faltung.graph.primitives import Shape
from faltung.workload import ShapeError

_SUFFIXES = ".prototxt", ".pbtxt", ".txt", ".caffemodel"


def recognises(path: str | os.PathLike[str], weights: object = None) -> bool:
    """Whether a file is Caffe's, by its name or because it comes with weights."""
    return weights is not None or Path(path).suffix.lower() in _SUFFIXES


def load(
    source: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    phase: str | None = None,
    seed: int | None = None,
    input_shape: InputShape | None = None,
) -> Graph:
    """The graph of a prototxt file in the phase "train" or "test".

    A file that cannot be opened is an `OSError`, and anything wrong inside it a `ModelError`.
    """
    if (path := Path(source)).suffix.lower() == ".caffemodel":
        raise ModelError(f"{path} holds weights: load the prototxt, and give this as its weights")
    net, unknown = prototxt.parse(path, [*LAYERS, *INPUT_LAYERS])
    layers = prototxt.select(net, phase)
    computing = [layer for layer in layers if layer.type not in INPUT_LAYERS]
    if missing := [f"  {_describe(layer)}" for layer in computing if layer.type not in LAYERS]:
        raise ModelError("\n".join([f"{path} has layers that are not supported:", *missing]))
    if unknown:  # It may be a fork's option, or a misspelt one, that would change the result.
        warnings.warn(f"unknown fields are ignored, the first at {unknown}", stacklevel=3)
    for layer in computing:
        if layer.type.endswith("Loss"):
            layer.top[:] = list(layer.top) or [layer.name]
            layer.loss_weight[:] = list(layer.loss_weight) or [1] + [0] * (len(layer.top) - 1)

    shapes = default_shapes(net, layers, input_shape)
    blobs = None if weights is None else read_blobs(Path(weights))
    b = Builder(shapes, (top for layer in layers for top in layer.top), blobs, seed)
    outputs, losses = _translate(b, computing, shapes)
    if not outputs:
        raise ModelError("the network has no outputs in this phase")
    b.labels.update(name for layer in layers if layer.type in DATA_LAYERS for name in layer.top[1:])
    return Graph(
        tuple(b.nodes),
        tuple(_input(name, shape, learns=bool(b.weights)) for name, shape in shapes.items()),
        tuple(Port(name, FLOAT, (None,) * len(b.shape(name))) for name in outputs),
        b.weights,
        header=Header(net.name),
        opsets={"": OPSET},
        default_shapes=shapes,
        losses=losses,
        blobs=frozenset(blob for layer in layers for blob in layer.top),
        labels=frozenset(b.labels.intersection(shapes)),
    )


def _describe(layer: Any) -> str:
    return f"{layer.type} layer {layer.name!r}"


def _input(name: str, shape: Shape, *, learns: bool) -> Port:
    """Sizes are free, apart from the channels that weights are made for."""
    axes = "batch", "channels", *(("height", "width") if len(shape) == 4 else range(2, len(shape)))
    sizes: list[int | str] = [f"{name}_{axis}" for axis in axes[: len(shape)]]
    if learns and len(shape) == 4:
        sizes[1] = shape[1]
    return Port(name, FLOAT, tuple(sizes))


def _top_names(layers: Sequence[Any], inputs: Collection[str], names: Names) -> list[list[str]]:
    """The tensor for each top. A blob's name goes to its final value, unless it is an input's."""
    overwriter: dict[str, str] = {}
    found = []
    for layer in reversed(layers):
        tops = []
        for blob in layer.top:
            if blob in overwriter:
                tops.append(names.claim(f"{blob}/before_{overwriter[blob]}"))
            else:
                tops.append(names.claim(f"{blob}/after_{layer.name}") if blob in inputs else blob)
            overwriter[blob] = layer.name
        found.append(tops)
    return found[::-1]


def _translate(
    b: Builder, layers: Sequence[Any], inputs: Mapping[str, Shape]
) -> tuple[list[str], dict[str, float]]:
    """Add the layers, and give the tensors that none of them reads and the losses' weights."""
    current = {name: name for name in inputs}
    unread: dict[str, None] = {}
    losses: dict[str, float] = {}
    for layer, tops in zip(layers, _top_names(layers, inputs, b.names), strict=True):
        try:
            _check_blobs(layer, current)
            bottoms = [current[blob] for blob in layer.bottom]
            b.translate(layer, bottoms, tops)
        except (ModelError, ShapeError) as error:
            raise ModelError(f"{_describe(layer)}: {error}") from None
        for name in bottoms:
            unread.pop(name, None)
        unread.update(dict.fromkeys(tops))
        current.update(zip(layer.top, tops, strict=True))
        losses.update(pair for pair in zip(tops, layer.loss_weight, strict=False) if pair[1])
    return list(unread), losses


def _check_blobs(layer: Any, known: Collection[str]) -> None:
    for blob in layer.bottom:
        if blob not in known:
            raise ModelError(f"no earlier layer of this phase gives its bottom {blob!r}")
    for index, blob in enumerate(layer.top):
        if not blob:
            raise ModelError("a top has no name")
        if (blob in known and blob not in layer.bottom) or blob in layer.top[:index]:
            raise ModelError(f"its top {blob!r} is already defined")
    if len(layer.loss_weight) not in (0, len(layer.top)):
        raise ModelError("it needs one loss_weight for each top")
