"""Traces a graph in stretches, which end where a node needs NumPy or a value computed so far."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.graph import cold
from faltung.graph.constants import Constant
from faltung.graph.model import Graph, ModelError, Node
from faltung.graph.operators import lookup
from faltung.graph.trace import Call, NotNativeError, Tensor, Trace, check_size, remembered
from faltung.workload import ShapeError

# 2 GiB of float32, five times VGG's largest layer.
FOLD_LIMIT = 2**29

_RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)


class Segment(NamedTuple):
    """Run `calls`, then the `cold` node if there is one, then trace on from `nodes[stop]`.

    `live` holds the tensors that the cold node, later nodes and the outputs need, less the weights
    that are not outputs. Several names may share one tensor, and it may be one that was given.
    """

    calls: list[Call]
    live: dict[str, Tensor]
    stop: int
    cold: Node | None


def _reads(node: Node) -> Iterator[str]:
    return filter(None, node.inputs)


class _Ordered(tuple[Node, ...]):
    """Nodes that are indexed once for all their segments, of which each node may end one."""

    @functools.cached_property
    def last_reads(self) -> dict[str, int]:
        """The position of each tensor's last reader."""
        return {name: index for index, node in enumerate(self) for name in _reads(node)}


def needed(graph: Graph, outputs: Iterable[str], given: Collection[str] = ()) -> tuple[Node, ...]:
    """The nodes that these tensors depend on, in the graph's order, if some are `given`."""
    wanted = set(outputs).difference(given)
    known = {name for node in graph.nodes for name in node.outputs if name}
    known.update(graph.weights, (port.name for port in graph.inputs))
    if unknown := wanted - known:
        raise ValueError(f"the model has no tensor named {', '.join(sorted(map(repr, unknown)))}")
    nodes = []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(name for name in node.inputs if name and name not in given)
    return tuple(reversed(nodes))


def dequantizing_late(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes with each DequantizeLinear just before its first reader.

    Files list those of the weights first, where a segment's end would part them from their layers.
    """
    waiting = {name: n for n in nodes if n.op == "DequantizeLinear" for name in n.outputs}
    ordered: list[Node] = []

    def place(node: Node) -> None:
        for name in _reads(node):
            if name in waiting:
                place(waiting.pop(name))
        ordered.append(node)

    for node in nodes:
        if node.op != "DequantizeLinear":
            place(node)
    return _Ordered([*ordered, *waiting.values()])


def parameters(nodes: Iterable[Node], weights: Collection[str]) -> frozenset[str]:
    """The tensors whose values some rule reads, and those computed from shapes and weights alone.

    Whichever of them are live must be given to `trace_segment` as constants.
    """
    read: set[str] = set()
    static: set[str] = set()
    for node in nodes:
        if operator := lookup(node):
            read.update(name for i, name in enumerate(node.inputs) if i in operator.parameters)
        known = all(name in static or name in weights for name in _reads(node))
        if (operator and operator.reads_only_shapes) or (known and not is_random(node)):
            static.update(node.outputs)
    return frozenset((read | static) - {""})


def trace_segment(
    graph: Graph,
    nodes: Sequence[Node],
    start: int,
    live: Mapping[str, Tensor],
    outputs: Collection[str],
    watched: Collection[str] = (),
) -> Segment:
    """Trace from `nodes[start]` to the end, through the first cold node, or up to the first node
    with a parameter that is not constant.

    Each `watched` name gets a tensor of its own that is not constant.
    """
    t, tensors, watched = Trace(), _Tensors(graph.weights, live), frozenset(watched)
    for name in watched.intersection(live):
        if live[name].constant is not None and start:
            t.node = nodes[start - 1]
            tensors[name] = t.distinct(live[name])

    def until(index: int, cold_node: Node | None = None) -> Segment:
        last = (nodes if isinstance(nodes, _Ordered) else _Ordered(nodes)).last_reads
        names = [n for n in tensors if last.get(n, -1) >= index and n not in graph.weights]
        names += outputs
        kept = {name: tensors[name] for name in names if name in tensors or name in graph.weights}
        return Segment(t.calls, kept, index + (cold_node is not None), cold_node)

    for index in range(start, len(nodes)):
        node = t.node = nodes[index]
        operator, recorded = lookup(node), len(t.calls)
        results: Sequence[Tensor] | None = None
        try:
            inputs = [tensors[name] if name else None for name in node.inputs]
            if operator is not None:
                if operator.parameters and operator.waits_for(inputs):
                    return until(index)
                results = operator.expand(t, node, inputs)
        except NotNativeError:
            del t.calls[recorded:]
        except (ShapeError, ModelError) as error:
            raise type(error)(f"{node}: {error}") from None
        if results is None:
            results = _fold(node, {name: tensors[name] for name in _reads(node)})
        if results is None:
            return until(index, node)
        tensors.update(zip(node.outputs, results, strict=False))
        tensors.pop("", None)
        for name in watched.intersection(node.outputs):
            tensors[name] = t.distinct(tensors[name])
    return until(len(nodes))


class _Tensors(dict[str, Tensor]):
    """Tensors by name. Weights join on first use, with float16 made float32."""

    def __init__(self, weights: Mapping[str, Constant], live: Mapping[str, Tensor]) -> None:
        super().__init__(live)
        self.weights = weights
        for name, tensor in live.items():
            check_size(tensor.shape, f"tensor {name!r}")

    def __missing__(self, name: str) -> Tensor:
        if (weight := self.weights.get(name)) is None:
            raise ModelError(f"nothing provides its input {name!r}")
        tensor = Tensor.of(weight)
        if weight.dtype.char == "e":
            tensor = tensor.cast(np.dtype(np.float32))
        self[name] = tensor
        return tensor


def _inner_operators(graphs: Iterable[Any]) -> Iterator[str]:
    for graph in graphs:
        for node in getattr(graph, "node", ()):
            yield node.op_type
            yield from _inner_operators(attribute.g for attribute in node.attribute)


def is_random(node: Node) -> bool:
    """Whether its results may differ from run to run."""
    return node.op in _RANDOM or not _RANDOM.isdisjoint(_inner_operators(node.attributes.values()))


def _fold(node: Node, inputs: Mapping[str, Tensor]) -> Sequence[Tensor] | None:
    """The reference's results as constants, or None if they are not constant tensors."""
    given = list(inputs.values())
    if any(x.constant is None for x in given) or is_random(node):
        return None

    def check(elements: int) -> None:
        if elements > FOLD_LIMIT:
            raise ShapeError(
                f"{node}: a constant of {elements:,} elements is too large to compute; "
                f"the limit is {FOLD_LIMIT:,}"
            )

    def compute() -> Sequence[Tensor] | None:
        check(max((math.prod(x.shape) for x in given), default=0))
        constants = {name: x.constant for name, x in inputs.items() if x.constant}
        arrays = {name: constant.value for name, constant in constants.items()}
        for result in cold.predicted(node, inputs).values():
            check(math.prod(result.shape))
        results = cold.evaluate(node, arrays)
        if not all(isinstance(result, np.ndarray) for result in results):
            return None
        # Each result holds the inputs, and so the place where it is remembered.
        return [Tensor.of(_holding(result, constants)) for result in results]

    return remembered(node, given, compute)


def _holding(array: Any, others: object) -> Constant:
    held = array, others
    return Constant(array.shape, array.dtype, lambda: held[0])
