"""How far a quantized network's tensors are from the float one's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.model import Graph, Port
from faltung.quantization.calibration import Grid
from faltung.quantization.layers import Editor, find_layers
from faltung.quantization.placement import Placement
from faltung.quantization.rewriting import rewrite


class Distances:
    """For each name, the root mean square of the differences over that of the float values."""

    def __init__(self, names: Iterable[str]) -> None:
        self._sums = {name: np.zeros(2) for name in names}

    def add(self, actual: Mapping[str, Array], right: Mapping[str, Array]) -> None:
        """Count one run. A tensor whose shape depends on its values may be beyond comparison."""
        for name, sums in self._sums.items():
            if actual[name].shape == right[name].shape:
                sums[:] += _squares(actual[name] - right[name]), _squares(right[name])

    def __getitem__(self, name: str) -> float:
        wrong, whole = self._sums[name]
        return math.sqrt(wrong / whole) if whole else float(wrong > 0)

    def overall(self, names: Sequence[str]) -> float:
        """Of several tensors, each of which counts the same whatever its unit."""
        return math.sqrt(sum(self[name] ** 2 for name in names) / max(len(names), 1))


def _squares(x: Array) -> float:
    return float(np.einsum("i,i", x.ravel(), x.ravel(), dtype=np.float64))


def isolated(
    graph: Graph, placement: Placement, grids: Mapping[str, Grid], means: Mapping[str, Array]
) -> tuple[Graph, Callable[[Mapping[str, Array]], dict[str, Array]]]:
    """The quantized layers side by side, and the function from float tensors to its feeds.

    Each reads an input of its own, so its result has no other layer's error.
    """
    editor, apart = Editor(graph), Placement()
    nodes, sources, outputs = [], {}, []
    for name, layer in find_layers(graph).items():
        node, (result,) = layer.node, placement.outputs(layer.node)
        sources[source := editor.name(f"{name}.input")] = node.inputs[0]
        nodes.append(dataclasses.replace(node, inputs=(source, *node.inputs[1:])))
        apart.nodes[name], apart.groups[source] = 1, placement.groups[node.inputs[0]]
        if clamp := placement.clamps.get(name):
            nodes.append(clamp.node)
            apart.clamps[name] = clamp
        if name in placement.results:
            apart.results.add(name)
            apart.groups[result] = placement.groups[result]
        outputs.append(result)
    ports = (tuple(Port(n, np.dtype(np.float32), None) for n in ns) for ns in (sources, outputs))
    floats = Graph(tuple(nodes), next(ports), next(ports), graph.weights)
    return rewrite(floats, apart, grids, means), lambda x: {n: x[t] for n, t in sources.items()}
