"""Translate an ONNX model to a graph."""

from __future__ import annotations

import copy
import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    checker,
    defs,
    helper,
    inliner,
)

from faltung.formats import limits, wiring
from faltung.formats.onnx.nesting import check_expansion, subgraphs
from faltung.formats.onnx.tensors import TensorReader, element_type
from faltung.graph.constants import Array, Constant
from faltung.graph.model import Graph, Header, ModelError, Node, Port

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

OLDEST_OPSET = 7
_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": np.object_}


def load(source: Source) -> Graph:
    """The graph of a file, its bytes or a model. It shares nothing with them.

    A file that cannot be opened is an `OSError`, and anything wrong inside it a `ModelError`.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    graph = _translate(_parse(source, path), TensorReader(path))
    # The parsed model held the weights too, and glibc would keep its freed memory resident.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
    return graph


def _translate(model: ModelProto, reader: TensorReader) -> Graph:
    if model.functions:
        model = _inline(model)
    graph = model.graph
    opsets = _opsets(model)
    if opsets.get("", 0) > (newest := defs.onnx_opset_version()):
        raise ModelError(
            f"the model uses opset {opsets['']}, but the installed onnx package ends at {newest}"
        )

    stored: list[tuple[str, TensorProto | SparseTensorProto]] = [
        *((tensor.name, tensor) for tensor in graph.initializer),
        *((tensor.values.name, tensor) for tensor in graph.sparse_initializer),
    ]
    _check_unique((name for name, _ in stored), "initializer")
    _check_unique((value.name for value in graph.input), "input")
    weights = {name: Constant.of(reader.array(tensor, name)) for name, tensor in stored}
    declared = [_port(value) for value in graph.input]
    inputs = tuple(port for port in declared if port.name not in weights)
    # Before version 4 a file had to list every initializer as an input.
    overridable = tuple(p for p in declared if p.name in weights and model.ir_version >= 4)
    outputs = tuple(map(_port, graph.output))
    if not outputs:
        raise ModelError("the model has no outputs")

    given = [*weights, *(port.name for port in inputs)]
    nodes = []
    for node in wiring.sort(_nodes(graph, opsets, reader), given, (p.name for p in outputs)):
        if node.op == "Constant" and not node.domain:
            value = _constant(node)
            weights[node.outputs[0]] = Constant.of(value)
        else:
            nodes.append(node)

    header = {name: getattr(model, name) for name in Header._fields if hasattr(model, name)}
    return Graph(
        tuple(nodes),
        inputs,
        outputs,
        weights,
        {entry.key: entry.value for entry in model.metadata_props},
        Header(graph.name, graph.doc_string, **header),
        overridable,
        {
            value.name: copy.deepcopy(value.type)
            for value in (*graph.input, *graph.output)
            if value.type.WhichOneof("value") not in ("tensor_type", None)
        },
        opsets,
    )


def _parse(source: Source, path: Path | None) -> ModelProto:
    damaged = f"{path or 'the data'} is not an ONNX model, or is truncated"
    model: ModelProto
    try:
        if path is not None:
            model = ModelProto.FromString(limits.read_model(path))
        elif isinstance(source, bytes | bytearray | memoryview):
            limits.check_bytes(memoryview(source).nbytes, "the model")
            model = ModelProto.FromString(bytes(source))
        elif isinstance(source, ModelProto):
            model = source
        else:
            raise TypeError(
                f"a model must be a path, bytes or a ModelProto, not {type(source).__name__}"
            )
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(damaged) from error
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{damaged}: it lacks a graph or an opset")
    check_expansion(model)
    # Protobuf gives bytes for a name that is not UTF-8.
    if any(isinstance(name, bytes) for name in _names(model.graph)):
        raise ModelError(f"{damaged}: a name in it is not text")
    return model


def _names(graph: GraphProto) -> Iterator[str]:
    for values in graph.input, graph.output, graph.initializer:
        yield from (value.name for value in values)
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
        for inner in subgraphs(node):
            yield from _names(inner)


def _inline(model: ModelProto) -> ModelProto:
    def calls(nodes: Iterable[NodeProto]) -> Iterator[tuple[str, str, str]]:
        for node in nodes:
            yield node.domain, node.op_type, node.overload
            for graph in subgraphs(node):
                yield from calls(graph.node)

    # The standard lets a function name another opset only if its operators mean the same in both.
    # The inliner leaves such a function alone.
    model, opsets = copy.deepcopy(model), _opsets(model)
    for function in model.functions:
        for entry in function.opset_import:
            version = opsets.setdefault(domain := _domain(entry.domain), entry.version)
            for op in {op for found, op, _ in calls(function.node) if _domain(found) == domain}:
                if _defined_in(op, domain, entry.version) != _defined_in(op, domain, version):
                    raise ModelError(
                        f"function {function.name!r} uses {op} of opset {entry.version}, which "
                        f"differs from that of the model's opset {version}"
                    )
            entry.version = version
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, checker.ValidationError) as error:
        raise ModelError(f"cannot inline the model's functions: {error}") from error


def _opsets(model: ModelProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in model.opset_import}


def _defined_in(op: str, domain: str, opset: int) -> int | None:
    """The opset that last changed an operator, or None if `opset` lacks it."""
    try:
        return int(defs.get_schema(op, opset, domain).since_version)
    except (defs.SchemaError, TypeError):  # The second is for an opset beyond 32 bits.
        return None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _check_unique(names: Iterable[str], kind: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ModelError(f"the {kind} {name!r} is defined twice")
        seen.add(name)


def _port(value: ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    # Some exporters write a free size as -1.
    shape = tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    return Port(value.name, dtype, shape if tensor.HasField("shape") else None)


def _nodes(graph: GraphProto, opsets: dict[str, int], reader: TensorReader) -> list[Node]:
    """The nodes in the file's order. One without a name is named after its first output."""
    nodes: list[Node] = []
    names: set[str] = set()
    for proto in graph.node:
        op, domain = proto.op_type, _domain(proto.domain)
        name = proto.name or next(filter(None, proto.output), op)
        while name in names:
            name = f"{name}_{len(nodes)}"
        names.add(name)
        node = Node(
            op,
            name,
            (*proto.input, *_captured(proto)),
            tuple(proto.output),
            {a.name: _attribute(a, name, reader) for a in proto.attribute},
            opsets.get(domain, 0),
            domain,
        )
        _check_opset(node)
        nodes.append(node)
    return nodes


def _check_opset(node: Node) -> None:
    """An opset before the oldest passes only for operators that had not changed by then."""
    if node.opset < 1:
        raise ModelError(f"{node} is in the domain {node.domain!r}, for which there is no opset")
    if node.domain or node.opset >= OLDEST_OPSET:
        return
    if _defined_in(node.op, "", node.opset) != _defined_in(node.op, "", OLDEST_OPSET):
        raise ModelError(
            f"{node} is of opset {node.opset}: bring the model to opset {OLDEST_OPSET} or later "
            "with onnx.version_converter"
        )


def _attribute(attribute: AttributeProto, node: str, reader: TensorReader) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, TensorProto | SparseTensorProto):
            return reader.array(value, node)
        if isinstance(value, Message):
            value = copy.deepcopy(value)  # A part of a model would keep all of it in memory.
            if isinstance(value, GraphProto):
                reader.embed(value)
        return value

    if attribute.ref_attr_name or attribute.type == AttributeProto.UNDEFINED:
        raise ModelError(f"attribute {attribute.name!r} of node {node!r} has no type or no value")
    return plain(helper.get_attribute_value(attribute))


def _captured(node: NodeProto) -> tuple[str, ...]:
    """The names that a node's subgraphs read and do not define."""
    captured: list[str] = []
    for graph in subgraphs(node):
        read = [value.name for value in graph.output]
        local = {"", *(value.name for value in graph.input), *(t.name for t in graph.initializer)}
        local.update(tensor.values.name for tensor in graph.sparse_initializer)
        for inner in graph.node:
            read += [*inner.input, *_captured(inner)]
            local.update(inner.output)
        captured += [name for name in read if name not in local]
    return tuple(dict.fromkeys(captured))


def _constant(node: Node) -> Array:
    if len(node.attributes) == 1 and len(node.outputs) == 1:
        ((form, value),) = node.attributes.items()
        if isinstance(value, np.ndarray):
            return value
        if dtype := _CONSTANT_TYPES.get(form.removesuffix("s")):
            try:
                return np.array(value, dtype)
            except (TypeError, ValueError) as error:
                raise ModelError(f"{node} has a {form} of the wrong type") from error
    raise ModelError(f"{node} must have one value and one output")
