"""Traces a whole graph node by node, and on past the nodes that primitives cannot express."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from faltung.graph import cold
from faltung.graph.constants import Array, Constant
from faltung.graph.model import Graph, ModelError, Node, Port
from faltung.graph.operators import lookup
from faltung.graph.operators.arguments import axis_of, integer, integers
from faltung.graph.primitives import Elementwise, Primitive, Reduce, Reshape, Shape, Transpose
from faltung.graph.segments import is_random, trace_segment
from faltung.graph.trace import NATIVE_TYPES, Call, Tensor, widened_type
from faltung.workload import ShapeError

# Each of their results depends on the same position of the inputs, whoever computes it.
_POINTWISE = frozenset(
    {"Cast", "CastLike", "Where", "Clip", "Floor", "Ceil", "Round", "Sign", "Sin", "Cos", "Mod"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"}
    | {"And", "Or", "Xor", "Not", "Add", "Sub", "Mul", "Div", "Max", "Min", "ThresholdedRelu"}
)
_QUANTIZING = "QuantizeLinear", "DequantizeLinear"


@dataclass(frozen=True)
class Opaque(Primitive):
    """Stands for a node of which only the result's shape is known."""

    to: Shape

    def shape(self, *_: Shape) -> Shape:
        return self.to


class NodeStep(NamedTuple):
    """A node with those of its tensors whose shapes are known. It is `native` if it has a trace."""

    node: Node
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    calls: list[Call]
    native: bool


def declared_shape(graph: Graph, port: Port) -> Shape | None:
    """An input's shape if the model fixes it, with a batch of 1 if it leaves that free."""
    if port.name in graph.default_shapes:
        return graph.default_shapes[port.name]
    sizes = [s if isinstance(s, int) or axis else 1 for axis, s in enumerate(port.shape or ())]
    fixed = tuple(size for size in sizes if isinstance(size, int))
    return fixed if port.shape is not None and len(fixed) == len(sizes) else None


def input_shapes(graph: Graph, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of each input: as given, or else as declared but with the first one's batch."""
    if unknown := given.keys() - {port.name for port in graph.inputs}:
        raise ValueError(f"the model has no input named {min(map(repr, unknown))}")
    shapes: dict[str, Shape] = {}
    for port in graph.inputs:
        if (shape := given.get(port.name, declared_shape(graph, port))) is None:
            raise ValueError(f"the model leaves the shape of {port.name!r} open: give one")
        if port.shape is not None and len(shape) != len(port.shape):
            raise ShapeError(f"{port.name!r} has {len(port.shape)} axes, so not the shape {shape}")
        first = graph.inputs[0]
        if shapes and shape and port.name not in given:
            batch = (declared_shape(graph, first) or first.shape or ())[:1]
            if batch in (shape[:1], (port.shape or ())[:1]):
                shape = shapes[first.name][:1] + shape[1:]
        shapes[port.name] = shape
    return shapes


def input_tensors(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """The inputs that have shapes, in the types that they are computed in."""
    return {
        port.name: Tensor(shapes[port.name], widened_type(port.dtype or NATIVE_TYPES[0]))
        for port in graph.inputs
        if port.name in shapes
    }


def walk(graph: Graph, nodes: Iterable[Node], given: Mapping[str, Tensor]) -> Iterator[NodeStep]:
    """Trace the nodes in order. A `ShapeError` names the first that the sizes do not suit."""
    tensors = dict(given)
    for node in nodes:
        inputs: dict[str, Tensor] = {}
        for name in node.inputs:
            if name not in tensors and (weight := graph.weights.get(name)):
                tensors[name] = Tensor.of(weight)
                if weight.dtype.char == "e":
                    tensors[name] = tensors[name].cast(NATIVE_TYPES[0])
            if name in tensors:
                inputs[name] = tensors[name]
        if inputs.keys() >= set(filter(None, node.inputs)):
            step = _traced(graph, node, inputs) or _inferred(node, inputs)
        else:
            step = NodeStep(node, inputs, {}, [], native=False)
        tensors.update(step.outputs)
        yield step


def _traced(graph: Graph, node: Node, inputs: dict[str, Tensor]) -> NodeStep | None:
    # A node without a rule is evaluated only on short lists, which may be part of a shape.
    if lookup(node) is None and (
        any(not x.constant or math.prod(x.shape) > cold.PARAMETER_ELEMENTS for x in inputs.values())
        or cold.unsupported([node])
    ):
        return None
    segment = trace_segment(graph, (node,), 0, inputs, list(filter(None, node.outputs)))
    if segment.cold is not None or not segment.stop:
        return None
    return NodeStep(node, inputs, segment.live, segment.calls, native=True)


def _inferred(node: Node, inputs: dict[str, Tensor]) -> NodeStep:
    outputs, calls = cold.predicted(node, inputs), []
    for name, y in outputs.items():
        if inputs and all(x.constant for x in inputs.values()) and not is_random(node):
            y.constant = _deferred(node, inputs, name, y)
        else:
            calls += _stand_ins(node, tuple(inputs.values()), y)
    return NodeStep(node, inputs, outputs, calls, native=False)


def _deferred(node: Node, inputs: Mapping[str, Tensor], name: str, y: Tensor) -> Constant:
    """A result of weights, such as their dequantized form. Equal requests share it."""
    constants = {key: x.constant for key, x in inputs.items() if x.constant}
    first, *others = constants.values()
    return first.derive(
        _Result(node, tuple(constants), name), *others, shape=y.shape, dtype=y.dtype
    )


@dataclass(frozen=True)
class _Result:
    node: Node
    inputs: tuple[str, ...]
    output: str

    def __call__(self, *arrays: Array) -> Array:
        if cold.unsupported([self.node]):
            raise ModelError(f"{self.node} cannot be run")
        results = cold.evaluate(self.node, dict(zip(self.inputs, arrays, strict=True)))
        return results[self.node.outputs.index(self.output)]


def _stand_ins(node: Node, inputs: tuple[Tensor, ...], y: Tensor) -> list[Call]:
    """Calls with the receptive field of a node that NumPy runs."""
    op = None if node.domain else node.op
    if op in _POINTWISE or (op in _QUANTIZING and all(x.constant for x in inputs[1:])):
        return [Call(Elementwise(node.op), inputs, y, node)]
    if op == "Transpose":
        order = integers(node, "perm", default=tuple(range(len(y.shape)))[::-1])
        return [Call(Transpose(order), inputs, y, node)]
    if op in ("ArgMax", "ArgMin"):
        reduce = Reduce("max", (axis_of(integer(node, "axis", 0), len(inputs[0].shape)),))
        kept = Tensor(reduce.shape(inputs[0].shape), y.dtype)
        return [Call(reduce, inputs, kept, node), Call(Reshape(y.shape), (kept,), y, node)]
    return [Call(Opaque(y.shape), inputs, y, node)]
