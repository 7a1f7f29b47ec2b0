"""The layers of a sweep, which are quick to prepare and to check.

Their data are slices of one pool of random numbers, and their answers are compared with float64 at
a sample of places.
"""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from faltung.bench.gradients import Gradient
from faltung.bench.layer import FrameGraph, Layer, conv_arguments, named_algorithm
from faltung.bench.model import Array, Options, Runner
from faltung.conv import QuantizedConv2d
from faltung.cpu.memory import empty
from faltung.schedule.choice import ERROR_BOUND
from faltung.tuning import sampling
from faltung.workload import Workload

_POOL = 1 << 23
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
# Bytes cover four standard deviations each way.
_STEP, _ZERO = np.float32(1 / 32), np.uint8(128)


@functools.cache
def _pool() -> Array:
    return np.random.default_rng(0).standard_normal(
        dtype=np.float32, out=empty((_POOL,), np.float32)
    )


def normal(shape: Sequence[int], seed: int, *, relu: bool = False) -> Array:
    """Normal data that must not be written to, or what a ReLU leaves of them."""
    count, rest = math.prod(shape), _pool()[seed * 4096 :]
    x = (rest[:count] if count <= rest.size else np.resize(rest, count)).reshape(shape)
    return np.maximum(x, 0, out=empty(x.shape, x.dtype)) if relu else x


@dataclass(frozen=True)
class PooledLayer(Layer):
    """Copies of a forward convolution."""

    tolerance: ClassVar[float] = ERROR_BOUND

    def input(self) -> Array:
        batch, height, width, channels = self.workload.input_shape
        return normal((batch, channels, height, width), 0, relu=self.relu)

    def _channels_last(self) -> Array:
        return normal(self.workload.input_shape, 0, relu=self.relu)

    def input_in(self, layout: str) -> Array:
        return self._channels_last() if layout == "NHWC" else self.input()

    def _parameters(self) -> list[tuple[Array, Array]]:
        outputs, height, width, inputs = self.workload.weight_shape
        shape, scale = (outputs, inputs, height, width), (inputs * height * width) ** -0.5
        seeds = range(1, 1 + self.copies)
        return [
            (normal(shape, seed) * scale, normal([outputs], seed) / np.float32(10))
            for seed in seeds
        ]

    def onnx_file(self) -> Path:
        # An engine has read one file before its process is asked for the next.
        path = Path(tempfile.gettempdir(), "layer.onnx")
        path.write_bytes(self.to_onnx().SerializeToString())
        return path

    def error(self, y: Array) -> float:
        """Of Faltung's result for one copy, over the largest output."""
        ((w, bias),) = self._parameters()
        x, w = self._channels_last(), w.transpose(_TO_NHWC)
        return sampling.forward_error(self.workload, x, w, bias, y.transpose(_TO_NHWC))


def _weight_step(workload: Workload) -> np.float32:
    return np.float32(_STEP / math.sqrt(workload.group_inputs * workload.taps))


def _quantized(workload: Workload, w: Array, bias: Array) -> tuple[NDArray[Any], NDArray[Any]]:
    step = _weight_step(workload)
    codes = np.rint(w / step).clip(-127, 127).astype(np.int8)
    return codes, np.rint(bias / (step * _STEP)).astype(np.int32)


class _QdqGraph(FrameGraph):
    """Each convolution between quantizers, in the form that the peers turn into integer kernels."""

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _rounded(self, source: str) -> str:
        grid = self._constant(_STEP), self._constant(_ZERO)
        return self.add("DequantizeLinear", [self.add("QuantizeLinear", [source, *grid]), *grid])

    def start(self) -> str:
        return self._rounded(super().start())

    def parameters(self, workload: Workload, weights: Array, bias: Array) -> list[str]:
        step = _weight_step(workload)
        pairs = zip(_quantized(workload, weights, bias), (step, step * _STEP), strict=True)
        return [
            self.add("DequantizeLinear", [*map(self._constant, (codes, s, codes.dtype.type(0)))])
            for codes, s in pairs
        ]

    def conv(self, workload: Workload, weights: Array, bias: Array, source: str) -> str:
        return self._rounded(super().conv(workload, weights, bias, source))

    def probe(self, source: str, size: Sequence[int], index: int) -> str:
        # Without a quantizer behind it, a probe would have its whole input converted to float32.
        return self._rounded(super().probe(source, size, index))


@dataclass(frozen=True)
class PooledInt8Layer(PooledLayer):
    """Copies of a convolution from uint8 to uint8."""

    tolerance: ClassVar[float] = 0.51

    def _graph(self) -> FrameGraph:
        return _QdqGraph()

    def _codes(self) -> NDArray[np.uint8]:
        return (self._channels_last() / _STEP + (_ZERO + 0.5)).clip(0, 255).astype(np.uint8)

    def to_faltung(self, options: Options) -> Runner:
        x = self._codes()
        layers = [
            QuantizedConv2d(
                *_quantized(self.workload, w, bias),
                w_scale=_weight_step(self.workload),
                x_scale=_STEP,
                x_zero_point=_ZERO,
                y_scale=_STEP,
                y_zero_point=_ZERO,
                **conv_arguments(self.workload, replace(options, layout="NHWC")),
            )
            for w, bias in self._parameters()
        ]
        steps: Sequence[Any] = layers
        return Runner(
            lambda: [self._apply(steps, x).transpose(_TO_NCHW)],  # type: ignore[list-item]
            lambda: named_algorithm(layers[0].explain(x.shape)),
        )

    def error(self, y: Array) -> float:
        """In steps of the result."""
        w, bias = _quantized(self.workload, *self._parameters()[0])
        x = self._codes().astype(np.int16) - int(_ZERO)
        places, sums = sampling.forward(self.workload, x, w.transpose(_TO_NHWC), bias)
        right = (sums * _weight_step(self.workload) + int(_ZERO)).clip(0, 255)
        return float(np.abs(y.transpose(_TO_NHWC)[places] - right).max())


@dataclass(frozen=True)
class PooledGradient(Gradient):
    """A gradient. With `relu`, half of both the input and the output's gradient is zero."""

    relu: bool = False
    tolerance: ClassVar[float] = ERROR_BOUND

    def _arrays(self) -> tuple[Array, Array, Array]:
        workload = self.workload
        return (
            normal(workload.input_shape, 0, relu=self.relu),
            normal(workload.weight_shape, 1),
            normal(workload.output_shape, 2, relu=self.relu),
        )

    def error(self, y: Array) -> float:
        """Over the largest value of the gradient."""
        x, w, dy = self._arrays()
        if self.of_weights:
            sample = sampling.weight_gradient(self.workload, x, dy)
        else:
            sample = sampling.input_gradient(self.workload, dy, w)
        return sampling.error(y.transpose(_TO_NHWC), sample)
