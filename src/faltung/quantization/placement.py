"""Which nodes work on 8-bit tensors, and which tensors share a scale. No data is involved."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from faltung.graph.model import Graph, Node
from faltung.quantization.layers import find_layers, sole_readers

# Their results lie within the range of their inputs, so one scale serves both. The first kind
# saves enough memory traffic to be worth quantizing ahead of.
_GATHERING = frozenset({"Concat", "MaxPool", "Resize"})
_VIEWS = frozenset(
    {"DepthToSpace", "Flatten", "Identity", "Reshape", "Slice", "SpaceToDepth", "Split"}
    | {"GlobalMaxPool", "Squeeze", "Transpose", "Unsqueeze"}
)
_ARITHMETIC = frozenset({"Add", "AveragePool", "GlobalAveragePool", "Relu"})


class Clamp(NamedTuple):
    """A ReLU, or a Clip from 0 to `high`, which a quantizer's saturation may do in its place."""

    node: Node
    high: float


@dataclass
class Placement:
    """`nodes` counts the 8-bit inputs of each node that has some, which are its first ones.

    The nodes in `results` also have 8-bit outputs. `groups` maps each 8-bit tensor to the one whose
    scale it takes. `clamps` holds, by node name, the activation that directly follows.
    """

    nodes: dict[str, int] = field(default_factory=dict)
    results: set[str] = field(default_factory=set)
    groups: dict[str, str] = field(default_factory=dict)
    clamps: dict[str, Clamp] = field(default_factory=dict)

    def outputs(self, node: Node) -> tuple[str, ...]:
        """A node's outputs, after its clamp."""
        return (self.clamps[node.name].node if node.name in self.clamps else node).outputs

    def share(self, names: Collection[str]) -> None:
        """Give these tensors, and all that share with any of them, one scale."""
        roots = [self.groups[name] for name in names]
        self.groups.update({name: roots[0] for name, root in self.groups.items() if root in roots})


def _clamp(node: Node | None, graph: Graph) -> Clamp | None:
    if node is None or node.op not in ("Relu", "Clip"):
        return None
    if node.op == "Relu":
        return Clamp(node, math.inf)
    low, high = (*node.inputs[1:], "", "")[:2]
    if low not in graph.weights or (high and high not in graph.weights):
        return None
    limit = float(graph.weights[high].value.item()) if high else math.inf
    return Clamp(node, limit) if graph.weights[low].value.item() == 0 and limit > 0 else None


def _data(node: Node) -> tuple[str, ...]:
    return node.inputs if node.op in ("Add", "Concat") else node.inputs[:1]


def _can_carry(node: Node, graph: Graph) -> bool:
    """Whether a node without weights has a faithful form between 8-bit tensors."""
    if node.domain or any(name in graph.weights for name in _data(node)):
        return False
    if node.op == "Resize":  # Cubic weights overshoot, and a crop fills in a value of its own.
        return not {"cubic", "tf_crop_and_resize"} & {str(v) for v in node.attributes.values()}
    if node.op == "MaxPool":
        return len(node.outputs) == 1
    return node.op in _GATHERING | _VIEWS | _ARITHMETIC


def place(graph: Graph, keep_float: Collection[str], *, quantize_outputs: bool) -> Placement:
    """Quantize every layer but those kept, and whatever carries tensors between such layers."""
    layers, readers, placement = find_layers(graph), sole_readers(graph), Placement()
    for node in graph.nodes:
        clamped = node.name in layers or (node.op == "Add" and not node.domain)
        if clamped and (clamp := _clamp(readers.get(node.outputs[0]), graph)):
            placement.clamps[node.name] = clamp

    # Backwards: `wanted` tensors lead to a quantized layer, and `precise` ones to a float result.
    wanted: set[str] = set()
    precise: set[str] = set()
    ends = {port.name for port in graph.outputs if port.dtype == "float32"}
    (wanted if quantize_outputs else precise).update(ends)
    carriers = set()
    for node in reversed(graph.nodes):
        outputs = placement.outputs(node)
        if node.name in layers:
            (precise if node.name in keep_float else wanted).add(node.inputs[0])
        elif wanted.isdisjoint(outputs):
            if not precise.isdisjoint(outputs):
                precise.update(node.inputs)
        elif node.name not in keep_float and _can_carry(node, graph):
            carriers.add(node.name)
            wanted.update(_data(node))

    for node in graph.nodes:
        inputs, outputs = _data(node), tuple(filter(None, placement.outputs(node)))
        if node.name in layers and node.name not in keep_float:
            stored = outputs[0] in wanted or outputs[0] not in precise
        elif node.name in carriers and (
            all(name in placement.groups for name in inputs)
            or (node.op in _GATHERING and ends.isdisjoint(outputs))
        ):
            stored = True
        else:
            continue
        placement.nodes[node.name] = len(inputs)
        for name in (*inputs, *outputs) if stored else inputs:
            placement.groups.setdefault(name, name)
        if stored:
            placement.results.add(node.name)
        if node.op in _GATHERING | _VIEWS:
            placement.share((*inputs, *outputs))
    return placement
