"""Put QuantizeLinear and DequantizeLinear nodes into a float graph.

A tensor keeps its name and its meaning: the name of an 8-bit result goes to its dequantized form.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.model import Graph, Node
from faltung.quantization.calibration import Grid
from faltung.quantization.layers import Editor, Layer, find_layers
from faltung.quantization.placement import Placement
from faltung.quantization.weights import quantize_weights


def rewrite(
    graph: Graph, placement: Placement, grids: Mapping[str, Grid], means: Mapping[str, Array]
) -> Graph:
    """The QDQ graph, given the grid of each group and the mean input of each layer."""
    writer, layers = _Writer(graph, placement, grids), find_layers(graph)
    done = {placement.clamps[name].node for name in placement.results & placement.clamps.keys()}
    for node in graph.nodes:
        if node.name in placement.nodes:
            count = placement.nodes[node.name]
            inputs = *map(writer.read, node.inputs[:count]), *node.inputs[count:]
            if node.name in layers:
                inputs = inputs[0], *writer.parameters(layers[node.name], means[node.name])
            writer.write(dataclasses.replace(node, inputs=inputs))
        elif node not in done:
            writer.nodes.append(node)
    return writer.finish(writer.nodes)


class _Writer(Editor):
    def __init__(self, graph: Graph, placement: Placement, grids: Mapping[str, Grid]) -> None:
        super().__init__(graph)
        self._placement, self._grids = placement, grids
        self._opset = next(node.opset for node in graph.nodes if not node.domain)
        self._constants = {
            group: self._scale_and_zero(group, *grid) for group, grid in grids.items()
        }
        self._dequantized: dict[str, str] = {}
        self.nodes: list[Node] = []

    def _scale_and_zero(self, name: str, scale: Any, zero_point: Any) -> tuple[str, str]:
        scale = self.constant(f"{name}.scale", scale)
        return scale, self.constant(f"{name}.zero_point", zero_point)

    def _add(self, op: str, inputs: tuple[str, ...], output: str, **attributes: int) -> str:
        name = self.name(f"{output}.{op}")
        self.nodes.append(Node(op, name, inputs, (output,), attributes, self._opset))
        return output

    def _round(self, source: str, like: str, result: str) -> str:
        """A pair of nodes from `source` to `result`, on the grid of the tensor `like`."""
        grid = self._constants[self._placement.groups[like]]
        integers = self._add("QuantizeLinear", (source, *grid), self.name(f"{like}.uint8"))
        return self._add("DequantizeLinear", (integers, *grid), result)

    def read(self, name: str) -> str:
        """A tensor's form for a quantized node. If its producer is float, others still get that."""
        if name not in self._dequantized:
            self._dequantized[name] = self._round(name, name, self.name(f"{name}.rounded"))
        return self._dequantized[name]

    def parameters(self, layer: Layer, means: Array) -> list[str]:
        """A layer's dequantized weights, and its bias if the operator takes one."""
        node = layer.node
        grid = self._grids[self._placement.groups[node.inputs[0]]]
        integers = quantize_weights(layer, grid.scale, means)
        parts = [("weight", integers.weights, integers.scale, layer.axis)]
        if node.op != "MatMul":
            parts.append(("bias", integers.bias, integers.bias_scale, 0))
        names = []
        for kind, values, scale, axis in parts:
            name = f"{node.name}.{kind}"
            inputs = (
                self.constant(f"{name}.{values.dtype}", values),
                *self._scale_and_zero(name, scale, np.zeros(scale.shape, values.dtype)),
            )
            names.append(
                self._add("DequantizeLinear", inputs, self.name(f"{name}.rounded"), axis=axis)
            )
        return names

    def write(self, node: Node) -> None:
        """Add a quantized node, with a pair after each output if those are 8-bit."""
        placement = self._placement
        if node.name not in placement.results:
            self.nodes.append(node)
            return
        results = placement.outputs(node)
        if clamp := placement.clamps.get(node.name):
            grid = self._grids[placement.groups[results[0]]]
            # A grid that is shared with other tensors may reach beyond the clamp.
            if grid.zero_point or 255 * float(grid.scale) > clamp.high * (1 + 1e-6):
                self._produce(node, results, node.outputs)
                node = clamp.node
        self._produce(node, results, results)
        self._dequantized.update(zip(results, results, strict=True))

    def _produce(self, node: Node, like: tuple[str, ...], results: tuple[str, ...]) -> None:
        outputs = tuple(name and self.name(f"{name}.float") for name in results)
        self.nodes.append(dataclasses.replace(node, outputs=outputs))
        for names in zip(outputs, like, results, strict=True):
            if all(names):
                self._round(*names)
