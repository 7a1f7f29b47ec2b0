"""Runs a translated part of a graph on the network runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, fx

from faltung.conv.arrays import Array, Shape
from faltung.graph.constants import Constant
from faltung.graph.model import Graph, Port
from faltung.runtime.engine import Engine
from faltung.torch.compiler.partition import Part
from faltung.torch.compiler.sizes import Sizes, value_of
from faltung.torch.sharing import array


class Region:
    """A part as a graph. `weights` are the positions of its weights among a call's arguments."""

    def __init__(self, part: Part, sizes: Sizes, weights: Mapping[fx.Node, int]) -> None:
        writer = part.writer
        self.weights = {x.name: weights[x] for x in part.inputs if x in weights}
        self._inputs = [x.name for x in part.inputs if x not in weights]
        self._layouts = []
        outputs = []
        for node in part.outputs:
            # The runtime's results are C-contiguous, so it gets the axes in PyTorch's order.
            writer.current, value = node, value_of(node)
            outputs.append(writer("Transpose", node, perm=_memory_order(value)))
            self._layouts.append((sizes.add(value.shape), sizes.add(value.stride())))
        self._outputs = tuple(outputs)
        self._sizes = {name: sizes.add(values) for name, values in writer.sizes.items()}
        self._nodes, self._constants = tuple(writer.nodes), writer.constants

    def engine(self, constants: Mapping[int, Constant] | None, threads: int) -> Engine:
        """An engine with these weights, or one that has to be fed them."""
        names, weights = [*self._inputs, *self._sizes], dict(self._constants)
        if constants is None:
            names += self.weights
        else:
            weights.update((name, constants[at]) for name, at in self.weights.items())
        inputs, outputs = (
            tuple(Port(name, None, None) for name in each) for each in (names, self._outputs)
        )
        return Engine(Graph(self._nodes, inputs, outputs, weights), threads)

    def run(
        self,
        engine: Engine,
        sizes: Sequence[Shape],
        inputs: Sequence[Tensor],
        feeds: dict[str, Array],
    ) -> list[Tensor]:
        """The outputs, given the inputs that are not weights and any weights as `feeds`."""
        feeds.update(zip(self._inputs, map(array, inputs), strict=True))
        for name, at in self._sizes.items():
            feeds[name] = np.array(sizes[at], np.int64)
        results = []
        for y, (shape, strides) in zip(
            engine.run(feeds, self._outputs), self._layouts, strict=True
        ):
            strides_bytes = [stride * y.itemsize for stride in sizes[strides]]
            results.append(torch.from_numpy(np.ndarray(sizes[shape], y.dtype, y, 0, strides_bytes)))
        return results


def _memory_order(value: Tensor) -> Shape:
    """The axes of a dense fake tensor, from the outermost. Sizes that vary are never 0 or 1."""
    strides = [n if isinstance(n, int) else n.node.hint for n in value.stride()]
    return tuple(sorted(range(value.dim()), key=lambda axis: -strides[axis]))
