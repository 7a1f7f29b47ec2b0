"""The nodes whose weights can be quantized, and how their weights are laid out."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from faltung.graph.constants import Array, Constant
from faltung.graph.model import Graph, Node


class Layer(NamedTuple):
    """A convolution or matrix product with constant float32 weights. `axis` is their outputs'."""

    node: Node
    weights: Array
    bias: Array | None
    axis: int

    @property
    def repeats(self) -> int:
        """How many output channels share a position on `axis`."""
        return int(self.node.attributes.get("group", 1)) if self.node.op == "ConvTranspose" else 1

    @property
    def outputs(self) -> int:
        """The number of output channels."""
        return int(self.weights.shape[self.axis]) * self.repeats

    def along_axis(self, vector: Array) -> Array:
        """A vector in the shape that broadcasts along the weights' `axis`."""
        return vector.reshape([-1 if a == self.axis else 1 for a in range(self.weights.ndim)])


def as_layer(node: Node, weights: Mapping[str, Constant]) -> Layer | None:
    """The node as a layer, if it is one."""
    if node.domain or node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    constants = [name for name in node.inputs[1:] if name]
    if not constants or node.inputs[0] in weights or any(n not in weights for n in constants):
        return None
    w, bias = (*(weights[name].value for name in constants), None)[:2]
    assert w is not None
    get = node.attributes.get
    if w.dtype != np.float32 or not w.size or w.ndim not in ((3, 4) if "Conv" in node.op else (2,)):
        return None
    if (get("alpha", 1), get("beta", 1), get("transA", 0)) != (1, 1, 0):
        return None
    layer = Layer(node, w, bias, 0 if node.op == "Conv" or get("transB", 0) else 1)
    if bias is None:
        return layer
    fits = bias.shape in ((layer.outputs,), (1, layer.outputs))
    return layer._replace(bias=bias.ravel()) if fits else None


def find_layers(graph: Graph) -> dict[str, Layer]:
    """The layers by name, in the graph's order."""
    return {n.name: layer for n in graph.nodes if (layer := as_layer(n, graph.weights))}


def sole_readers(graph: Graph) -> dict[str, Node]:
    """For each tensor that is read once and is not an output, the node that reads it."""
    readers: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    outputs = {port.name for port in graph.outputs}
    return {
        name: nodes[0]
        for name, nodes in readers.items()
        if len(nodes) == 1 and name not in outputs and not nodes[0].domain
    }


class Editor:
    """Makes a new graph from an old one, with names that neither uses yet."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.weights = graph, dict(graph.weights)
        self._taken = {*graph.weights, *(port.name for port in graph.inputs)}
        self._taken.update(name for node in graph.nodes for name in (node.name, *node.outputs))

    def name(self, wish: str) -> str:
        """A new name for a node or tensor."""
        while wish in self._taken:
            wish += "_"
        self._taken.add(wish)
        return wish

    def constant(self, wish: str, array: Array) -> str:
        """Add a weight, and give its name."""
        self.weights[name := self.name(wish)] = Constant.of(np.asarray(array))
        return name

    def finish(self, nodes: Iterable[Node]) -> Graph:
        """The graph of these nodes, without the weights that they do not read."""
        graph, nodes = self._graph, tuple(nodes)
        read = {name for node in nodes for name in node.inputs} | {p.name for p in graph.outputs}
        weights = {name: weight for name, weight in self.weights.items() if name in read}
        overridable = tuple(port for port in graph.overridable if port.name in weights)
        return dataclasses.replace(graph, nodes=nodes, weights=weights, overridable=overridable)
