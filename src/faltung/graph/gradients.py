"""Reverse differentiation: the backward pass as more calls in the trace of the forward pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from faltung.graph import cold, passes, segments
from faltung.graph.constants import Constant
from faltung.graph.model import Graph, ModelError, Node
from faltung.graph.operators import lookup
from faltung.graph.primitives import Broadcast, NoGradientError, Reduce, Shape
from faltung.graph.trace import NATIVE_TYPES, Call, NotNativeError, Tensor, Trace
from faltung.workload import ShapeError

# Their results are integers or booleans, through which no gradient flows.
_DISCRETE = frozenset(
    {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN"}
)
_FLOAT_CODES = 1, 10, 11, 16  # ONNX's float32, float16, float64 and bfloat16

# The names of tensors that are not the model's. No file has a reason to hold a NUL.
LOSS = "\0loss"


def gradient_name(name: str) -> str:
    """The name under which a `Backward` gives the gradient of a tensor."""
    return f"\0gradient of {name}"


def seed_name(name: str) -> str:
    """The name under which a `Backward` is fed the gradient that the caller supplies."""
    return f"\0seed of {name}"


def losses_of(graph: Graph) -> dict[str, float]:
    """The weight of each tensor in the loss: as the model declares, or 1 for its only output."""
    if losses := dict(graph.losses):
        return losses
    if len(graph.outputs) != 1:
        raise ValueError(
            f"the model has {len(graph.outputs)} outputs and no loss: give output_grads"
        )
    return {graph.outputs[0].name: 1.0}


def differentiable(graph: Graph, fed: Iterable[str]) -> tuple[str, ...]:
    """The floating-point weights, and those of the `fed` inputs that are declared so."""
    types = {name: weight.dtype for name, weight in graph.weights.items()}
    types |= {p.name: p.dtype for p in graph.inputs if p.name in fed and p.dtype is not None}
    return tuple(name for name, dtype in types.items() if dtype.kind == "f")


def _carried(node: Node) -> list[str]:
    """The inputs that a node could pass a gradient to."""
    operator = lookup(node)
    if (
        node.op in _DISCRETE
        or (node.op == "Cast" and node.attributes.get("to") not in _FLOAT_CODES)
        or (operator and operator.reads_only_shapes)
    ):
        return []
    parameters = operator.parameters if operator else ()
    return [name for i, name in enumerate(node.inputs) if name and i not in parameters]


def _reached(nodes: Sequence[Node], targets: Iterable[str]) -> set[str]:
    """The tensors that a gradient can flow to, unlike labels or the scales of a resize."""
    reached = set(targets)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(_carried(node))
    return reached


def _stages(nodes: Sequence[Node], wrt: Iterable[str]) -> tuple[list[Node], list[Node]]:
    """The nodes that carry no gradient from `wrt`, and those that do.

    The first may need a result of the second, for its shape or to compare it. They then get copies
    of the nodes that lead to it, which cost nothing at run time if only shapes are read.
    """
    active, late = set(wrt), []
    for node in nodes:
        if not active.isdisjoint(_carried(node)):
            late.append(node)
            active.update(node.outputs)
    copies = {name: f"\0copy of {name}" for node in late for name in node.outputs if name}
    early, read, valued = [], set[str](), set[str]()
    for node in reversed(nodes):
        if is_copy := any(name in copies for name in node.outputs):
            if read.isdisjoint(node.outputs):
                continue
            if node.op == "Dropout" and any(node.inputs[2:]) and valued.intersection(node.outputs):
                raise ModelError(
                    f"{node} feeds a node without a gradient rule, which needs its mask"
                )
        read.update(node.inputs)
        operator = lookup(node)
        reads_values = not (operator and operator.reads_only_shapes)
        if reads_values and (not is_copy or valued.intersection(node.outputs)):
            valued.update(node.inputs)
        early.append(_renamed(node, copies))
    return early[::-1], late


def _renamed(node: Node, names: Mapping[str, str]) -> Node:
    inputs, outputs = (
        tuple([names.get(n, n) for n in side]) for side in (node.inputs, node.outputs)
    )
    same = (inputs, outputs) == (node.inputs, node.outputs)
    return node if same else dataclasses.replace(node, inputs=inputs, outputs=outputs)


def _summed(t: Trace, x: Tensor, shape: Shape) -> Tensor:
    """The gradient of a tensor of `shape`, from that of its broadcast form."""
    sizes = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size != x.shape[axis])
    return t.reshape(t.apply(Reduce("sum", axes), x) if axes else x, shape)


def _filled(t: Trace, number: float, like: Tensor) -> Tensor:
    return t.apply(Broadcast(like.shape), t.scalar(number, like.dtype))


def backpropagate(
    t: Trace, calls: Sequence[Call], seeds: Iterable[tuple[Tensor, Tensor]], wrt: Sequence[Tensor]
) -> list[Tensor]:
    """Record in `t` the gradients of `wrt`, from those of some results of the `calls`."""
    active, gradients = set(wrt), dict[Tensor, Tensor]()
    for call in calls:
        if call.differentiable and not active.isdisjoint(call.inputs):
            active.add(call.output)

    def add(x: Tensor, dx: Tensor) -> None:
        gradients[x] = t.compute("add", gradients[x], dx) if x in gradients else dx

    for y, seed in seeds:
        if y in active and 0 not in y.shape:
            add(y, seed)
    for call in reversed(calls):
        if (dy := gradients.get(call.output)) is None:
            continue
        t.node = call.node
        for index, x in enumerate(call.inputs):
            if x in active:
                try:
                    add(x, _summed(t, call.primitive.gradient(t, call, dy, index), x.shape))
                except (NoGradientError, NotNativeError):
                    raise _no_rule(call.node) from None
    return [gradients.get(x) or _filled(t, 0, x) for x in wrt]


def _no_rule(node: Node) -> ModelError:
    why = " for these types, sizes and attributes" if lookup(node) else ""
    return ModelError(f"{node} lies on the way from wrt to the loss, but has no gradient rule{why}")


class Backward:
    """One request for gradients, as a `graph` whose `outputs` an engine computes with `trace`.

    The targets are tensors whose gradients are fed under `seed_name`, or with none, the losses.
    Nodes that carry no gradient come first, and may be cold. All others share
    the last segment with the backward pass.

    `wrt` lacks the weights and feeds that the targets do not depend on smoothly. Weights that it
    has must be fed.
    """

    def __init__(
        self, graph: Graph, fed: Collection[str], wrt: Iterable[str], targets: Sequence[str] = ()
    ) -> None:
        self._losses = {} if targets else losses_of(graph)
        self._targets = tuple(targets or self._losses)
        wrt = tuple(wrt)
        nodes = segments.needed(graph, (*self._targets, *wrt), fed)
        reached = _reached(nodes, self._targets)
        inner = {name for node in nodes for name in node.outputs}.difference(fed)
        self.wrt = tuple(name for name in wrt if name in reached or name in inner)

        early, late = _stages(nodes, self.wrt)
        self._early = len(early)
        self.outputs = (*map(gradient_name, self.wrt), *([LOSS] if self._losses else []))
        reads = *self._targets, *self.wrt, *map(seed_name, targets)
        last = Node("Gradient", "gradients", reads, self.outputs, {}, 1, "faltung")
        self.graph = dataclasses.replace(graph, nodes=(*early, *late, last))

    def trace(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        start: int,
        live: Mapping[str, Tensor],
        _outputs: Collection[str],
    ) -> segments.Segment:
        """As `segments.trace_segment`."""
        return self._trace(graph, nodes, start, live)[0]

    def _trace(
        self, graph: Graph, nodes: Sequence[Node], start: int, live: Mapping[str, Tensor]
    ) -> tuple[segments.Segment, list[Call]]:
        """The next segment, and those of its calls that are the backward pass."""
        *forward, last = nodes
        traced = segments.trace_segment(graph, forward, start, live, last.inputs, self.wrt)
        if traced.cold is None and traced.stop == len(forward):
            return self._differentiate(traced, last, len(nodes))
        position = traced.stop - (traced.cold is not None)
        if position < self._early:
            return traced, []
        if traced.cold is not None:
            raise _no_rule(traced.cold)
        if start == self._early:
            raise ModelError(
                f"{nodes[position]} takes a size or a setting from the values of a tensor that "
                "is differentiated"
            )
        # The node may be waiting for an early one's result.
        later = {name for node in nodes[self._early :] for name in node.inputs}
        kept = sorted(later.difference(graph.weights).union(last.inputs))
        return segments.trace_segment(graph, nodes[: self._early], start, live, kept), []

    def _differentiate(
        self, traced: segments.Segment, last: Node, stop: int
    ) -> tuple[segments.Segment, list[Call]]:
        t, tensors, seeds = Trace(), traced.live, []
        results: dict[str, Tensor] = {}
        t.node = last
        for name in (*self.wrt, *self._targets):
            if (dtype := tensors[name].dtype) not in NATIVE_TYPES:
                raise TypeError(f"tensor {name!r} has the type {dtype}, and so no gradient")
        for name in self._targets:
            y = tensors[name]
            if self._losses:
                seed = _filled(t, self._losses[name], y)
                results[LOSS] = self._with_loss(t, name, y, results.get(LOSS))
            elif (seed := tensors[seed_name(name)]).shape != y.shape:
                raise ShapeError(
                    f"output_grads[{name!r}] must have shape {y.shape}, not {seed.shape}"
                )
            elif seed.dtype != y.dtype:
                raise TypeError(f"output_grads[{name!r}] must be {y.dtype}, not {seed.dtype}")
            seeds.append((y, seed))
        first = len(t.calls)
        gradients = backpropagate(t, traced.calls, seeds, [tensors[name] for name in self.wrt])
        results.update(zip(map(gradient_name, self.wrt), gradients, strict=True))
        segment = segments.Segment(traced.calls + t.calls, results, stop, None)
        return segment, passes.prune(t.calls[first:], gradients)

    def _with_loss(self, t: Trace, name: str, y: Tensor, total: Tensor | None) -> Tensor:
        if math.prod(y.shape) != 1 and not (self.graph.losses and math.prod(y.shape)):
            raise ValueError(f"{name!r} has shape {y.shape}, so it is no loss: give output_grads")
        term = t.compute("multiply", _summed(t, y, ()), self._losses[name])
        return term if total is None else t.compute("add", total, term)


class BackwardPass(NamedTuple):
    """The calls in order, each on behalf of its forward node, and the gradients by name."""

    calls: list[Call]
    gradients: dict[str, Tensor]


def backward_calls(
    graph: Graph, shapes: Mapping[str, Shape], wrt: Iterable[str] | None = None
) -> BackwardPass:
    """The backward pass for inputs of these shapes. It compiles nothing and reads no large weight.

    It starts from the model's losses, or without any, from all its float outputs. `wrt`
    is by default every floating-point weight and input.
    """
    types = {p.name: p.dtype for p in graph.inputs if p.dtype and p.dtype != np.float16}
    live = {name: Tensor(shape, types.get(name, NATIVE_TYPES[0])) for name, shape in shapes.items()}
    floats = (port for port in graph.outputs if port.dtype is None or port.dtype.kind == "f")
    losses = dict(graph.losses) or {port.name: 1.0 for port in floats}
    graph = dataclasses.replace(graph, losses=losses)
    backward = Backward(graph, shapes, differentiable(graph, shapes) if wrt is None else wrt)
    for name in set(backward.wrt).intersection(graph.weights):
        weight = graph.weights[name]
        live[name] = Tensor(weight.shape, np.promote_types(weight.dtype, np.float32))
    graph = dataclasses.replace(
        backward.graph, weights={n: w for n, w in graph.weights.items() if n not in live}
    )
    settings, start = segments.parameters(graph.nodes, graph.weights), 0

    def stand_in(x: Tensor) -> Constant:
        return x.constant or Constant.of(np.ones(x.shape, x.dtype))

    while True:
        live |= {n: Tensor.of(stand_in(x)) for n, x in live.items() if n in settings}
        segment, calls = backward._trace(graph, graph.nodes, start, live)
        live, start = segment.live, segment.stop
        if start == len(graph.nodes):
            return BackwardPass(calls, {name: live[gradient_name(name)] for name in backward.wrt})
        if node := segment.cold:  # Only running it tells the shapes of its results.
            read = {n: graph.weights.get(n) or stand_in(live[n]) for n in node.inputs if n}
            results = cold.evaluate(node, {name: x.value for name, x in read.items()})
            live |= {
                n: Tensor(y.shape, y.dtype) for n, y in zip(node.outputs, results, strict=True)
            }
