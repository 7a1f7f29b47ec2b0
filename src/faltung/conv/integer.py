"""Convolution of 8-bit integers: exact int32 sums, and a layer that requantizes them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from faltung.conv.arrays import Array, DType, Shape, TensorLike, as_array, per_channel, type_of
from faltung.conv.call import BaseCall, Strides
from faltung.conv.forward import LAYER_PLANS, explanation
from faltung.conv.geometry import Geometry, Padding, Pair, shape_argument
from faltung.conv.options import LayerOptions, Machine, one_of
from faltung.conv.quantities import (
    BYTE_TYPES,
    Requantization,
    bounds,
    check_bytes,
    check_fits,
    scale,
    whole,
)
from faltung.cpu.convolution import IntegerConvolution, IntegerWeights
from faltung.cpu.convolution.calibrated import (
    CalibratedConvolution,
    Calibration,
    input_ranges,
    widest,
)
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Plan
from faltung.cpu.views import View, dense_strides

_INT32 = np.dtype(np.int32)
_CALIBRATED_TILES = {"auto": 2, "winograd": 2, "winograd2": 2, "winograd4": 4}


class _Layer(NamedTuple):
    """A layer's checked arguments, which hold nothing of this machine. `bias` joins the sums."""

    options: LayerOptions
    w_shape: Shape
    weights: IntegerWeights
    x_zero_point: int
    bias: Array | None
    requantization: Requantization | None = None
    ranges: Array | None = None

    @staticmethod
    def parse(
        options: LayerOptions,
        w: TensorLike,
        w_zero_point: TensorLike,
        x_zero_point: TensorLike,
        bias: TensorLike | None,
    ) -> _Layer:
        one_of(options.device, "device", ("cpu",))
        w = as_array(w, "w")
        check_bytes(w.dtype, "w")
        channels = options.geometry.weight_sizes(w.shape)[0]
        w_zero_point = whole(w_zero_point, "w_zero_point", channels)
        check_fits(w_zero_point, "w_zero_point", w.dtype)
        if bias is not None:
            bias = whole(per_channel(bias, "bias", channels), "bias", channels)
            check_fits(bias, "bias", _INT32)
            bias = bias.astype(_INT32)
        ordered = w.transpose(options.geometry.weight_layout.inward).copy()
        weights = IntegerWeights(ordered, w_zero_point)
        return _Layer(options, w.shape, weights, int(whole(x_zero_point, "x_zero_point")), bias)

    def largest_sum(self, lowest: int, highest: int) -> int:
        """A bound on the sums of inputs in a range, and of padding."""
        below, above = max(self.x_zero_point - lowest, 0), max(highest - self.x_zero_point, 0)
        return self.weights.largest_sum(below, above, 0 if self.bias is None else self.bias)

    def calibrated(self, samples: Iterable[TensorLike]) -> _Layer:
        """The layer with the ranges of its transformed inputs."""
        geometry, ranges = self.options.geometry, []
        algorithm = one_of(self.options.algorithm, "a calibrated algorithm", _CALIBRATED_TILES)
        for given in samples:
            sample = as_array(given, "a sample")
            check_bytes(sample.dtype, "a sample")
            workload = geometry.workload(sample.shape, self.w_shape)
            x, tile = sample.transpose(geometry.layout.inward), _CALIBRATED_TILES[algorithm]
            if len(x):
                ranges.append(input_ranges(workload, x, self.x_zero_point, tile))
        if not ranges:
            raise ValueError("samples must hold at least one image")
        return self._replace(ranges=widest(ranges))


class _IntegerCall(BaseCall):
    """All that follows from a layer and the shape and types of its inputs."""

    def __init__(
        self, layer: _Layer, machine: Machine, shape: Shape, dtype: DType, residual: DType | None
    ) -> None:
        check_bytes(dtype, "x")
        check_fits(layer.x_zero_point, "x_zero_point", dtype)
        super().__init__(layer.options, machine, _INT32)
        if (last := layer.requantization) is not None:
            typed = last.y_zero_point.dtype in BYTE_TYPES
            self.result_type = last.y_zero_point.dtype if typed else dtype
            check_fits(last.y_zero_point, "y_zero_point", self.result_type)
            if residual is not None:
                check_bytes(residual, "residual")
                check_fits(last.residual_zero_point, "residual_zero_point", residual)
                if last.residual_scale is None:
                    raise ValueError("a residual needs a layer that was given residual_scale")
        self.compute_type = self.result_type
        geometry, algorithm = layer.options.geometry, layer.options.algorithm
        workload = geometry.workload(shape, layer.w_shape)
        self.result_shape = geometry.layout.from_engine(workload.output_shape)
        self.images = [(shape, dtype), (self.result_shape, self.result_type)]
        self.images += [] if residual is None else [(self.result_shape, residual)]
        self.layer, self.zero_point = layer, dtype.type(layer.x_zero_point)
        self.always_fits = layer.largest_sum(np.iinfo(dtype).min, np.iinfo(dtype).max) < 2**31
        if layer.ranges is None:
            self.kernels = IntegerConvolution(workload, layer.weights, self.target, algorithm)
        else:
            calibration = Calibration(_CALIBRATED_TILES[algorithm], layer.ranges, self.zero_point)
            self.kernels = CalibratedConvolution(workload, layer.weights, self.target, calibration)

    def readable(self, image: Array) -> Array:
        """Bytes have no alignment and no order to put right."""
        return image

    def check_sums(self, x: Array) -> None:
        """Refuse an input unless its type, or else its extremes, prove that the sums fit int32."""
        if self.always_fits or not x.size:
            return
        lowest, highest = int(x.min()), int(x.max())
        if (largest := self.layer.largest_sum(lowest, highest)) >= 2**31:
            raise ValueError(
                f"with inputs from {lowest} to {highest}, a sum could reach {largest:,} and leave "
                "int32: convolve the input channels in parts, and add the results in int64"
            )


def _plan(packed: dict[object, View], call: _IntegerCall, strides: tuple[Strides, ...]) -> Plan:
    """The plan for x, the result and any residual. `packed` keeps the layer's packed weights."""
    layer, kernels, layout = call.layer, call.kernels, call.options.geometry.layout
    x, y, *residual = (
        call.view(slot, layout, shape, strides[slot], dtype)
        for slot, (shape, dtype) in enumerate(call.images)
    )
    if kernels.size_class not in packed:
        packed.setdefault(kernels.size_class, kernels.packed(call.threads))
    w, epilogue = packed[kernels.size_class], Epilogue[View]()
    if layer.requantization is not None:
        term = residual[0] if residual else None
        epilogue = layer.requantization.epilogue(call.options.activation, y, term)
    offset = kernels.offset(View.of(np.full((1, 1, 1, 1), call.zero_point)), layer.bias)
    return call.plan(kernels.steps(x, w, w, y, epilogue._replace(offset=offset), call.threads))


def conv2d_int8(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    x_zero_point: TensorLike = 0,
    w_zero_point: TensorLike = 0,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NCHW",
    weight_layout: str = "OIHW",
    algorithm: str = "auto",
    threads: int | None = None,
    device: str = "cpu",
    out: TensorLike | None = None,
) -> Array:
    """Compute `conv(x - x_zero_point, w - w_zero_point) + bias` exactly, as int32.

    Every algorithm and CPU gives the same bits. The weights are packed on every call.

    Args:
        x: Images of uint8 or int8. Padding stands for `x_zero_point`.
        w: Weights of uint8 or int8.
        bias: One integer per output channel.
        x_zero_point: An integer that the type of `x` can hold.
        w_zero_point: An integer that the type of `w` can hold, or one per output channel.

    The other arguments are those of `conv2d`. Winograd's tiles go up to "winograd4".

    Raises:
        ValueError: An argument is wrong, `algorithm` cannot serve the call, or the extremes of `x`
            leave room for a sum beyond int32.
        TypeError: An argument has the wrong type.
    """
    geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
    options = LayerOptions.parse(geometry, None, algorithm, threads, device)
    layer, x = _Layer.parse(options, w, w_zero_point, x_zero_point, bias), as_array(x, "x")
    call = _IntegerCall(layer, options.machine(), x.shape, x.dtype, None)
    call.check_sums(x)
    return call.run(functools.partial(_plan, {}), x, None, out)


class QuantizedConv2d:
    """A convolution from 8-bit images to 8-bit images, with its own packed copy of the weights.

    A byte `q` stands for `(q - zero_point) * scale`. The layer computes
    `activation(conv(x, w) + bias + residual)` from exact sums, and rounds it half to even. It can
    be pickled, and called from several threads at once.

    Args:
        w: Weights of uint8 or int8.
        bias: One value per output channel. Integers count in units of `x_scale * w_scale`, as in
            ONNX's QLinearConv, and floating-point numbers are real values.
        w_scale, w_zero_point: Scalars, or one per output channel.
        x_scale, x_zero_point: Scalars, for inputs of uint8 or int8.
        y_scale, y_zero_point: Scalars. A zero point of NumPy's uint8 or int8 gives the result its
            type, which otherwise is the input's.
        residual_scale, residual_zero_point: Scalars, for calls with an 8-bit residual.
        clamp: The lowest and highest real value, applied after any activation.
        winograd: "exact", or "calibrated" for lossy Winograd with 8-bit factors. Its tile is 2
            unless `algorithm` is "winograd4".
        samples: For "calibrated", an iterable of inputs like those of later calls.

    The other arguments are those of `conv2d`.
    """

    def __init__(
        self,
        w: TensorLike,
        bias: TensorLike | None = None,
        *,
        w_scale: TensorLike,
        x_scale: TensorLike,
        y_scale: TensorLike,
        w_zero_point: TensorLike = 0,
        x_zero_point: TensorLike = 0,
        y_zero_point: TensorLike = 0,
        residual_scale: TensorLike | None = None,
        residual_zero_point: TensorLike = 0,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        layout: str = "NCHW",
        weight_layout: str = "OIHW",
        activation: str | None = None,
        alpha: TensorLike | None = None,
        clamp: TensorLike | None = None,
        algorithm: str = "auto",
        winograd: str = "exact",
        samples: Iterable[TensorLike] | None = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
        options = LayerOptions.parse(geometry, activation, algorithm, threads, device)
        if (one_of(winograd, "winograd", ("exact", "calibrated")) == "exact") != (samples is None):
            raise ValueError('winograd="calibrated" and samples must be given together')
        bias = None if bias is None else as_array(bias, "bias")
        real_bias, whole_bias = (
            (bias, None) if bias is not None and bias.dtype.kind == "f" else (None, bias)
        )
        layer = _Layer.parse(options, w, w_zero_point, x_zero_point, whole_bias)
        channels = len(layer.weights.sums)
        slopes = options.slopes(alpha, channels)
        with np.errstate(over="ignore", under="ignore"):
            unit = scale(x_scale, "x_scale") * scale(w_scale, "w_scale", channels)
            y_scale = scale(y_scale, "y_scale")
            scale(unit / y_scale, "x_scale * w_scale / y_scale", channels)
        requantization = Requantization(
            unit,
            None if real_bias is None else per_channel(real_bias, "bias", channels).astype("f4"),
            None if slopes is None else slopes.copy(),
            bounds(clamp),
            y_scale,
            whole(y_zero_point, "y_zero_point"),
            None if residual_scale is None else scale(residual_scale, "residual_scale"),
            whole(residual_zero_point, "residual_zero_point"),
        )
        layer = layer._replace(requantization=requantization)
        self.__setstate__(layer if samples is None else layer.calibrated(samples))

    def __getstate__(self) -> _Layer:
        return self._layer

    def __setstate__(self, layer: _Layer) -> None:
        self._layer, keep = layer, functools.lru_cache(LAYER_PLANS)
        self._call = keep(functools.partial(_IntegerCall, layer, layer.options.machine()))
        self._plan = keep(functools.partial(_plan, {}))

    def __call__(
        self, x: TensorLike, residual: TensorLike | None = None, out: TensorLike | None = None
    ) -> Array:
        """Convolve `x`. See `conv2d` for `residual` and `out`, and `conv2d_int8` for errors."""
        x = as_array(x, "x")
        residual = None if residual is None else as_array(residual, "residual")
        call = self._call(x.shape, x.dtype, type_of(residual))
        call.check_sums(x)
        return call.run(self._plan, x, residual, out)

    def __repr__(self) -> str:
        return f"<QuantizedConv2d {self._layer.options.describe(self._layer.w_shape)}>"

    def explain(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> str:
        """Describe how a contiguous input would run, and why no other way was chosen.

        `dtype` is the input's: by default uint8, or int8 if its zero point is negative.
        """
        usual = BYTE_TYPES[self._layer.x_zero_point < 0]
        shape = shape_argument(input_shape, "input_shape")
        call = self._call(shape, np.dtype(usual if dtype is None else dtype), None)
        strides = tuple(dense_strides(sizes) for sizes, _ in call.images)
        return explanation(call, call.kernels, self._plan(call, strides))
