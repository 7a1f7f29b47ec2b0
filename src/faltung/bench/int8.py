"""Layers and networks in 8 bits. The peers get the QDQ file that `quantize` writes.

Two right engines round differently from the first layer on, so answers are not compared with each
other. Each is judged by its root mean square distance from the float32 result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import faltung
from faltung import quantization
from faltung.bench import contest
from faltung.bench.engines import PEERS, Engine, Faltung, OnnxRuntime, OpenVino
from faltung.bench.layer import Layer, conv_arguments, named_algorithm
from faltung.bench.model import Array, Options, Runner, Work
from faltung.bench.network import WholeNetwork, network_task
from faltung.bench.networks import Shape
from faltung.bench.race import Entrant, Task
from faltung.bench.store import stored
from faltung.quantization.calibration import Grid
from faltung.quantization.errors import Distances
from faltung.workload import Workload

NETWORKS = "vgg16", "unet", "resnet18", "resnet50"
# Rounding normal data costs about 1% in each of the input, the weights and the result.
_LAYER_TOLERANCE = 0.04
# Over the distance of the reference, which runs the same file in float32 node by node.
_ALLOWED_GROWTH = {"exact": 1.5, "calibrated": 2.5}
# Without VNNI, the peers' 16-bit sums saturate. That shows in their error, but they are timed.
_PEER_TOLERANCE = 0.75


def distance(y: Array, right: NDArray[Any]) -> float:
    """The root mean square difference, over that of the right values."""
    distances = Distances(["y"])
    distances.add({"y": y}, {"y": np.asarray(right, np.float64)})
    return distances["y"]


def _quantized(path: Path, feeds: dict[str, Array], winograd: str = "exact") -> Path:
    def fill(folder: Path) -> None:
        # A peer would run a last convolution in float32 if its result were not rounded.
        options: dict[str, Any] = {"winograd": winograd, "quantize_outputs": True}
        network = quantization.quantize(faltung.load(path), [feeds], progress=False, **options)
        network.save(folder / "model.onnx")

    code = [file.read_bytes() for file in sorted(Path(quantization.__file__).parent.glob("*.py"))]
    return stored((path, winograd, code), fill) / "model.onnx"


class _Quantized(Work, Protocol):
    def in_float32(self) -> Work:
        """The work that this was quantized from."""


class Float32(Faltung):
    """Faltung on the work that was quantized."""

    title = "float32"

    def prepare(self, model: _Quantized) -> Runner:  # type: ignore[override]
        return model.in_float32().to_faltung(self.options)


@dataclass(frozen=True, kw_only=True)
class Int8Network(WholeNetwork):
    """A QDQ file, calibrated on the input that it is timed on."""

    source: WholeNetwork

    def in_float32(self) -> Work:
        return self.source

    def expected(self) -> Sequence[Array]:
        return self.source.expected()


@dataclass(frozen=True)
class Int8Layer(Layer):
    """A convolution from uint8 to uint8. Only the copy that is checked converts its result back."""

    def in_float32(self) -> Work:
        return Layer(self.workload, self.copies, self.probes)

    def onnx_file(self) -> Path:
        path = super().onnx_file()
        has_layers = any(node.op_type == "Conv" for node in self.to_onnx().graph.node)
        return _quantized(path, self.inputs()) if has_layers else path

    def to_faltung(self, options: Options) -> Runner:
        arguments = conv_arguments(self.workload, replace(options, layout="NHWC"))
        x = np.ascontiguousarray(self.input().transpose(0, 2, 3, 1))
        grids = [Grid.covering(float(x.min()), float(x.max()))]
        layers: list[faltung.QuantizedConv2d] = []
        for w, bias in self._parameters():
            if not layers:  # The copies' results are all of a size.
                plain = conv_arguments(self.workload, Options(options.threads))
                y = faltung.conv2d(x, w, bias, **plain)
                grids.append(Grid.covering(float(y.min()), float(y.max())))
            scale = np.abs(w).max((1, 2, 3)) / np.float32(127)
            layers.append(
                faltung.QuantizedConv2d(
                    np.rint(w / scale[:, None, None, None]).astype(np.int8),
                    np.rint(bias / (scale * grids[0].scale)).astype(np.int32),
                    w_scale=scale,
                    x_scale=grids[0].scale,
                    x_zero_point=grids[0].zero_point,
                    y_scale=grids[1].scale,
                    y_zero_point=grids[1].zero_point,
                    **arguments,
                )
            )
        codes = (np.rint(x / grids[0].scale) + grids[0].zero_point).clip(0, 255).astype(np.uint8)
        steps: Sequence[Callable[[Any], Any]] = layers

        def run() -> list[Array]:
            y: Any = self._apply(steps, codes)
            if not self.probes:
                y = (y.astype(np.float32) - grids[1].zero_point) * grids[1].scale
            return [y.transpose(0, 3, 1, 2)]

        return Runner(run, lambda: named_algorithm(layers[0].explain(x.shape)))


def _judged_by_distance(task: Task, tolerance: float) -> Task:
    loose = max(tolerance, _PEER_TOLERANCE)
    return replace(task, error=distance, tolerance=tolerance, loose_tolerance=loose)


def layer_task(workload: Workload) -> Task:
    """The task of one quantized convolution."""
    full, frame = Int8Layer.framed(workload)
    task = replace(contest.layer_task(workload), checked=Int8Layer(workload))
    return _judged_by_distance(replace(task, timed=full, frame=frame), _LAYER_TOLERANCE)


def quantized_network_task(target: str, shapes: Sequence[Shape], winograd: str) -> Task:
    """The task of one pass through a float32 network, once it has been quantized."""
    task = network_task(target, shapes)
    source = task.checked
    assert isinstance(source, WholeNetwork)
    plain = replace(source, path=_quantized(source.path, source.inputs(), winograd))
    reference = max(map(distance, plain.expected(), source.expected()))
    model = Int8Network(plain.path, plain.ports, plain.name, source=source)
    task = replace(task, checked=model, timed=model)
    return _judged_by_distance(task, _ALLOWED_GROWTH[winograd] * reference)


def against_peers(options: Options, peers: Collection[str]) -> contest.Contest:
    """Faltung in 8 bits against its own float32, and against the peers that run QDQ files."""
    ours, floats = (Entrant(engine.title, engine, options) for engine in (Faltung, Float32))
    able: tuple[type[Engine[Any]], ...] = OnnxRuntime, OpenVino
    others = [Entrant(e.title, e, options) for n, e in PEERS.items() if n in peers and e in able]
    rivals = [(floats.name,), tuple(other.name for other in others)]
    ratios = (contest.Ratio(f"over {' '.join(r)}", ours.name, r) for r in rivals if r)
    return contest.Contest((ours, floats, *others), tuple(ratios))
