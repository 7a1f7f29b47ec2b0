"""Check how a file's nodes are connected, and put them in an order in which they can run."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Sequence

from faltung.graph.model import ModelError, Node

_SHOWN = 8


def sort(nodes: Sequence[Node], given: Iterable[str], outputs: Iterable[str]) -> tuple[Node, ...]:
    """The nodes, as near to their own order as can run. `given` names the inputs and weights."""
    producers: dict[str, int | None] = dict.fromkeys(given)
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers:
                raise ModelError(f"{node} defines {name!r}, which is already defined")
            producers[name] = index
    for name in outputs:
        if name not in producers:
            raise ModelError(f"nothing defines the output {name!r}")

    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for index, node in enumerate(nodes):
        try:
            sources = [producers[name] for name in node.inputs if name]
        except KeyError as error:
            raise ModelError(f"{node} reads {error}, which nothing defines") from None
        sorter.add(index, *(source for source in sources if source is not None))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        path = [str(nodes[index]) for index in error.args[1][:_SHOWN]]
        more = " -> ..." if len(error.args[1]) > _SHOWN else ""
        raise ModelError(f"the graph has a cycle: {' -> '.join(path)}{more}") from None

    ordered: list[Node] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        sorter.done(index)
    return tuple(ordered)
