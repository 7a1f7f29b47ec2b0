"""An ATen graph in which calls of the network runtime have replaced whole regions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from faltung.conv.arrays import Shape
from faltung.torch.compiler.partition import Partition, is_servable
from faltung.torch.compiler.region import Region
from faltung.torch.compiler.sizes import Sizes, fixed, value_of
from faltung.torch.compiler.snapshots import Engines, Snapshots
from faltung.torch.sharing import TorchThreads, array


class _Run(NamedTuple):
    """One run of a program. It is the only input of the rewritten graph."""

    arguments: Sequence[Any]
    regions: Sequence[Region]
    engines: Engines
    sizes: Sequence[Shape]
    threads: int

    def argument(self, position: int) -> Any:
        return self.arguments[position]

    def snapshot(self, position: int) -> Tensor:
        assert self.engines.weights is not None
        return self.engines.weights[position]

    def size(self, index: int) -> int:
        return self.sizes[index][0]

    def region(self, index: int, *inputs: Tensor) -> list[Tensor]:
        region, feeds = self.regions[index], {}
        if self.engines.weights is None:
            feeds = {name: array(self.arguments[at]) for name, at in region.weights.items()}
        return region.run(self.engines.get(region, self.threads), self.sizes, inputs, feeds)


class Program:
    """Runs a pure graph, of whose inputs those at the positions `static` belong to the model."""

    _boxed_call = True  # AOTAutograd passes the hundreds of arguments as one list.

    def __init__(self, module: fx.GraphModule, static: Sequence[int], *, freeze: bool) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        self._sizes = sizes = Sizes(inputs)
        self._regions: list[Region] = []
        positions = {node: position for position, node in enumerate(inputs)}
        weights = {inputs[at]: at for at in static if _is_weight(value_of(inputs[at]), sizes)}
        partition, graph = Partition(module.graph, sizes), fx.Graph()
        call, copies, kept = graph.placeholder("call"), dict[fx.Node, fx.Node](), set[int]()

        def copy(node: fx.Node) -> fx.Node:
            if node in copies:
                return copies[node]
            if freeze and node in weights:
                kept.add(weights[node])
                made = graph.call_method("snapshot", (call, weights[node]))
            elif node in positions:
                made = graph.call_method("argument", (call, positions[node]))
            elif node in partition.numbers:
                made = graph.call_method("size", (call, sizes.add([value_of(node)])))
            else:
                made = graph.node_copy(node, copy)
            return copies.setdefault(node, made)

        for step in partition.order:
            if isinstance(step, fx.Node):
                if step not in positions:
                    copy(step)
                continue
            tensors = [copy(x) for x in step.inputs if x not in weights]
            results = graph.call_method("region", (call, len(self._regions), *tensors))
            self._regions.append(region := Region(step, sizes, weights))
            kept.update(region.weights.values())
            for index, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, index))
        self._forward = fx.GraphModule(module, graph).forward
        order = sorted(kept)
        self._snapshots = Snapshots(order, [value_of(inputs[at]) for at in order], freeze)

    def __call__(self, arguments: list[Any]) -> Any:
        with TorchThreads() as threads:
            engines, sizes = self._snapshots.engines(arguments, threads), self._sizes.of(arguments)
            return self._forward(_Run(arguments, self._regions, engines, sizes, threads))


def _is_weight(value: Any, sizes: Sizes) -> bool:
    return is_servable(value, sizes) and None not in map(fixed, (*value.shape, *value.stride()))
