"""Turn a classifier's dense layers into convolutions, so that it slides over larger images."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from faltung.graph.constants import Constant
from faltung.graph.model import Graph, ModelError, Node, Port
from faltung.graph.primitives import Shape
from faltung.graph.segments import needed, trace_segment
from faltung.graph.trace import Tensor

_RESHAPES = "Flatten", "Reshape", "Squeeze"
_POINTWISE = frozenset(
    {"Abs", "Clip", "Dropout", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu"}
    | {"Relu", "Selu", "Sigmoid", "Tanh"}
)
_BINARY = "Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"


def fully_convolutional(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The graph in which each vector of features is a map of them, one for each window.

    `shapes` are the inputs' shapes that the dense layers were made for. At those, maps are 1x1.
    """
    outputs = [port.name for port in graph.outputs]
    nodes = needed(graph, outputs)
    given = {p.name: Tensor(shapes[p.name], np.dtype(np.float32)) for p in graph.inputs}
    names = [name for node in nodes for name in (*node.inputs, *node.outputs) if name]
    segment = trace_segment(graph, nodes, 0, given, names)
    if segment.cold is not None or segment.stop < len(nodes):
        raise _cannot(segment.cold or nodes[segment.stop])
    rewriter = _Rewriter(graph, segment.live)
    for node in nodes:
        rewriter.visit(node)
    if not rewriter.windows:
        raise ModelError("the network has no dense layer that reads a flattened image")
    for name in outputs:
        if rewriter.windows.get(name, (1, 1)) != (1, 1):
            raise ModelError(f"the output {name!r} is a flattened image, so it cannot slide")

    def free(port: Port, axes: tuple[str | None, ...]) -> Port:
        sizes = port.shape or (None,) * 4
        return port._replace(shape=(*sizes[:2], *axes))

    result = dataclasses.replace(
        graph,
        nodes=tuple(rewriter.nodes.values()),
        inputs=tuple(
            free(p, (f"{p.name}_height", f"{p.name}_width")) if len(shapes[p.name]) == 4 else p
            for p in graph.inputs
        ),
        outputs=tuple(
            free(p, (None, None))
            if p.name in rewriter.windows or len(segment.live[p.name].shape) == 4
            else p
            for p in graph.outputs
        ),
        weights=rewriter.weights,
        overridable=(),
    )
    nodes = needed(result, outputs)
    read = {name for node in nodes for name in node.inputs}
    weights = {name: weight for name, weight in result.weights.items() if name in read}
    return dataclasses.replace(result, nodes=nodes, weights=weights)


def _cannot(node: Node) -> ModelError:
    return ModelError(f"{node} has no fully convolutional form")


def _replaced(node: Node, op: str, inputs: tuple[str, ...], **attributes: object) -> Node:
    return dataclasses.replace(node, op=op, inputs=inputs, attributes=attributes)


class _Rewriter:
    """`windows` has each former matrix, with the size of the patch that one of its rows held."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        self.nodes: dict[str, Node] = {}  # By their first output.
        self.weights = dict(graph.weights)
        self.windows: dict[str, Shape] = {}
        self._graph, self._tensors = graph, tensors

    def visit(self, node: Node) -> None:
        name = node.outputs[0]
        result = self._tensors[name]
        if node.op in _RESHAPES and self._flattens(node.inputs[0], result.shape):
            source = node.inputs[0]
            self.windows[name] = self.windows.get(source, self._tensors[source].shape[2:])
            self._slide_pooling(source)
            node = _replaced(node, "Identity", (source,))
        elif result.constant is None and not self.windows.keys().isdisjoint(node.inputs):
            window = next(self.windows[x] for x in node.inputs if x in self.windows)
            if node.op in ("Gemm", "MatMul"):
                node, window = self._convolution(node, window), (1, 1)
            elif node.op not in _POINTWISE:
                node = self._per_channel(node, window)
            self.windows[name] = window
        self.nodes[name] = node

    def _flattens(self, name: str, result: Shape) -> bool:
        shape = self._tensors[name].shape
        if self._tensors[name].constant or not (len(shape) == 4 or name in self.windows):
            return False
        return len(result) == 2 and result[0] == shape[0]

    def _slide_pooling(self, name: str) -> None:
        """A mean of the whole map would merge all the windows into one."""
        node = self.nodes.get(name)
        if node is None or node.op not in ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean"):
            return
        shape = self._tensors[node.inputs[0]].shape
        if self._tensors[name].shape == (*shape[:2], 1, 1):
            op = "MaxPool" if node.op == "GlobalMaxPool" else "AveragePool"
            self.nodes[name] = _replaced(node, op, node.inputs[:1], kernel_shape=shape[2:])

    def _reshaped(
        self, node: Node, name: str, shape: Shape, factor: float = 1, *, transpose: bool = False
    ) -> str:
        """A new weight, since another node may read the constant as it is."""
        if (constant := self._tensors[name].constant) is None:
            raise _cannot(node)
        dtype = self._graph.weights.get(name, constant).dtype
        values = (constant.value.T if transpose else constant.value) * factor
        while name in self._tensors or name in self.weights:
            name += "_conv"
        self.weights[name] = Constant.of(np.ascontiguousarray(values, dtype).reshape(shape))
        return name

    def _convolution(self, node: Node, window: Shape) -> Node:
        (x, w, *bias), option = filter(None, node.inputs), node.attributes.get
        shape = self._tensors[node.outputs[0]].shape
        if x not in self.windows or len(shape) != 2 or option("transA", 0):
            raise _cannot(node)
        kernel = shape[1], -1, *window
        inputs = [
            self._reshaped(node, w, kernel, option("alpha", 1), transpose=not option("transB", 0))
        ]
        for name in bias:
            self._check_vector(node, name)
            inputs.append(self._reshaped(node, name, (-1,), option("beta", 1)))
        return _replaced(node, "Conv", (x, *inputs), kernel_shape=window)

    def _check_vector(self, node: Node, name: str) -> None:
        channels = self._tensors[node.outputs[0]].shape[-1]
        if self._tensors[name].shape not in ((channels,), (1, channels)):
            raise _cannot(node)

    def _per_channel(self, node: Node, window: Shape) -> Node:
        if window != (1, 1):
            raise _cannot(node)
        if node.op == "BatchNormalization":
            return node
        if node.op in ("Softmax", "LogSoftmax") and node.attributes.get("axis", 1) in (1, -1):
            if node.opset < 13:  # which would normalize over the positions too
                raise ModelError(f"{node} needs opset 13 or later to run on a map")
            return _replaced(node, node.op, node.inputs, axis=1)
        if node.op not in _BINARY:
            raise _cannot(node)
        inputs = list(node.inputs)
        for index, name in enumerate(inputs):
            if self.windows.get(name) != window and self._tensors[name].shape not in ((), (1,)):
                self._check_vector(node, name)
                inputs[index] = self._reshaped(node, name, (-1, 1, 1))
        return dataclasses.replace(node, inputs=tuple(inputs))
