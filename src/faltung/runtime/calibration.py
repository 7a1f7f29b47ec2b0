"""Calibrated Winograd's tiles and ranges, as a model's metadata holds them.

Stored files must go on working, so format 1 never changes, and neither do the transforms that its
ranges refer to. Another format gets another key. docs/quantization.md describes the fields.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from faltung.cpu.convolution.calibrated import Calibration, input_ranges
from faltung.graph.model import Graph, Node
from faltung.workload import Axis, Workload

_PREFIX = "faltung.calibrated_winograd."
KEY = f"{_PREFIX}v1"
TILES = 2, 4


def _circumstances(node: Node, graph: Graph, producers: Mapping[str, Node]) -> dict[str, Any]:
    """All that a convolution's ranges depend on, apart from the data."""
    sources = [producers.get(name) for name in node.inputs[:2]]
    if node.op != "Conv" or [s and s.op for s in sources] != ["DequantizeLinear"] * 2:
        raise ValueError("it is not a quantized convolution")
    x, w = (source.inputs for source in sources if source)
    if len(x) != 3 or not all(name in graph.weights for name in (*x[1:], w[0])):
        raise ValueError("its weights, scale or zero point are not constants")
    scale, zero_point = (graph.weights[name].value for name in x[1:])
    return {
        "weight_shape": list(graph.weights[w[0]].shape),
        "group": node.attributes.get("group", 1),
        "strides": list(node.attributes.get("strides", (1, 1))),
        "dilations": list(node.attributes.get("dilations", (1, 1))),
        "input_type": zero_point.dtype.name,
        "input_scale": scale.item(),
        "input_zero_point": zero_point.item(),
    }


def _producers(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.outputs}


def encode(graph: Graph, calibrations: Mapping[str, Calibration]) -> str:
    """The value for `KEY`, given the calibrations of some of the graph's nodes by name."""
    producers = _producers(graph)
    layers = {
        node.name: {
            **_circumstances(node, graph, producers),
            "tile": calibration.tile,
            "ranges": calibration.ranges.tolist(),
        }
        for node in graph.nodes
        if (calibration := calibrations.get(node.name)) is not None
    }
    return json.dumps({"layers": layers}, allow_nan=False, separators=(",", ":"))


def _calibration(entry: Any, actual: Mapping[str, Any]) -> Calibration:
    if not isinstance(entry, dict):
        raise TypeError("its entry is not an object")
    for field, value in actual.items():
        if entry.get(field) != value:
            raise ValueError(f"it was calibrated for another {field} than {value}")
    if type(tile := entry.get("tile")) is not int or tile not in TILES:
        raise ValueError("its tile is not 2 or 4")
    (outputs, inputs, *kernel), groups = actual["weight_shape"], actual["group"]
    windows = zip(kernel, actual["strides"], actual["dilations"], strict=True)
    down, across = (Axis(2 * tile * k * s * d, k, s, d) for k, s, d in windows)
    workload = Workload(1, inputs * groups, outputs, groups, down, across)
    shape = input_ranges(workload, np.empty(0), 0, tile).shape
    ranges = np.array(entry.get("ranges"), np.float64)
    if ranges.shape != shape or not (np.isfinite(ranges) & (ranges * [-1, 1] >= 0)).all():
        raise ValueError(f"its ranges are not {shape[0]}x{shape[1]} finite pairs around zero")
    zero_point = np.dtype(actual["input_type"]).type(actual["input_zero_point"])
    return Calibration(tile, ranges, zero_point)


def lossy_nodes(graph: Graph, algorithm: str) -> list[Node]:
    """The nodes that run by calibrated Winograd in a network with this algorithm."""
    calibrations = decode(graph) if algorithm == "auto" else {}
    return [node for node in graph.nodes if node.name in calibrations]


def _ignore(what: str, reason: object) -> None:
    message = f"ignoring the calibrated Winograd data {what}, and computing exactly: {reason}"
    warnings.warn(message, stacklevel=2)


def decode(graph: Graph) -> dict[str, Calibration]:
    """The calibrations by node name. Those that are damaged or do not fit only cause a warning."""
    if KEY not in graph.metadata:
        for key in graph.metadata:
            if str(key).startswith(_PREFIX):
                _ignore(f"under {key!r}", "a later release of Faltung wrote it")
        return {}
    try:
        entries = json.loads(graph.metadata[KEY])["layers"].items()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        _ignore(f"under {KEY!r}", "it is damaged")
        return {}
    nodes, producers = {node.name: node for node in graph.nodes}, _producers(graph)
    calibrations = {}
    for name, entry in entries:
        if name not in nodes:
            _ignore(f"of {name!r}", "there is no such node")
            continue
        try:
            calibrations[name] = _calibration(entry, _circumstances(nodes[name], graph, producers))
        except (ValueError, TypeError, OverflowError) as error:
            _ignore(f"of {name!r}", error)
    return calibrations
