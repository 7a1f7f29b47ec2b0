"""Checks, tunes and times layers and networks on WebGPU, beside CUDA's libraries if there are any.

Layers are timed with channels-last data that stays on the device.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import faltung
from faltung.bench.layer import conv_arguments, random_parameters
from faltung.bench.model import Array, Options
from faltung.bench.network import TOLERANCE, WholeNetwork
from faltung.elementwise import Program
from faltung.graph.constants import Constant
from faltung.graph.primitives import Conv
from faltung.graph.trace import Tensor
from faltung.notation import format_workload, parse_workload
from faltung.runtime.placement import CHANNELS_LAST
from faltung.schedule import UnservedError
from faltung.schedule.choice import ERROR_BOUND
from faltung.webgpu import schedules
from faltung.webgpu.device import default_device
from faltung.webgpu.lowering import Argument, lower_call
from faltung.workload import Axis, Workload

# The whole command takes at most 8 minutes, which leaves time to start and to check.
SECONDS, QUICK_SECONDS = 400, 14
_SIZES = (64, 56), (128, 28), (256, 14), (512, 7), (64, 224), (128, 112), (256, 56), (512, 28)
_POINTWISE = "64x56x56,k256", "512x28x28,k128", "256x14x14,k1024", "2048x7x7,k512"
LAYERS = [
    *(f"{n}x{c}x{size}x{size},3x3,p1" for n in (1, 8) for c, size in _SIZES),
    *(f"{n}x{layer},1x1" for n in (1, 32) for layer in _POINTWISE),
]
QUICK_LAYERS = ["1x64x32x32,3x3,p1", "1x128x32x32,3x3,p1", "1x256x24x24,3x3,p1", "1x128x32x32,1x1"]
_ROUNDS = 3
_ROUND_SECONDS = 0.005
_MOST_REPEATS = 50

Row = dict[str, Any]


def usual_layers(*, quick: bool) -> list[Workload]:
    """The layers of VGG-16 and the ResNets, or small ones that suit a software adapter."""
    return list(map(parse_workload, QUICK_LAYERS if quick else LAYERS))


def _error(actual: Array, wanted: Array) -> float:
    return float(np.abs(actual - wanted).max() / (np.abs(wanted).max() or 1))


def _check(what: str, error: float, bound: float) -> float:
    if not error <= bound:
        raise ValueError(f"{what} is wrong: its error is {error:.1e} of the largest output")
    return error


class _Layer:
    """A convolution with a bias, its data, and the CPU's direct result."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        x = np.random.default_rng(0).standard_normal(workload.input_shape, np.float32)
        self.x = x.transpose(0, 3, 1, 2)
        self.w, self.bias = random_parameters(workload, seed=1)
        options = conv_arguments(workload, Options(1, "direct"))
        options |= {"threads": None, "layout": "NCHW"}
        self.wanted = faltung.conv2d(self.x, self.w, self.bias, **options)
        self._constants = [Tensor.of(Constant.of(a)) for a in (self.w, self.bias[:, None, None])]

    def measure(self, schedule: schedules.Schedule) -> Row:
        """Check one schedule, and time it."""
        arguments: list[Argument] = [(self.x.shape, CHANNELS_LAST), *self._constants]
        biased = Program((("add", (0, 1)),))
        plan = lower_call(
            default_device(),
            Conv(self.workload),
            biased,
            arguments,
            CHANNELS_LAST,
            lambda _: schedule,
        ).plan
        y = np.empty(self.workload.output_shape, np.float32).transpose(0, 3, 1, 2)
        plan.run([self.x], [y])
        name = f"{schedule} on {format_workload(self.workload)}"
        error = _check(name, _error(y, self.wanted), ERROR_BOUND)
        repeats = min(int(_ROUND_SECONDS / max(plan.time()[0], 1e-6)) + 1, _MOST_REPEATS)
        seconds = statistics.median(plan.time(repeats=repeats)[0] for _ in range(_ROUNDS))
        return {"schedule": str(schedule), "seconds": seconds, "error": error}


def _tune(layer: _Layer, deadline: float) -> Row:
    """Find and store each algorithm's quickest schedule. They take turns until time is up."""
    workload, adapter = layer.workload, default_device().info
    offers = {"im2col": schedules.candidates(workload, "im2col")}
    with contextlib.suppress(UnservedError):
        offers["winograd"] = schedules.candidates(workload, "winograd")
    if (direct := schedules.candidates(workload, "direct")) != offers["im2col"]:
        offers["direct"] = direct
    results: dict[schedules.Schedule, Row] = {}
    for turn in itertools.zip_longest(*offers.values()):
        results |= {schedule: layer.measure(schedule) for schedule in turn if schedule}
        if time.monotonic() > deadline:
            break
    row = {}
    for algorithm in (*offers, "auto"):
        timed = [offer for offer in schedules.candidates(workload, algorithm) if offer in results]
        best = min(timed, key=lambda offer: results[offer]["seconds"])
        schedules.remember(adapter, workload, algorithm, best)
        row[algorithm] = results[best]
    return row


def has_cuda() -> bool:
    """Whether PyTorch can reach an NVIDIA GPU."""
    return (
        bool(importlib.util.find_spec("torch"))
        and importlib.import_module("torch").cuda.is_available()
    )


def _cuda_seconds(function: Callable[[], object]) -> float:
    """From events round a captured graph, so that Python's launches are not counted."""
    import torch

    cuda: Any = torch.cuda
    function()  # cuDNN tunes itself in the first call.
    cuda.synchronize()
    graph, seconds = cuda.CUDAGraph(), []
    with cuda.graph(graph):
        for _ in range(_MOST_REPEATS):
            function()
    for _ in range(_ROUNDS):
        start, stop = (cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        seconds.append(start.elapsed_time(stop) / 1e3 / _MOST_REPEATS)
    return float(statistics.median(seconds))


def _cuda(layer: _Layer) -> Row:
    """cuBLAS for a plain 1x1 layer, and otherwise cuDNN in its quicker layout."""
    import torch
    from torch.nn import functional

    workload, axes = layer.workload, (layer.workload.height, layer.workload.width)
    if any(axis.before != axis.after for axis in axes):
        return {}
    x, w, bias = (torch.from_numpy(array).cuda() for array in (layer.x, layer.w, layer.bias))
    ways: list[Callable[[], torch.Tensor]]
    if workload.groups == 1 and all(axis == Axis(axis.size) for axis in axes):
        pixels, matrix = x.permute(0, 2, 3, 1).contiguous(), w[:, :, 0, 0].contiguous()
        library = "cuBLAS"
        ways = [lambda: functional.linear(pixels, matrix, bias).permute(0, 3, 1, 2)]
    else:
        geometry = list(zip(*((a.stride, a.before, a.dilation) for a in axes), strict=True))
        library, ways = "cuDNN", []
        for form in torch.contiguous_format, torch.channels_last:
            factors = [tensor.contiguous(memory_format=form) for tensor in (x, w)]
            ways.append(partial(functional.conv2d, *factors, bias, *geometry, workload.groups))
    backends: Any = torch.backends
    backends.cudnn.benchmark, row = True, {}
    for name, precision in ("cuda", "ieee"), ("cuda_tf32", "tf32"):
        backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = precision
        seconds, way = min(((_cuda_seconds(way), way) for way in ways), key=lambda pair: pair[0])
        error = _error(way().cpu().numpy(), layer.wanted)
        row[name] = {"schedule": library, "seconds": seconds, "error": error}
    return row


def measure_layers(workloads: Sequence[Workload], *, quick: bool) -> Iterator[Row]:
    """A row for each layer that there is time for. A wrong result raises a ValueError."""
    cuda = not default_device().info["software"] and has_cuda()
    end = time.monotonic() + (QUICK_SECONDS if quick else SECONDS)
    for done, workload in enumerate(workloads):
        if (left := end - time.monotonic()) < 0 and not quick:
            return
        deadline, layer = end - left + left / (len(workloads) - done), _Layer(workload)
        row = {"layer": format_workload(workload), "flops": workload.flops}
        yield row | (_cuda(layer) if cuda else {}) | _tune(layer, deadline)


def measure_network(target: str, shapes: Sequence[tuple[int, ...]], algorithm: str) -> Row:
    """A network's time from array to array, and the sum of its steps' times."""
    model = WholeNetwork.find(target, shapes)
    network, feeds = faltung.load(model.path, device="webgpu", algorithm=algorithm), model.inputs()
    errors = map(_error, network.run(feeds).values(), model.expected())
    return {
        "network": f"{target} {model.shapes}",
        "error": _check(target, float(np.max(list(errors))), TOLERANCE),
        "seconds": statistics.median(timeit.repeat(lambda: network.run(feeds), number=1)),
        "device_seconds": network.profile(feeds).seconds,
    }
