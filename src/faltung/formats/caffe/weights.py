"""The values of weights: from a caffemodel, from seeded fillers, or an error on first use."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from faltung.formats import limits
from faltung.formats.caffe import schema
from faltung.graph.constants import Array, Constant
from faltung.graph.model import ModelError
from faltung.graph.primitives import Shape

FLOAT = np.dtype(np.float32)

_LEGACY_AXES = "num", "channels", "height", "width"
_FILLERS = "constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear"


def read_blobs(path: Path) -> dict[str, Any]:
    """The blobs of each layer that has some, by the layer's name."""
    damaged = f"{path} is not a caffemodel, or is truncated"
    try:
        net = schema.caffemodel().FromString(limits.read_model(path))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(damaged) from error
    layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
    if not layers:
        raise ModelError(f"{damaged}: it has no layers")
    return {layer.name: layer.blobs for layer in layers if layer.blobs}


def stored(blob: Any, shape: Shape, role: str) -> Array:
    """A blob's values, if it has this shape."""
    found, expected = tuple(blob.shape.dim), shape
    if any(map(blob.HasField, _LEGACY_AXES)):  # Always four axes, with ones in front.
        found = tuple(getattr(blob, axis) for axis in _LEGACY_AXES)
        expected = (1,) * (4 - len(shape)) + shape
    size = math.prod(shape)
    if found != expected and not math.prod(found) == size == 1:
        raise ModelError(f"its {role} must have shape {shape}, but the caffemodel's has {found}")
    values = np.array(blob.double_data or blob.data, FLOAT)
    if values.size != size:
        raise ModelError(f"its {role} needs {size} values, but the caffemodel has {values.size}")
    return values.reshape(shape)


def absent(name: str, shape: Shape) -> Constant:
    """A weight that has only a shape."""

    def refuse() -> Array:
        raise ModelError(
            f"the weight {name!r} has no values: give a caffemodel as `weights`, or a `seed` "
            "to apply the file's fillers"
        )

    return Constant(shape, FLOAT, refuse)


def filled(name: str, shape: Shape, filler: Any, seed: int) -> Constant:
    """A weight whose values depend on the seed and its name alone, so that phases agree."""
    if filler.type not in _FILLERS:
        raise ModelError(f"the filler {filler.type!r} is not one of {', '.join(_FILLERS)}")
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise ModelError(f"the bilinear filler needs a square kernel, not shape {shape}")
    entropy = np.random.SeedSequence(seed, spawn_key=tuple(name.encode()))
    return Constant(shape, FLOAT, functools.partial(_fill, shape, filler, entropy))


def _fill(shape: Shape, filler: Any, entropy: np.random.SeedSequence) -> Array:
    random, size = np.random.default_rng(entropy), math.prod(shape)
    rows, columns = (*shape, 1, 1)[:2]
    fans = {"FAN_IN": size / rows, "FAN_OUT": size / columns}
    fan = fans.get(schema.chosen(filler, "variance_norm"), sum(fans.values()) / 2)
    values: Array
    match filler.type:
        case "constant":
            values = np.full(shape, filler.value, FLOAT)
        case "uniform":
            values = filler.min + (filler.max - filler.min) * random.random(shape, np.float32)
        case "xavier":
            values = math.sqrt(3 / fan) * (2 * random.random(shape, np.float32) - 1)
        case "msra":
            values = math.sqrt(2 / fan) * random.standard_normal(shape, np.float32)
        case "gaussian":
            values = filler.mean + filler.std * random.standard_normal(shape, np.float32)
            if filler.sparse >= 0:
                values = values * (random.random(shape, np.float32) < filler.sparse / rows)
        case "positive_unitball":
            values = 1 - random.random((rows, size // rows), np.float32)
            values = (values / values.sum(1, keepdims=True)).reshape(shape)
        case _:
            width = shape[3]
            tent = 1 - abs(np.arange(width) - (width - 1) / 2) / math.ceil(width / 2)
            values = np.broadcast_to(np.outer(tent, tent), shape).astype(FLOAT, order="C")
    return values
