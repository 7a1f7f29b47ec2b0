"""Subgraphs and functions, and the size that a model would have with its functions inlined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from faltung.formats import limits
from faltung.graph.model import ModelError

_Name = tuple[str, str, str]  # a function's domain, name and overload


class _Size(NamedTuple):
    nodes: int
    depth: int
    inlined_bytes: int


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs among a node's attributes."""
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def check_expansion(model: ModelProto) -> None:
    """Refuse a model that is past the limits, or would be once each call became its function.

    A few functions that each call the next twice stand for billions of nodes. The inliner is
    native code, which those or endless recursion would crash.
    """
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[_Name, _Size | None] = {}  # None while the function is being measured

    def of_function(name: _Name, level: int) -> _Size:
        if name not in sizes:
            sizes[name] = None
            nodes, depth, inlined = of_nodes(functions[name].node, level)
            sizes[name] = _Size(nodes, depth, inlined + functions[name].ByteSize())
        if (size := sizes[name]) is None:
            raise ModelError(f"function {name[1]!r} calls itself")
        return size

    def of_nodes(nodes: Sequence[NodeProto], level: int) -> _Size:
        count, depth, inlined = len(nodes), 0, 0
        limits.check_nesting(level)
        limits.check_nodes(count)
        for node in nodes:
            parts = [of_nodes(graph.node, level + 1) for graph in subgraphs(node)]
            if (name := (node.domain, node.op_type, node.overload)) in functions:
                parts.append(of_function(name, level + 1))
            for part in parts:
                count, inlined = count + part.nodes, inlined + part.inlined_bytes
                depth = max(depth, part.depth + 1)
                limits.check_nodes(count)
        limits.check_nesting(level + depth)
        return _Size(count, depth, inlined)

    inlined = of_nodes(model.graph.node, 0).inlined_bytes
    limits.check_bytes(inlined, "the model with its functions inlined")
    for name in functions:
        of_function(name, 1)
