"""A whole network as a model: NumPy arrays in and out, with every conversion counted."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

import faltung
from faltung.bench import networks
from faltung.bench.engines import OnnxRuntime, PyTorch
from faltung.bench.model import Array, Options, Runner, TorchModule
from faltung.bench.networks import Shape
from faltung.bench.race import Task
from faltung.bench.store import stored_model
from faltung.formats import onnx as onnx_format
from faltung.graph.model import Port

if TYPE_CHECKING:
    import torch

TOLERANCE = 2e-4
# Networks take milliseconds, so their turns are longer than those of layers.
_TURN_SECONDS = 0.25


@dataclass(frozen=True)
class WholeNetwork:
    """An ONNX file, its inputs with every size fixed, and its name if it is one of `networks`."""

    path: Path
    ports: tuple[tuple[str, str, Shape], ...]
    """The name, element type and shape of each input."""
    name: str | None = None

    @classmethod
    def find(cls, target: str, shapes: Sequence[Shape] = ()) -> WholeNetwork:
        """A named network or a file, with the given shapes for its first inputs."""
        named = networks.is_named(target)
        path = networks.onnx_file(target, *shapes[:1]) if named else Path(target)
        declared = onnx_format.load(path).inputs
        if len(shapes) > len(declared):
            raise ValueError(f"{len(shapes)} shapes for the {len(declared)} inputs of {target}")
        sizes = [*shapes, *map(_default_shape, declared[len(shapes) :])]
        if not named:
            path = stored_model(networks.with_input_shapes(onnx.load(path, "protobuf"), sizes))
        ports = ((p.name, str(p.dtype), shape) for p, shape in zip(declared, sizes, strict=True))
        return cls(path, tuple(ports), target if named else None)

    def inputs(self) -> dict[str, Array]:
        return {
            name: networks.sample(self.name, shape) if self.name else networks.noise(shape, dtype)
            for name, dtype, shape in self.ports
        }

    def expected(self) -> Sequence[Array]:
        """By ONNX Runtime with no optimisations or, without it, by onnx's slow reference."""
        try:
            if not OnnxRuntime.version():
                from onnx.reference import ReferenceEvaluator

                evaluator = ReferenceEvaluator(str(self.path))
                return [np.asarray(y) for y in evaluator.run(None, self.inputs())]
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            import onnxruntime

            settings = onnxruntime.SessionOptions()
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings.log_severity_level = 4
            session = onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])
            return list(session.run(None, self.inputs()))
        except Exception as error:  # ONNX Runtime's exceptions have no other common base.
            raise ValueError(f"the reference cannot run the model: {error}") from error

    def onnx_file(self) -> Path:
        return self.path

    def to_torch(self, memory_format: torch.memory_format) -> TorchModule:
        from faltung.bench.networks import modules

        network = modules.fold_batch_norms(modules.module(str(self.name)))
        return network.to(memory_format=memory_format)  # type: ignore[call-overload,no-any-return]

    def to_faltung(self, options: Options) -> Runner:
        network = faltung.load(self.path, threads=options.threads, algorithm=options.algorithm)
        feeds = self.inputs()
        return Runner(lambda: list(network.run(feeds).values()))

    @property
    def shapes(self) -> str:
        """The input shapes as the command line takes them."""
        return " ".join("x".join(map(str, shape)) for _, _, shape in self.ports)


def network_task(target: str, shapes: Sequence[Shape] = ()) -> Task:
    """The task of one pass through a named network or a file."""
    model = WholeNetwork.find(target, shapes)
    has_module = model.name and not networks.describe(model.name).packaged
    return Task(
        f"{target} {model.shapes}",
        count_flops(onnx.load(model.path)),
        model,
        model,
        tolerance=TOLERANCE,
        turn_seconds=_TURN_SECONDS,
        absent=() if has_module else (PyTorch,),
    )


def count_flops(model: onnx.ModelProto) -> int:
    """Operations of the convolutions and matrix products whose shapes onnx can infer."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] or [0]
        for value in (*graph.input, *graph.value_info, *graph.output)
    } | {weight.name: list(weight.dims) for weight in graph.initializer}
    products = 0
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            x, w, y = (shapes.get(name, [0]) for name in (*node.input[:2], node.output[0]))
            if node.op_type == "Gemm":
                products += math.prod(x) * y[-1]
            elif node.op_type == "MatMul":
                products += math.prod(y) * x[-1]
            else:
                products += math.prod(y if node.op_type == "Conv" else x) * math.prod(w[1:])
    return 2 * products


def _default_shape(port: Port) -> Shape:
    """The declared shape, with 1 for a free batch size."""
    if port.shape is None or not all(isinstance(size, int) for size in port.shape[1:]):
        raise ValueError(f"the input {port.name!r} has the free shape {port.shape}: give --shape")
    return tuple(size if isinstance(size, int) else 1 for size in port.shape)
