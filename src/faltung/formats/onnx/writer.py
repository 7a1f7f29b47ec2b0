"""Translate a graph to an ONNX model."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from faltung.files import write_whole
from faltung.formats.limits import MAX_MODEL_BYTES
from faltung.graph.model import Graph, Port
from faltung.graph.protos import to_proto

# Small tensors stay in the model, because shape inference has to read some of them.
_MIN_EXTERNAL_BYTES = 1024
# ONNX recommends offsets at which readers can map the data; Windows needs the most.
_EXTERNAL_ALIGNMENT = 1 << 16


def to_model(graph: Graph) -> ModelProto:
    """The graph as a model that holds all its weights as initializers."""
    model = _without_weights(graph)
    _add_weights(model, graph)
    return model


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a model whole or not at all. Past 2 GiB, weights go to the same path plus ".data"."""
    model = _without_weights(graph)
    # The last term is more than the framing, type and shape of a tensor take.
    size = sum(w.value.nbytes + len(name.encode()) + 256 for name, w in graph.weights.items())
    with write_whole(path) as file, contextlib.ExitStack() as stack:
        if model.ByteSize() + size <= MAX_MODEL_BYTES:
            _add_weights(model, graph)
        else:
            data = Path(f"{os.fspath(path)}.data")
            _add_weights(model, graph, stack.enter_context(write_whole(data)), data.name)
        file.write(model.SerializeToString())
        file.flush()  # A full disk must show before the data file is replaced.


def _without_weights(graph: Graph) -> ModelProto:
    header = graph.header._asdict()
    opsets = {**graph.opsets, **{node.domain: node.opset for node in graph.nodes}}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    # From version 4 on, initializers need not be inputs.
    oldest = header["ir_version"] or helper.find_min_ir_version_for(imports, ignore_unknown=True)
    header["ir_version"] = max(oldest, 4)
    proto = helper.make_graph(
        [to_proto(node) for node in graph.nodes],
        header.pop("graph_name") or "network",
        [_value_info(port, graph) for port in (*graph.inputs, *graph.overridable)],
        [_value_info(port, graph) for port in graph.outputs],
        doc_string=header.pop("graph_doc_string"),
    )
    stated = {key: value for key, value in header.items() if value}
    model = helper.make_model(proto, opset_imports=imports, **stated)
    helper.set_model_props(model, dict(graph.metadata))
    return model


def _value_info(port: Port, graph: Graph) -> ValueInfoProto:
    if port.name in graph.containers:
        return helper.make_value_info(port.name, graph.containers[port.name])
    if port.dtype is None:
        return helper.make_empty_tensor_value_info(port.name)
    code = helper.np_dtype_to_tensor_dtype(port.dtype)
    return helper.make_tensor_value_info(port.name, code, port.shape)


def _add_weights(
    model: ModelProto, graph: Graph, data: BinaryIO | None = None, location: str = ""
) -> None:
    for name, weight in graph.weights.items():
        tensor = numpy_helper.from_array(weight.value, name)
        if data is not None and len(raw := tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
            data.write(bytes(-data.tell() % _EXTERNAL_ALIGNMENT))
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            entries = {"location": location, "offset": data.tell(), "length": data.write(raw)}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
        model.graph.initializer.append(tensor)
