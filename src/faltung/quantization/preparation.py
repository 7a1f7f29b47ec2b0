"""Float rewrites that come first, so that each layer holds all of its linear arithmetic."""

from __future__ import annotations

import dataclasses

import numpy as np
from onnx import checker, shape_inference, version_converter

from faltung.formats import onnx
from faltung.graph.constants import Array, Constant
from faltung.graph.model import Graph, ModelError, Node
from faltung.graph.operators import lookup
from faltung.graph.segments import needed
from faltung.network import Network
from faltung.quantization.layers import Editor, Layer, as_layer, sole_readers

PER_AXIS_OPSET = 13
_QUANTIZED = "QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "ConvInteger"


def prepare(graph: Graph) -> Graph:
    """The same function, in an opset with per-channel scales and with its norms folded."""
    for node in graph.nodes:
        if node.op in _QUANTIZED:
            raise ValueError(f"the network is already quantized: it has the {node}")
    graph = Editor(graph).finish(needed(graph, [port.name for port in graph.outputs]))
    return _fold_scales(_fold_constants(_raise_opset(graph)))


def _raise_opset(graph: Graph) -> Graph:
    opset = min((node.opset for node in graph.nodes if not node.domain), default=PER_AXIS_OPSET)
    if opset >= PER_AXIS_OPSET:
        return graph
    try:
        model = version_converter.convert_version(onnx.to_model(graph), PER_AXIS_OPSET)
    except (
        RuntimeError,
        version_converter.ConvertError,
        checker.ValidationError,
        shape_inference.InferenceError,
    ) as error:
        raise ModelError(
            f"per-channel scales need opset {PER_AXIS_OPSET}, and onnx cannot convert the model "
            f"from opset {opset}: {error}"
        ) from error
    # The converter declares the shapes that it infers. A version of 0 is chosen on saving.
    header = graph.header._replace(ir_version=0)
    kept = {"inputs": graph.inputs, "outputs": graph.outputs, "metadata": graph.metadata}
    return dataclasses.replace(onnx.load(model), header=header, **kept)  # type: ignore[arg-type]


def _fold_constants(graph: Graph) -> Graph:
    """Exporters often reach a weight through Identity, Reshape or Transpose nodes."""
    known, rest = {"", *graph.weights}, []
    for node in graph.nodes:
        plain = lookup(node) is not None or node.op in ("Cast", "ConstantOfShape")
        if plain and node.op != "Dropout" and known.issuperset(node.inputs):
            known.update(node.outputs)
        else:
            rest.append(node)
    read = {name for node in rest for name in node.inputs} | {p.name for p in graph.outputs}
    editor = Editor(graph)
    if names := sorted((read & known) - {"", *graph.weights}):
        values = Network(graph).run({}, names)
        editor.weights.update({name: Constant.of(value) for name, value in values.items()})
    return editor.finish(rest)


def _scale_and_shift(node: Node, layer: Layer, graph: Graph) -> tuple[Array, Array] | None:
    """What a node does to each of a layer's output channels, if it is only that."""
    others = [name for name in node.inputs if name != layer.node.outputs[0]]
    if any(node.outputs[1:]) or any(name not in graph.weights for name in others):
        return None
    values = [graph.weights[name].value for name in others]
    ones, get = np.ones(layer.outputs), node.attributes.get
    if node.op == "BatchNormalization" and not get("training_mode", 0):
        if node.inputs[0] in others or [v.shape for v in values] != [ones.shape] * 4:
            return None
        gain, offset, mean, variance = (value.astype(np.float64) for value in values)
        scale = gain / np.sqrt(variance + get("epsilon", 1e-5))
        return scale, offset - mean * scale
    if node.op not in ("Add", "Mul") or len(values) != 1:
        return None
    (value,), rank = values, layer.weights.ndim
    shape = (1,) * (rank - value.ndim) + value.shape
    if shape not in ((1,) * rank, (1, layer.outputs) + (1,) * (rank - 2)):
        return None
    return (ones * value.ravel(), 0 * ones) if node.op == "Mul" else (ones, ones * value.ravel())


def _scaled(layer: Layer, scale: Array) -> Array:
    w = layer.weights
    if layer.node.op != "ConvTranspose":
        return np.asarray(w * layer.along_axis(scale))
    grouped = w.reshape(layer.repeats, -1, w.shape[1], w[0, 0].size)
    return np.asarray(grouped * scale.reshape(layer.repeats, 1, -1, 1)).reshape(w.shape)


def _fold_scales(graph: Graph) -> Graph:
    editor, readers = Editor(graph), sole_readers(graph)
    nodes: dict[Node, Node | None] = {node: node for node in graph.nodes}
    for node in graph.nodes:
        # A MatMul has no bias, and its channels are not on axis 1.
        if node.op == "MatMul" or (layer := as_layer(node, graph.weights)) is None:
            continue
        while (reader := readers.get(layer.node.outputs[0])) is not None:
            with np.errstate(all="ignore"):
                if (terms := _scale_and_shift(reader, layer, graph)) is None:
                    break
                bias = terms[1] if layer.bias is None else layer.bias * terms[0] + terms[1]
                folded = dataclasses.replace(node, outputs=reader.outputs[:1])
                w, bias = (a.astype(np.float32) for a in (_scaled(layer, terms[0]), bias))
            layer, nodes[reader] = Layer(folded, w, bias, layer.axis), None
        if layer.node is not node:
            assert layer.bias is not None
            inputs = (
                node.inputs[0],
                editor.constant(f"{node.name}.weight", layer.weights),
                editor.constant(f"{node.name}.bias", layer.bias),
            )
            nodes[node] = dataclasses.replace(layer.node, inputs=inputs)
    return editor.finish(filter(None, nodes.values()))
