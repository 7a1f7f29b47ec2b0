"""A quick chain of layers without a model file, such as `conv:11/4 pool:3/2 conv:5p2`."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np

from faltung.graph.constants import Constant
from faltung.graph.model import Graph, Node, Port

EXAMPLE = "conv:11/4 pool:3/2 conv:5p2"

_OPERATORS = {"conv": "Conv", "deconv": "ConvTranspose", "pool": "MaxPool", "up": "Resize"}
_COUNT = "[1-9][0-9]{0,3}"
_PAIR = f"{_COUNT}(?:x{_COUNT})?"
_LAYER = re.compile(
    f"(?P<kind>{'|'.join(_OPERATORS)}):(?P<kernel>{_PAIR})(?:/(?P<stride>{_PAIR}))?"
    f"(?:p(?P<padding>[0-9]{{1,4}}(?:x[0-9]{{1,4}})?))?(?:d(?P<dilation>{_PAIR}))?"
    f"(?:k(?P<channels>{_COUNT}))?"
)
_FLOAT = np.dtype(np.float32)


def _pair(text: str) -> tuple[int, int]:
    sides = text.split("x")
    return int(sides[0]), int(sides[-1])


def parse_chain(text: str, channels: int) -> Graph:
    """Layers `KIND:KERNEL[/STRIDE][pPADDING][dDILATION][kCHANNELS]`, on an input named `input`."""
    port = Port("input", _FLOAT, (None, channels, None, None))
    nodes, weights, counts, source = [], {}, Counter[str](), port.name
    for word in text.replace(",", " ").split() or [text]:
        if not (layer := _LAYER.fullmatch(word)):
            raise ValueError(f"{word!r} is not a layer as in {EXAMPLE!r}, 'deconv:2/2' or 'up:2'")
        kind, kernel = layer["kind"], _pair(layer["kernel"])
        counts[kind] += 1
        name, inputs = f"{kind}{counts[kind]}", [source]
        attributes: dict[str, Any] = {
            "kernel_shape": kernel,
            "strides": _pair(layer["stride"] or "1"),
            "pads": _pair(layer["padding"] or "0") * 2,
            "dilations": _pair(layer["dilation"] or "1"),
        }
        if kind == "up":
            if layer.lastgroup != "kernel":
                raise ValueError(f"{word!r}: up takes only a factor")
            attributes, weight = {}, np.array((1, 1, *kernel), _FLOAT)
            inputs.append("")
        elif kind == "pool":
            if layer["channels"]:
                raise ValueError(f"{word!r}: a pooling keeps its channels")
        else:
            sides = int(layer["channels"] or channels), channels
            shape = *(sides if kind == "conv" else sides[::-1]), *kernel
            channels, weight = sides[0], np.broadcast_to(_FLOAT.type(0), shape)
        if kind != "pool":
            inputs.append(f"{name}.weight")
            weights[inputs[-1]] = Constant.of(weight)
        nodes.append(Node(_OPERATORS[kind], name, tuple(inputs), (name,), attributes, 19))
        source = name
    return Graph(tuple(nodes), (port,), (Port(source, _FLOAT, None),), weights)
