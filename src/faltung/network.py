"""Load a network and run it."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from faltung import extras
from faltung.analysis import Analysis, input_size_for
from faltung.conv.arrays import Array, TensorLike, as_array
from faltung.conv.geometry import integer, pair, shape_argument
from faltung.conv.options import DEVICES, one_of
from faltung.cpu import peak
from faltung.feeds import Request, Slot, convert, describe, suggestion, weight_slot
from faltung.formats import caffe, onnx
from faltung.gradients import Differentiator, Gradients
from faltung.graph.cold import check_runnable
from faltung.graph.constants import Constant
from faltung.graph.model import Graph, Port
from faltung.graph.segments import needed
from faltung.profiling import Profile
from faltung.runtime.calibration import lossy_nodes
from faltung.runtime.engine import Backend, CpuProgram, Engine
from faltung.schedule import ALGORITHMS
from faltung.tiling import TilingError, plan_tiling, run_tiled

_REQUESTS = 64
_LOSSY = (
    "runs by calibrated Winograd, whose rounding depends on where a window starts: quantize with "
    'winograd="exact", or load with algorithm="winograd"'
)


def load(
    source: onnx.Source,
    *,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    phase: str | None = None,
    seed: int | None = None,
    input_shape: caffe.InputShape | None = None,
) -> Network:
    """Read an ONNX or Caffe model. Kernels are compiled, or found in the cache, on the first call.

    Args:
        source: A path, a file's bytes or a `ModelProto`. The network keeps no reference to it.
        threads: By default, as many as the process may use.
        device: "cpu", or "webgpu" for a GPU, which computes in float32.
        algorithm: As in `conv2d`, for each convolution that it can serve.
        weights: For a Caffe prototxt, as are the following: the path of its caffemodel.
        phase: "train" or "test". By default the file's own, or else "test".
        seed: Applies the file's fillers to the layers that `weights` does not cover.
        input_shape: Replaces the first input's declared shape, or maps inputs to their shapes.

    Raises:
        OSError: The file cannot be opened.
        ModelError: It is damaged or inconsistent, or has nodes that cannot run.
    """
    if isinstance(source, str | os.PathLike) and caffe.recognises(source, weights):
        phase = None if phase is None else one_of(phase, "phase", ("train", "test"))
        seed = None if seed is None else integer(seed, "seed", least=0)
        graph = caffe.load(source, weights, phase, seed, input_shape)
    elif any(option is not None for option in (weights, phase, seed, input_shape)):
        raise ValueError("weights, phase, seed and input_shape are for the path of a prototxt")
    else:
        graph = onnx.load(source)
    check_runnable(needed(graph, [port.name for port in graph.outputs]))
    return Network(graph, threads=threads, device=device, algorithm=algorithm)


class Network:
    """A model and its compiled plans, made by `load`.

    It can be pickled, and called from several threads at once. Results are new C-contiguous arrays.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        threads: int | None = None,
        device: str = "cpu",
        algorithm: str = "auto",
    ) -> None:
        self._threads = None if threads is None else integer(threads, "threads", least=1)
        self._device = one_of(device, "device", DEVICES)
        self._algorithm = one_of(algorithm, "algorithm", ALGORITHMS)
        self._graph = graph
        self._engine = self._new_engine(graph)
        self._retired: Engine | None = None
        self._differentiator: Differentiator | None = None
        self._rebinding = threading.Lock()
        self._input_names = tuple(port.name for port in graph.inputs)
        self._output_names = tuple(port.name for port in graph.outputs)
        self._requests: dict[tuple[tuple[str, ...], tuple[str, ...]], Request] = {}

    @property
    def graph(self) -> Graph:
        """The nodes and the present weights."""
        return self._graph

    @property
    def options(self) -> dict[str, Any]:
        """The `threads`, `device` and `algorithm` that it was loaded with."""
        return {"threads": self._threads, "device": self._device, "algorithm": self._algorithm}

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each input, in the order of a call's arguments."""
        return self._graph.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each output, in the order of a call's results."""
        return self._graph.outputs

    @property
    def weights(self) -> Weights:
        """Read-only arrays by name. Assigning to a name binds a copy of the new values."""
        return Weights(self)

    def __call__(self, *inputs: TensorLike) -> Any:
        """The output for these inputs, or a tuple if there are several outputs."""
        results = self._run(self._named(inputs), self._output_names)
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, feeds: Mapping[str, TensorLike], outputs: Iterable[str] | str | None = None
    ) -> dict[str, Array]:
        """Compute tensors by name, by default the outputs. Only the nodes that they need run.

        `outputs` may name inner tensors. A feed may stand in for an inner tensor or a weight.
        """
        names = self._wanted(outputs)
        return dict(zip(names, self._run(feeds, names), strict=True))

    def gradients(
        self,
        feeds: Mapping[str, TensorLike],
        output_grads: Mapping[str, TensorLike] | None = None,
        wrt: Iterable[str] | str | None = None,
        *,
        seed: int | np.random.Generator | None = None,
    ) -> Gradients:
        """Run forward and backward on the CPU. The result is a dict by name, with a `loss`.

        Args:
            feeds: As in `run`.
            output_grads: The gradients of some outputs or inner tensors. Without them, the pass
                starts from the model's losses, or from its only output if that is one number.
            wrt: Weights, inputs or inner tensors; by default all float weights and inputs.
            seed: Draws the dropout masks, which are otherwise new in every call.

        Raises:
            ModelError: A node between `wrt` and the loss has no gradient rule.
        """
        graph = self._graph
        if self._differentiator is None:
            self._differentiator = Differentiator(graph, self._threads, self._algorithm)
        return self._differentiator(graph, self._float_labels(feeds), output_grads, wrt, seed)

    def run_tiled(
        self,
        image: Any,
        tile: int | tuple[int, int] = 512,
        out: Any = None,
        *,
        outputs: Iterable[str] | str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Any:
        """What a call would give for an image of any size, computed in overlapping windows.

        Args:
            image: In the input's layout: an array, a memmap, or a Zarr or Dask array.
            tile: About how many of the image's pixels each window accounts for, without its halo.
            out: Receives the result, as a memmap or Zarr array can; a tuple for several outputs.
                A Dask image takes none, and gives lazy Dask arrays.
            outputs: As in `run`.
            progress: Is called after each window, with the number done and their total.

        Raises:
            TilingError: Some layer, which it names, would make tiles differ from a whole pass.
        """
        names = self._wanted(outputs)
        if not hasattr(image, "shape") or hasattr(image, "__dlpack__"):
            image = image if isinstance(image, np.ndarray) else as_array(image, "image")
        shape = shape_argument(image.shape, "the image's shape")
        tiling = plan_tiling(self._graph, shape, pair(tile, "tile", least=1), names)
        lossy = set(lossy_nodes(self._graph, self._algorithm))
        if node := next((node for node in needed(self._graph, names) if node in lossy), None):
            raise TilingError.at(node, _LOSSY)
        results = run_tiled(_WindowRunner(self, names, image.dtype), tiling, image, out, progress)
        return results[0] if len(results) == 1 else tuple(results)

    def analyze(
        self, input_shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None
    ) -> Analysis:
        """Each tensor's shape, cost and receptive field, by name. Nothing is compiled or run.

        Give the first input's shape, or shapes by name. The default is what the model declares.
        """
        if not isinstance(input_shape, Mapping):
            names = () if input_shape is None else self._input_names[:1]
            input_shape = dict.fromkeys(names, input_shape or ())
        shapes = {name: shape_argument(shape, "input_shape") for name, shape in input_shape.items()}
        return Analysis(self._graph, shapes, self._algorithm)

    def input_size_for(
        self, size: int | tuple[int, int], output: str | None = None
    ) -> tuple[int, int]:
        """The input's height and width that give a tensor this size, by default the first output.

        Where several do, it is the least at which fewest layers discard pixels or pad implicitly.
        """
        name = self._output_names[0] if output is None else output
        return input_size_for(self._graph, pair(size, "size", least=1), name)

    def profile(
        self,
        *inputs: TensorLike | Mapping[str, TensorLike],
        outputs: Iterable[str] | str | None = None,
    ) -> Profile:
        """Time each step. The arguments are those of a call, or the feeds of `run`."""
        by_name = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        names = self._wanted(outputs)
        feeds, _ = self._check(inputs[0] if by_name else self._named(inputs), names)
        steps = tuple(self._engine.profile(feeds, names))
        return Profile(steps, peak.measure(self._engine.threads) if self._device == "cpu" else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file with the present weights, whole or not at all."""
        onnx.save(self._graph, path)

    def __repr__(self) -> str:
        graph = self._graph
        inputs, outputs = (", ".join(map(describe, ports)) for ports in (self.inputs, self.outputs))
        count = sum(math.prod(weight.shape) for weight in graph.weights.values())
        return f"<Network ({inputs}) -> ({outputs}), {len(graph.nodes)} nodes, {count:,} weights>"

    def __reduce__(self) -> tuple[Any, ...]:
        graph = self._graph
        arrays = {name: weight.value for name, weight in graph.weights.items()}
        return _restore, (dataclasses.replace(graph, weights={}), arrays, self.options)

    def _new_engine(self, graph: Graph) -> Engine:
        backend: Backend = CpuProgram
        if self._device == "webgpu":
            with extras.explaining():
                from faltung.webgpu import device, program

            device.default_device()  # A missing adapter is an error now, not in the first call.
            backend = program.GpuProgram
        return Engine(graph, self._threads, self._algorithm, backend=backend)

    def _named(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        if len(inputs) != len(self._input_names):
            raise TypeError(
                f"the network takes the inputs ({', '.join(map(describe, self.inputs))}), one "
                f"argument each, but got {len(inputs)}"
            )
        return dict(zip(self._input_names, inputs, strict=True))

    def _wanted(self, outputs: Iterable[str] | str | None) -> tuple[str, ...]:
        if outputs is None:
            return self._output_names
        return (outputs,) if isinstance(outputs, str) else tuple(outputs)

    def _float_labels(self, feeds: Mapping[str, TensorLike]) -> Mapping[str, TensorLike]:
        if not self._graph.labels or not isinstance(feeds, Mapping):
            return feeds
        labels = {name: as_array(feeds[name], name) for name in self._graph.labels if name in feeds}
        whole = {name: x.astype(np.float32) for name, x in labels.items() if x.dtype.kind in "biu"}
        return {**feeds, **whole}

    def _check(self, feeds: Any, outputs: tuple[str, ...]) -> tuple[dict[str, Array], Request]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(f"feeds must map names to arrays, not be a {type(feeds).__name__}")
        key = tuple(feeds), outputs
        if (request := self._requests.get(key)) is None:
            if len(self._requests) >= _REQUESTS:
                self._requests.clear()
            request = self._requests[key] = Request(self._graph, *key)
        checked: dict[str, Any] = dict(self._float_labels(feeds))
        for name, slot in request.slots:
            checked[name] = slot(checked[name])
        return checked, request

    def _run(self, feeds: Mapping[str, TensorLike], outputs: tuple[str, ...]) -> list[Array]:
        checked, request = self._check(feeds, outputs)
        engine = self._engine
        results = engine.run(checked, outputs)
        if self._retired is not None and engine is self._engine:
            self._retired = None
        for index, dtype in request.types:
            if results[index].dtype is not dtype:  # The engine computes float16 as float32.
                results[index] = convert(results[index], dtype, f"output {outputs[index]!r}")
        return results

    def _forget_plans(self) -> None:
        with self._rebinding:
            self._engine = self._new_engine(self._graph)
            self._differentiator = None

    def _rebind(self, name: str, value: TensorLike) -> None:
        array = np.array(weight_slot(self._graph, name)(value), order="C")
        array.flags.writeable = False
        with self._rebinding:
            weights = {**self._graph.weights, name: Constant.of(array)}
            graph = dataclasses.replace(self._graph, weights=weights)
            engine = self._new_engine(graph)
            # Old plans hold what was folded and packed from the other weights. They stay until
            # a new plan has taken that over.
            if self._retired is None:
                self._retired = self._engine
            self._graph, self._engine = graph, engine


class _WindowRunner:
    """Runs windows of any size, whatever the model declares, with the weights of its making."""

    def __init__(self, network: Network, outputs: tuple[str, ...], dtype: np.dtype[Any]) -> None:
        (port,) = network.inputs
        self._arguments, self._engine = (network, outputs, dtype), network._engine
        self._name, self._outputs = port.name, outputs
        self._slot = Slot("input", port._replace(shape=None), np.dtype(np.float32))
        self._slot(np.empty(0, dtype))  # A lazy run would report a wrong type only much later.

    def __call__(self, window: Array) -> list[Array]:
        return self._engine.run({self._name: self._slot(window)}, self._outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WindowRunner, self._arguments


class Weights(Mapping[str, Array]):
    """A network's weights. Calls that are under way keep the values that they began with."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def __getitem__(self, name: str) -> Array:
        return self._network.graph.weights[name].value.view()

    def __setitem__(self, name: str, value: TensorLike) -> None:
        if name not in self:
            raise KeyError(f"there is no weight named {name!r}{suggestion(name, self)}")
        self._network._rebind(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self._network.graph.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._network.graph.weights)

    def __len__(self) -> int:
        return len(self._network.graph.weights)

    def __repr__(self) -> str:
        ports = (Port(name, w.dtype, w.shape) for name, w in self._network.graph.weights.items())
        return f"<Weights {', '.join(map(describe, ports))}>"


def _restore(graph: Graph, arrays: dict[str, Array], options: dict[str, Any]) -> Network:
    for array in arrays.values():
        array.flags.writeable = False
    weights = {name: Constant.of(array) for name, array in arrays.items()}
    return Network(dataclasses.replace(graph, weights=weights), **options)
