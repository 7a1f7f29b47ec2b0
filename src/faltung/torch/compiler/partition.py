"""Finds the largest parts of a pure ATen graph that the runtime can run in one call each."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from faltung.torch.compiler.rules import PRODUCTS, RULES, SPLITS
from faltung.torch.compiler.sizes import Sizes, fixed, value_of
from faltung.torch.compiler.writer import UntranslatableError, Writer
from faltung.torch.sharing import DTYPES


class Part(NamedTuple):
    """Translated nodes, with the tensors that they read and those that others read."""

    writer: Writer
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def is_servable(value: Any, sizes: Sizes) -> bool:
    """Whether the runtime can hold a tensor."""
    return (
        isinstance(value, Tensor)
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and value.dtype in DTYPES
        and all(sizes.knows(size) and fixed(size) != 0 for size in value.shape)
    )


def _call(node: fx.Node) -> fx.Node:
    """The call that a node is, or that it takes one result of."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [x for x in _call(node).all_input_nodes if isinstance(value_of(x), Tensor)]


def _write(writer: Writer, node: fx.Node) -> None:
    writer.current = node
    writer.rename(RULES[node.target](writer, *node.args, **node.kwargs), node.name)


def _translates(node: fx.Node, sizes: Sizes) -> bool:
    if node.op != "call_function" or node.target not in RULES:
        return False
    if not all(is_servable(value_of(x), sizes) for x in (node, *_tensors(node))):
        return False
    try:
        _write(writer := Writer(), node)
    except UntranslatableError:
        return False
    return all(sizes.knows(size) for values in writer.sizes.values() for size in values)


def _is_view(node: fx.Node) -> bool:
    target = _call(node).target
    aliases = target in SPLITS or target is torch.ops.aten._unsafe_view.default
    return aliases or bool(getattr(target, "is_view", False))


class Partition:
    """The `order` in which to run parts and the other nodes.

    It leaves out views and sizes, which cost nothing: each reader works them out for itself. So a
    part's outputs are dense tensors of its own, and PyTorch's views alias them as they should.
    """

    def __init__(self, graph: fx.Graph, sizes: Sizes) -> None:
        translated = {node for node in graph.nodes if _translates(node, sizes)}
        self._views = {node for node in translated if _is_view(node)}
        self.numbers = {
            node
            for node in graph.nodes
            if node.op == "call_function" and sizes.knows(value_of(node))
        }
        # A call with several results is dealt with through the nodes that take them.
        absorbed = {
            call for call in map(_call, translated) if translated.issuperset(call.users)
        } - translated
        left_out = self._views | self.numbers | absorbed
        nodes = [node for node in graph.nodes if node not in left_out]
        self._stage = self._stages(nodes, translated)
        stages: defaultdict[int, list[fx.Node]] = defaultdict(list)
        for node in nodes:
            stages[self._stage[node]].append(node)
        self._shared = {
            x for node in nodes for x in self._sources(node) if self._stage[x] != self._stage[node]
        }
        self.order: list[fx.Node | Part] = []
        for stage, members in sorted(stages.items()):
            if stage % 2 and any(node.target in PRODUCTS for node in members):
                self.order.append(self._part(members))
            else:
                self.order += members

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that a node reads, directly or through those that are left out."""
        found = []
        for x in node.all_input_nodes:
            if x not in self.numbers:
                found += [x] if x in self._stage else self._sources(x)
        return found

    def _stages(self, nodes: list[fx.Node], translated: set[fx.Node]) -> dict[fx.Node, int]:
        """The earliest stage for each node: odd for the runtime, and even for PyTorch."""
        self._stage = stages = dict[fx.Node, int]()
        latest = 0  # PyTorch's nodes keep their order, on which random numbers depend.
        for node in nodes:
            ready = max((stages[x] for x in self._sources(node)), default=0)
            if node in translated:
                stages[node] = ready | 1
            else:
                stages[node] = latest = max(latest, ready + ready % 2)
        return stages

    def _part(self, members: list[fx.Node]) -> Part:
        writer, inputs, known = Writer(), list[fx.Node](), set(members)

        def write(node: fx.Node) -> None:
            for x in _tensors(node):
                if x not in known:
                    known.add(x)
                    if x in self._views:
                        write(x)
                    else:
                        inputs.append(x)
            _write(writer, node)

        for node in members:
            write(node)
        return Part(writer, inputs, [node for node in members if node in self._shared])
