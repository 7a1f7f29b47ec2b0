"""Collects the nodes and weights of each layer, and follows their shapes at the default size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from faltung.formats.caffe import schema, weights
from faltung.formats.caffe.weights import FLOAT
from faltung.graph.constants import Array, Constant
from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import axis_of
from faltung.graph.operators.registry import OPERATORS
from faltung.graph.primitives import Shape
from faltung.graph.trace import Tensor, Trace, check_size

# The first to say that no pooling window starts in the end padding, as in Caffe.
OPSET = 22

Rule = Callable[..., str | Sequence[str]]
R = TypeVar("R", bound=Rule)

# An operand is a tensor's name, a float32 number, a list of int64, or an array.
Operand = str | float | list[int] | Array


class LayerType(NamedTuple):
    """`rule(builder, layer, *bottoms)` gives the tops. `most` is None for any number of bottoms."""

    rule: Rule
    least: int
    most: int | None


LAYERS: dict[str, LayerType] = {}


def translates(*types: str, least: int = 1, most: int | None = 1) -> Callable[[R], R]:
    """Register the rule for some types of layer, and how many bottoms they take."""

    def register(rule: R) -> R:
        LAYERS.update(dict.fromkeys(types, LayerType(rule, least, most)))
        return rule

    return register


class Names(set[str]):
    """Names that are taken."""

    def claim(self, wanted: str) -> str:
        """Take this name, or else the same with a number after it."""
        name, count = wanted, 1
        while name in self:
            count += 1
            name = f"{wanted}_{count}"
        self.add(name)
        return name


class Builder:
    """A graph under construction. Rules must put no size in it that another input could change."""

    def __init__(
        self,
        inputs: Mapping[str, Shape],
        reserved: Iterable[str],
        blobs: Mapping[str, Sequence[Any]] | None,
        seed: int | None,
    ) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, Constant] = {}
        self.labels: set[str] = set()
        self.names = Names([*inputs, *reserved])
        self._tensors = {name: Tensor(shape, FLOAT) for name, shape in inputs.items()}
        self._blobs, self._seed = blobs, seed
        self._node_names = Names()
        self._literals: dict[tuple[str, Shape, bytes], str] = {}
        self._shared: dict[str, str] = {}
        self._layer: Any = None
        self._taken = 0  # How many of its blobs the layer has asked for.

    def translate(self, layer: Any, bottoms: Sequence[str], tops: Sequence[str]) -> None:
        """Add a layer's nodes. Those that give its tops bear its name."""
        rule, least, most = LAYERS[layer.type]
        if not least <= len(bottoms) <= (most or len(bottoms)):
            raise ModelError(f"it cannot take {len(bottoms)} bottoms")
        self._layer, self._taken, start = layer, 0, len(self.nodes)
        result = rule(self, layer, *bottoms)
        results = [result] if isinstance(result, str) else result
        if len(results) != len(tops):
            raise ModelError(f"it gives {len(results)} tops, but the file names {len(tops)}")
        if len(saved := self._saved()) > self._taken:
            raise ModelError(f"it has {self._taken} weights, but the caffemodel has {len(saved)}")
        renamed = {
            self.add("Identity", name) if name in bottoms else name: top
            for name, top in zip(results, tops, strict=True)
        }
        for name, top in renamed.items():
            self._tensors[top] = self._tensors[name]
        for index, node in enumerate(self.nodes[start:], start):
            name = node.name if renamed.keys().isdisjoint(node.outputs) else layer.name
            outputs = tuple(renamed.get(output, output) for output in node.outputs)
            name = self._node_names.claim(name)
            self.nodes[index] = dataclasses.replace(node, name=name, outputs=outputs)

    def shape(self, name: str) -> Shape:
        """A tensor's shape at the default size."""
        return self._tensors[name].shape

    def axis(self, name: str, axis: int) -> int:
        """An axis of a tensor, counted from the front."""
        return axis_of(axis, len(self.shape(name)))

    def add(
        self, op: str, *operands: Operand, shape: Shape | None = None, **attributes: Any
    ) -> str:
        """A node's one output. `shape` is for operators whose rule cannot tell it."""
        node = self._node(op, operands, 1, attributes)
        if shape is None:
            self._infer(node)
        else:
            self._tensors[node.outputs[0]] = Tensor(shape, FLOAT)
        return node.outputs[0]

    def add_several(self, op: str, x: str, count: int, **attributes: Any) -> tuple[str, ...]:
        """The outputs of a node that has `count` of them."""
        node = self._node(op, [x], count, attributes)
        self._infer(node)
        return node.outputs

    def _node(
        self, op: str, operands: Iterable[Operand], count: int, attributes: dict[str, Any]
    ) -> Node:
        inputs = tuple(x if isinstance(x, str) else self._literal(x) for x in operands)
        outputs = tuple(self.names.claim(f"{self._layer.name}/{op}") for _ in range(count))
        self.nodes.append(Node(op, outputs[0], inputs, outputs, attributes, OPSET))
        return self.nodes[-1]

    def _infer(self, node: Node) -> None:
        trace = Trace()
        trace.node = node
        results = OPERATORS[node.op].expand(trace, node, [self._tensors[x] for x in node.inputs])
        self._tensors.update(zip(node.outputs, results, strict=False))

    def _literal(self, value: float | list[int] | Array) -> str:
        """A node and not a weight, so that the weights are exactly Caffe's."""
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, list) else FLOAT)
        key = value.dtype.str, value.shape, value.tobytes()
        if key not in self._literals:
            name = self._literals[key] = self._node("Constant", (), 1, {"value": value}).outputs[0]
            self._tensors[name] = Tensor.of(Constant.of(value))
        return self._literals[key]

    def _saved(self) -> Sequence[Any]:
        return (self._blobs or {}).get(self._layer.name, ())

    def _stored(self, index: int, shape: Shape, role: str) -> Array:
        if index >= len(saved := self._saved()):
            raise ModelError(f"the caffemodel has no {role} for it")
        return weights.stored(saved[index], shape, role)

    def weight(self, role: str, shape: Shape, filler: Any, factor: float = 1) -> str:
        """The layer's next blob, named `layer.role` unless an earlier layer shares it.

        A number stands for a constant filler. Stored values are multiplied by `factor`.
        """
        index, layer = self._taken, self._layer
        self._taken += 1
        if min(shape, default=1) < 1:
            raise ModelError(f"its {role} would have the empty shape {shape}")
        check_size(shape, f"its {role}")
        spec = layer.param[index] if index < len(layer.param) else None
        if spec is not None and spec.name in self._shared:
            return self._share(spec, shape)
        name = self.names.claim(f"{layer.name}.{role}")
        if self._saved():
            constant = Constant.of(self._stored(index, shape, role) * np.float32(factor))
        elif self._seed is not None:
            if isinstance(filler, float):
                filler = type(layer.prelu_param.filler)(value=filler)
            constant = weights.filled(name, shape, filler, self._seed)
        elif self._blobs is None:
            constant = weights.absent(name, shape)
        else:
            raise ModelError("the caffemodel has no weights for it; a seed would apply its fillers")
        self.weights[name], self._tensors[name] = constant, Tensor.of(constant)
        if spec is not None and spec.name:
            self._shared[spec.name] = name
        return name

    def _share(self, spec: Any, shape: Shape) -> str:
        name = self._shared[spec.name]
        if (found := self.shape(name)) == shape:
            return name
        if schema.chosen(spec, "share_mode") == "STRICT" or math.prod(found) != math.prod(shape):
            raise ModelError(f"it needs shape {shape}, but the shared {spec.name!r} has {found}")
        return self.add("Reshape", name, list(shape))

    def statistics(self, channels: int) -> tuple[str, str]:
        """A batch norm's mean and variance. The file holds sums, and then their count."""
        count = self._stored(2, (1,), "count").item() if self._saved() else 0
        factor = 1 / count if count else 0
        mean, variance = (self.weight(r, (channels,), 0.0, factor) for r in ("mean", "variance"))
        self._taken += 1
        return mean, variance
