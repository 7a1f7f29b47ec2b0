"""A single convolution as a model, and the graphs that isolate its cost inside an engine.

Most engines convert to a private layout at the start of a graph and back at its end. A network
pays for that once, so a layer must not be charged for it. Each engine therefore runs several
copies of the layer inside a frame, and the same frame with fewer copies, whose time is subtracted:

    input -> entry -> copy -> copy -> ... -> probe     if the output has the input's shape
    input -> entry -> copy -> probe, side by side      otherwise

The entry is a depthwise convolution that leaves the data in the engine's layout. A probe pools a
few pixels, so that no whole output is converted back. Every copy has its own weights. Faltung and
PyTorch convert nothing, so they run the same copies in the same order, with no entry or probes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from faltung import reference
from faltung.bench.model import Array, Options, Runner, TorchModule
from faltung.bench.store import stored_model
from faltung.conv import Conv2d, conv2d
from faltung.workload import Axis, Workload

if TYPE_CHECKING:
    import torch

_Tensor = TypeVar("_Tensor")

# Layers with this few channels come first in a network, and engines feed them the plain image.
_IMAGE_CHANNELS = 4


@dataclass(frozen=True)
class Layer:
    """Copies of a convolution with bias, on seeded normal data. Only one unframed is checkable."""

    workload: Workload
    copies: int = 1
    probes: int = 0
    relu: bool = False
    """Whether the input is what a ReLU leaves."""

    @classmethod
    def framed(cls, workload: Workload, relu: bool = False, copies: int = 0) -> tuple[Self, Self]:
        """Several copies in a frame, and the same frame with as few as possible."""
        # Enough copies for the frame's jitter to be small beside them.
        copies = copies or (4 if workload.flops > 2e8 else 8)
        if _chains(workload):
            return cls(workload, copies, 1, relu), cls(workload, 0, 1, relu)
        # One copy stays, so that the probes read the same shape and layout in both.
        return cls(workload, copies, copies, relu), cls(workload, 1, copies, relu)

    def input(self) -> Array:
        batch, height, width, channels = self.workload.input_shape
        x = np.random.default_rng(0).standard_normal((batch, channels, height, width), np.float32)
        return np.maximum(x, 0) if self.relu else x

    def input_in(self, layout: str) -> Array:
        return np.ascontiguousarray(self.input().transpose(_order("NCHW", layout)))

    def inputs(self) -> dict[str, Array]:
        return {"x": self.input()}

    def expected(self) -> list[NDArray[np.float64]]:
        ((weights, bias),) = self._parameters()
        x, weights = (a.transpose(_order("NCHW", "NHWC")) for a in (self.input(), weights))
        return [reference.conv2d(self.workload, x, weights, bias).transpose(_order("NHWC", "NCHW"))]

    def to_faltung(self, options: Options) -> Runner:
        x = self.input_in(options.layout)
        to_nchw = _order(options.layout, "NCHW")
        arguments = conv_arguments(self.workload, options)
        if self.relu and self.probes and _chains(self.workload):
            arguments["activation"] = "relu"  # Otherwise only the first copy would see zeros.
        layers = [Conv2d(w, bias, **arguments) for w, bias in self._parameters()]
        steps: Sequence[Callable[[Array], Array]] = layers
        if not options.prepared:
            steps = [partial(conv2d, w=w, bias=b, **arguments) for w, b in self._parameters()]
        return Runner(
            lambda: [self._apply(steps, x).transpose(to_nchw)],
            lambda: named_algorithm(layers[0].explain(x.shape)),
        )

    def to_torch(self, memory_format: torch.memory_format) -> TorchModule:
        import torch
        from torch.nn import functional

        height, width = self.workload.height, self.workload.width
        even = (height.before, width.before) == (height.after, width.after)

        def step(weights: torch.Tensor, bias: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            if not even:
                x = functional.pad(x, (width.before, width.after, height.before, height.after))
            return functional.conv2d(
                x,
                weights,
                bias,
                (height.stride, width.stride),
                (height.before, width.before) if even else 0,
                (height.dilation, width.dilation),
                self.workload.groups,
            )

        steps = [
            partial(step, torch.from_numpy(w).to(memory_format=memory_format), torch.from_numpy(b))
            for w, b in self._parameters()
        ]
        return partial(self._apply, steps)

    def onnx_file(self) -> Path:
        return stored_model(self.to_onnx())

    def to_onnx(self) -> onnx.ModelProto:
        workload, graph = self.workload, self._graph()
        source = graph.start()
        if self.probes and workload.in_channels > _IMAGE_CHANNELS:
            rows, columns = (Axis(a.size, 3).same() for a in (workload.height, workload.width))
            channels = workload.in_channels
            entry = Workload(workload.batch, channels, channels, channels, rows, columns)
            source = graph.conv(entry, *random_parameters(entry, seed=0), source)

        steps = [partial(graph.conv, workload, *pair) for pair in self._parameters()]
        if _chains(workload):
            ends = [self._apply(steps, source)]
        else:
            ends = [step(source) for step in steps]
        size = workload.output_shape[1:3]
        probes = [graph.probe(ends[i % len(ends)], size, i) for i in range(self.probes)]
        if len(probes) > 1:
            graph.add("Concat", probes, axis=1)
        return graph.finish(self.input().shape)

    def _graph(self) -> FrameGraph:
        return FrameGraph()

    def _parameters(self) -> list[tuple[Array, Array]]:
        return [random_parameters(self.workload, seed=1 + copy) for copy in range(self.copies)]

    def _apply(self, steps: Sequence[Callable[[_Tensor], _Tensor]], x: _Tensor) -> _Tensor:
        if _chains(self.workload):
            for step in steps:
                x = step(x)
            return x
        # Each result is dropped at once, as a probe would, so that its memory is used again.
        for step in steps[:-1]:
            step(x)
        return steps[-1](x)


def conv_arguments(workload: Workload, options: Options) -> dict[str, Any]:
    """The keyword arguments of `Conv2d` and `conv2d` that give this workload."""
    height, width = workload.height, workload.width
    return {
        "stride": (height.stride, width.stride),
        "padding": ((height.before, height.after), (width.before, width.after)),
        "dilation": (height.dilation, width.dilation),
        "groups": workload.groups,
        "layout": options.layout,
        "algorithm": options.algorithm,
        "threads": options.threads,
    }


def _order(source: str, target: str) -> list[int]:
    return [source.index(letter) for letter in target]


def named_algorithm(explanation: str) -> str:
    """The algorithm that a layer's `explain` names."""
    return str(re.findall(r"^algorithm +(.+)", explanation, re.MULTILINE)[0])


def _chains(workload: Workload) -> bool:
    return workload.output_shape == workload.input_shape


def random_parameters(workload: Workload, seed: int) -> tuple[Array, Array]:
    """OIHW weights and a bias, scaled so that values keep their size along a chain."""
    outputs, height, width, inputs = workload.weight_shape
    random = np.random.default_rng(seed)
    weights = random.standard_normal((outputs, inputs, height, width), np.float32)
    weights /= (inputs * workload.taps) ** 0.5
    return weights, random.standard_normal(outputs, np.float32) / np.float32(10)


class FrameGraph:
    """An ONNX graph under construction. Its input is `x`, and its last node gives the output."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def start(self) -> str:
        return "x"

    def parameters(self, _workload: Workload, weights: Array, bias: Array, /) -> list[str]:
        names = [f"{kind}{len(self._nodes)}" for kind in "wb"]
        self._constants += map(numpy_helper.from_array, (weights, bias), names)
        return names

    def conv(self, workload: Workload, weights: Array, bias: Array, source: str) -> str:
        names = self.parameters(workload, weights, bias)
        height, width = workload.height, workload.width
        return self.add(
            "Conv",
            [source, *names],
            kernel_shape=[height.kernel, width.kernel],
            strides=[height.stride, width.stride],
            dilations=[height.dilation, width.dilation],
            pads=[height.before, width.before, height.after, width.after],
            group=workload.groups,
        )

    def probe(self, source: str, size: Sequence[int], index: int) -> str:
        # Each has a stride of its own, or an optimiser would merge the probes of one tensor.
        window, strides = [min(n, 2) for n in size], [n + index for n in size]
        return self.add("MaxPool", [source], kernel_shape=window, strides=strides)

    def finish(self, input_shape: Sequence[int]) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)
        y = helper.make_tensor_value_info(self._nodes[-1].name, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self._nodes, "layer", [x], [y], self._constants)
        # Old enough for every peer's importer.
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)
