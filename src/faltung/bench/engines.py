"""One class for each engine, set up for true float32, a given thread count and no telemetry.

An engine is made in a process of its own, so each class imports its library only then.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from importlib import metadata, util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Generic, TypeVar

import numpy as np

from faltung.bench.model import Array, Model, Options, Runner, TorchWork, Work
from faltung.bench.store import stored

_Work = TypeVar("_Work", bound=Work)


class Engine(ABC, Generic[_Work]):
    """Something that runs models."""

    title: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def version(cls) -> str | None:
        """The engine's version, or None unless all its packages are installed."""
        try:
            versions = [metadata.version(package) for package in cls.packages]
        except metadata.PackageNotFoundError:
            return None
        return versions[0]

    @abstractmethod
    def prepare(self, model: _Work) -> Runner:
        """Do everything that a user would do once, before calling the model many times."""


class Faltung(Engine[Work]):
    title = "Faltung"
    packages = ("faltung",)

    def prepare(self, model: Work) -> Runner:
        return model.to_faltung(self.options)


class PyTorch(Engine[Model]):
    title = "PyTorch"
    packages = ("torch",)

    def prepare(self, model: Model) -> Runner:
        import torch

        torch.set_num_threads(self.options.threads)
        torch.set_grad_enabled(False)
        layout = self.options.memory_format
        module = model.to_torch(layout)
        (given,) = model.inputs().values()
        x = torch.from_numpy(given).contiguous(memory_format=layout)
        return Runner(lambda: [module(x).numpy()])


class Autograd(Engine[TorchWork]):
    """PyTorch on gradients and training."""

    title = PyTorch.title
    packages = PyTorch.packages

    def prepare(self, model: TorchWork) -> Runner:
        import torch

        torch.set_num_threads(self.options.threads)
        return model.on_torch(self.options)


class OnnxRuntime(Engine[Model]):
    title = "ORT"
    packages = ("onnxruntime",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        # With a pool for each session, one session's idle threads would spin against the next's.
        onnxruntime.set_global_thread_pool_sizes(options.threads, 1)

    def prepare(self, model: Model) -> Runner:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.use_per_session_threads = False
        session = onnxruntime.InferenceSession(
            model.onnx_file(), settings, providers=["CPUExecutionProvider"]
        )
        feeds = model.inputs()
        return Runner(lambda: session.run(None, feeds))


class OpenVino(Engine[Model]):
    title = "OpenVINO"
    packages = ("openvino",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # Importing openvino sends a usage event, unless importing this package fails.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        self._core = openvino.Core()

    def prepare(self, model: Model) -> Runner:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.options.threads,
            # Otherwise it caps the thread count at the number of physical cores.
            "ENABLE_HYPER_THREADING": True,
        }
        network = self._core.read_model(model.onnx_file())
        request = self._core.compile_model(network, "CPU", settings).create_infer_request()
        feeds = model.inputs()
        return Runner(
            lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
        )


class Mnn(Engine[Model]):
    title = "MNN"
    packages = ("MNN",)

    def prepare(self, model: Model) -> Runner:
        import _tools  # The converter itself: the `mnnconvert` command also uploads a usage log.
        import MNN
        import onnx

        source = model.onnx_file()

        def convert(folder: Path) -> None:
            target = folder / "model.mnn"
            _tools.mnnconvert(
                ["", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(target)]
            )
            if not target.exists():
                raise RuntimeError("cannot convert the model")

        folder = stored((source, self.title, self.version()), convert)
        interpreter = MNN.Interpreter(str(folder / "model.mnn"))
        session = interpreter.createSession(
            {"backend": "CPU", "precision": "high", "numThread": self.options.threads}
        )
        nchw = MNN.Tensor_DimensionType_Caffe
        feeds = model.inputs()
        firsts = [interpreter.getSessionInput(session, name) for name in feeds]
        given = [MNN.Tensor(x.shape, MNN.Halide_Type_Float, x, nchw) for x in feeds.values()]
        names = [output.name for output in onnx.load(source).graph.output]
        lasts = [interpreter.getSessionOutput(session, name) for name in names]
        taken = [MNN.Tensor(last.getShape(), MNN.Halide_Type_Float, nchw) for last in lasts]

        def run() -> list[Array]:
            for first, tensor in zip(firsts, given, strict=True):
                first.copyFrom(tensor)
            if status := interpreter.runSession(session):
                raise RuntimeError(f"runSession returned {status}")
            for last, tensor in zip(lasts, taken, strict=True):
                last.copyToHostTensor(tensor)
            # Copies: a view does not keep its tensor alive.
            return [np.array(tensor.getNumpyData()) for tensor in taken]

        return Runner(run)


class Ncnn(Engine[Model]):
    title = "ncnn"
    packages = ("ncnn", "pnnx")

    def prepare(self, model: Model) -> Runner:
        import ncnn

        source, arrays = model.onnx_file(), list(model.inputs().values())
        net = ncnn.Net()
        net.opt.num_threads = self.options.threads
        net.opt.use_vulkan_compute = False
        for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic"):
            setattr(net.opt, f"use_{option}", False)
        net.opt.use_bf16_packed = net.opt.use_bf16_storage = False

        def convert(folder: Path) -> None:
            # The converter is run directly, because its Python wrapper imports PyTorch.
            package = util.find_spec("pnnx")
            converter = Path(str(package and package.origin)).with_name("pnnx")
            shapes = ",".join(str(list(x.shape)) for x in arrays)
            targets = f"ncnnparam={folder / 'model.param'}", f"ncnnbin={folder / 'model.bin'}"
            with TemporaryDirectory() as scratch:  # It leaves more files beside its input.
                copy = shutil.copy(source, scratch)
                command = [str(converter), copy, f"inputshape={shapes}", "fp16=0", *targets]
                subprocess.run(command, cwd=scratch, check=True)

        stem = stored((source, self.title, metadata.version("pnnx")), convert) / "model"
        if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
            raise RuntimeError("cannot load the converted model")
        names = [f"out{index}" for index in range(len(net.output_names()))]

        def run() -> list[Array]:
            with net.create_extractor() as extractor:
                given = [ncnn.Mat(x, batch_index=0).clone() for x in arrays]
                for index, matrix in enumerate(given):
                    extractor.input(f"in{index}", matrix)
                taken = [extractor.extract(name) for name in names]
            if status := min(status for status, _ in taken):
                raise RuntimeError(f"extract returned {status}")
            return [np.asarray(y.numpy(batch_index=0)) for _, y in taken]

        return Runner(run)


PEERS: dict[str, type[Engine[Model]]] = {
    "torch": PyTorch,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "mnn": Mnn,
    "ncnn": Ncnn,
}


def installed_peers() -> dict[str, str]:
    """The version of each peer that is installed, by its key in `PEERS`."""
    return {name: version for name, peer in PEERS.items() if (version := peer.version())}
