"""Nodes as ONNX's own messages, for the reference evaluator and for export."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from faltung.graph.model import Node


def schema(node: Node) -> onnx.defs.OpSchema | None:
    """The standard's definition of the node's operator, if it has one."""
    try:
        return onnx.defs.get_schema(node.op, node.opset, node.domain)
    except onnx.defs.SchemaError:
        return None


def explicit_inputs(node: Node) -> tuple[str, ...]:
    """The node's inputs, less the outer names that its subgraphs capture, which come last."""
    if node.domain == "" and node.op == "If":
        return node.inputs[:1]
    if isinstance(body := node.attributes.get("body"), onnx.GraphProto):
        # Only the first Scan has an input, the sequence lengths, that its body does not get.
        return node.inputs[: len(body.input) + (node.op == "Scan" and node.opset < 9)]
    return node.inputs


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def to_proto(node: Node) -> onnx.NodeProto:
    """The node as a file would hold it."""
    proto = onnx.helper.make_node(
        node.op, explicit_inputs(node), node.outputs, node.name, domain=node.domain or None
    )
    for name, value in node.attributes.items():
        kind: Any = None
        if isinstance(value, tuple) and not value:  # which does not show its type
            declared: Any = found.attributes if (found := schema(node)) else {}
            kind = int(declared[name].type) if name in declared else onnx.AttributeProto.INTS
        proto.attribute.append(onnx.helper.make_attribute(name, _plain(value), attr_type=kind))
    return proto
