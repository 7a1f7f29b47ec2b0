"""A named network forward and backward: `Network.gradients` beside PyTorch's autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from faltung.bench import networks
from faltung.bench.model import Array, Options, Runner
from faltung.bench.network import count_flops
from faltung.bench.networks import Shape
from faltung.bench.race import Task
from faltung.bench.store import stored
from faltung.bench.training import TOLERANCE
from faltung.formats import onnx as onnx_format
from faltung.graph.model import Graph, Node
from faltung.network import Network

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Backward:
    """The gradients of the input and of every weight, with the batch norms folded away.

    The input's gradient, which has passed through every layer, is the one that is checked. As in
    `training.TrainingStep`, that happens on a `smooth` network.
    """

    name: str
    shape: Shape
    smooth: bool = False

    def expected(self) -> list[NDArray[Any]]:
        """By PyTorch in float64."""

        def fill(folder: Path) -> None:
            import torch

            np.save(
                folder / "dx.npy", self._runner(torch.contiguous_format, torch.float64).run()[0]
            )

        folder = stored((self, Path(__file__).read_bytes(), networks.sources()), fill)
        return [np.load(folder / "dx.npy")]

    def to_faltung(self, options: Options) -> Runner:
        graph = onnx_format.load(networks.onnx_file(self.name, self.shape))
        graph = _smoothed(graph) if self.smooth else graph
        network = Network(graph, threads=options.threads, algorithm=options.algorithm)
        feeds, (output,) = {"x": networks.sample(self.name, self.shape)}, graph.outputs
        dy = {"y": networks.noise(tuple(int(size or 0) for size in output.shape or ()))}
        # The bounds of a ReLU6 and the like are weights in the file, but not parameters in PyTorch.
        wrt = ["x", *(name for name, w in graph.weights.items() if w.shape and w.dtype.kind == "f")]
        return Runner(lambda: [network.gradients(feeds, dy, wrt)["x"]])

    def on_torch(self, options: Options) -> Runner:
        import torch

        return self._runner(options.memory_format, torch.float32)

    def _runner(self, memory_format: torch.memory_format, dtype: torch.dtype) -> Runner:
        import torch

        from faltung.bench.networks import modules
        from faltung.bench.networks.smooth import Smooth

        network = modules.fold_batch_norms(modules.module(self.name)).requires_grad_()
        network.to(dtype=dtype, memory_format=memory_format)  # type: ignore[call-overload]
        x = torch.from_numpy(networks.sample(self.name, self.shape))
        x = x.to(dtype=dtype, memory_format=memory_format).requires_grad_()
        dy = (y := network(x)).detach().copy_(torch.from_numpy(networks.noise(tuple(y.shape))))

        def run() -> Sequence[Array]:
            with Smooth() if self.smooth else nullcontext():
                y = network(x)
            wrt = x, *network.parameters()
            return [torch.autograd.grad(y, wrt, dy, allow_unused=True)[0].numpy()]

        return Runner(run)


def _smoothed(graph: Graph) -> Graph:
    """What `Smooth` makes of the module."""

    def smoothed(node: Node) -> Node:
        if node.op in ("Relu", "Clip", "PRelu"):
            return dataclasses.replace(node, op="Swish", inputs=node.inputs[:1], attributes={})
        if node.op == "MaxPool":
            attributes = {**node.attributes, "count_include_pad": 1}
            return dataclasses.replace(node, op="AveragePool", attributes=attributes)
        return node

    return dataclasses.replace(graph, nodes=tuple(map(smoothed, graph.nodes)))


def backward_task(name: str, shape: Shape | None = None) -> Task:
    """The task of one pass each way, which counts as three forward passes."""
    work = Backward(name, shape or networks.describe(name).shape)
    flops = 3 * count_flops(onnx.load(networks.onnx_file(name, work.shape)))
    label, checked = (
        f"{name} {'x'.join(map(str, work.shape))}",
        dataclasses.replace(work, smooth=True),
    )
    return Task(label, flops, checked, work, tolerance=TOLERANCE, turn_seconds=0.25)
