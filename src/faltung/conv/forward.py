"""The forward convolution: one call that packs as it goes, and a layer that packs once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from faltung.conv import one_shot
from faltung.conv.arrays import Array, DType, Shape, TensorLike, as_array, type_of
from faltung.conv.call import BaseCall, FloatCall, Parameters, Problem, Strides
from faltung.conv.geometry import Geometry, Padding, Pair, shape_argument
from faltung.conv.options import LayerOptions
from faltung.cpu.convolution import Convolution
from faltung.cpu.memory import pages
from faltung.cpu.plan import Plan
from faltung.cpu.views import View, dense_strides
from faltung.notation import format_workload

LAYER_PLANS = 32


@dataclass(frozen=True)
class _Forward:
    """From a workload's input to its output."""

    def channels(self, geometry: Geometry, w_shape: Shape) -> int:
        return geometry.weight_sizes(w_shape)[0]

    def problem(self, geometry: Geometry, x_shape: Shape, w_shape: Shape) -> Problem:
        workload = geometry.workload(x_shape, w_shape)
        return Problem(
            Convolution, workload, workload.output_shape, geometry.weight_layout, geometry.layout
        )


_FORWARD = _Forward()


def conv2d(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NCHW",
    weight_layout: str = "OIHW",
    activation: str | None = None,
    alpha: TensorLike | None = None,
    residual: TensorLike | None = None,
    algorithm: str = "auto",
    threads: int | None = None,
    device: str = "cpu",
    out: TensorLike | None = None,
) -> Array:
    """Compute `activation(conv(x, w) + bias + residual)`, where `conv` is cross-correlation.

    The weights are packed on every call; `Conv2d` packs them once.

    Args:
        x: Images in `layout`: anything NumPy or DLPack gives on the CPU, with any strides.
        w: Weights in `weight_layout`, whose I axis counts the input channels of one group.
        bias: One value per output channel.
        stride: An int or `(h, w)`.
        padding: An int, `(h, w)`, `((top, bottom), (left, right))`, "valid", "same" (an odd pixel
            goes last) or "same_lower".
        dilation: An int or `(h, w)`.
        groups: The number of separate convolutions that the channels are split into.
        layout: Any order of the letters NCHW, for `x`, `residual` and the result.
        weight_layout: Any order of the letters OIHW.
        activation: A name in `faltung.activations.ACTIVATIONS`, such as "relu", "silu" or "gelu".
        alpha: The slope of "leaky_relu", "prelu" or "elu": a scalar, or one per output channel.
        residual: An array of the result's shape.
        algorithm: "auto", "direct", "im2col", "winograd", "winograd2", "winograd4" or "winograd6".
        threads: By default, as many as the process may use. The result does not depend on it.
        device: "cpu", or "webgpu" for a GPU, which computes in float32.
        out: Receives the result, and must have its shape and type. It may overlap the inputs.

    Returns:
        `out`, or a new C-contiguous array whose type NumPy promotes from the inputs'.

    Raises:
        ValueError: A shape or an option is wrong, or `algorithm` cannot serve the call.
        TypeError: An argument has the wrong type, or `x` and `w` both hold integers.
    """
    geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
    options = LayerOptions.parse(geometry, activation, algorithm, threads, device)
    return one_shot.compute(
        _FORWARD, options, x, w, bias=bias, alpha=alpha, residual=residual, out=out
    )


class Conv2d:
    """A convolution with its own packed copy of the weights, for inputs of any size.

    The arguments are those of `conv2d`. A layer can be pickled, and called from several threads
    at once.
    """

    def __init__(
        self,
        w: TensorLike,
        bias: TensorLike | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        layout: str = "NCHW",
        weight_layout: str = "OIHW",
        activation: str | None = None,
        alpha: TensorLike | None = None,
        algorithm: str = "auto",
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
        options = LayerOptions.parse(geometry, activation, algorithm, threads, device)
        given = Parameters.parse(_FORWARD, options, w, bias, alpha)
        copies = Parameters(given.w.copy("K"), *(a if a is None else a.copy() for a in given[1:]))
        self.__setstate__((options, copies))

    def __getstate__(self) -> tuple[LayerOptions, Parameters]:
        return self._options, self._parameters

    def __setstate__(self, state: tuple[LayerOptions, Parameters]) -> None:
        self._options, self._parameters = options, parameters = state
        self._gpu = None
        if options.device == "webgpu":
            from faltung.conv import gpu

            self._gpu = gpu.Layer(_FORWARD, options, parameters, constant=True)
        call = functools.partial(
            FloatCall, _FORWARD, options, options.machine(), *parameters.signature
        )
        # These caches take no lock, which a fork could leave held, and do not refer to the layer,
        # which would keep its weights alive until a garbage collection.
        self._call = functools.lru_cache(LAYER_PLANS)(call)
        self._plan = functools.lru_cache(LAYER_PLANS)(_PackedWeights(parameters).plan)

    def _forget_plans(self) -> None:
        self.__setstate__(self.__getstate__())

    def __call__(
        self, x: TensorLike, residual: TensorLike | None = None, out: TensorLike | None = None
    ) -> Array:
        """Convolve `x`. See `conv2d` for `residual` and `out`."""
        x = as_array(x, "x")
        residual = None if residual is None else as_array(residual, "residual")
        if self._gpu is not None:
            return self._gpu(x, residual, out)
        return self._call(x.shape, x.dtype, type_of(residual)).run(self._plan, x, residual, out)

    def __repr__(self) -> str:
        return f"<Conv2d {self._options.describe(self._parameters.w.shape)}>"

    def explain(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> str:
        """Describe how a contiguous input would run, and why no other way was chosen.

        `dtype` is the input's, by default float32. This compiles and packs as a call would.
        """
        shape = shape_argument(input_shape, "input_shape")
        dtype = np.dtype(np.float32 if dtype is None else dtype)
        if self._gpu is not None:
            return _lines(self._gpu.explain(shape, dtype))
        call = self._call(shape, dtype, None)
        strides = tuple(
            tuple(call.compute_type.itemsize * stride for stride in dense_strides(sizes))
            for sizes in (shape, call.result_shape)
        )
        assert isinstance(call.kernels, Convolution)
        return explanation(call, call.kernels, self._plan(call, strides))


def explanation(call: BaseCall, kernels: Convolution, plan: Plan) -> str:
    """What runs and why, one fact a line."""
    choice = kernels.choice
    tile = choice.schedule.tile
    facts = [
        ("workload", format_workload(kernels.workload)),
        ("kernels", f"{kernels.algorithm.dtype} on {call.target.isa}"),
        ("algorithm", f"{kernels}"),
        *[("tuned", "this schedule was the quickest on this processor")] * choice.tuned,
        ("tiles", f"{tile.rows} pixels by {tile.vectors} vectors of channels in registers"),
        ("threads", f"{plan.threads}"),
        ("packed weights", f"{kernels.packed_bytes} bytes"),
        ("scratch", f"{plan.scratch_bytes} bytes a thread"),
        *(("not chosen", f"{name}: {reason}") for name, reason in choice.rivals),
    ]
    return _lines(facts)


def _lines(facts: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<16}{fact}" for label, fact in facts)


class _Bound(NamedTuple):
    """A layer's parameters in one type, as views that keep their arrays alive."""

    w: View
    bias: View | None
    alpha: View | None


class _PackedWeights:
    """A layer's weights in each type and packed form that its calls have needed so far.

    Threads that race may each make an entry. They are equal, and only a finished one is stored.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._bound: dict[DType, _Bound] = {}
        self._packed: dict[object, View] = {}

    def plan(self, call: FloatCall, strides: tuple[Strides, ...]) -> Plan:
        dtype = call.compute_type
        if dtype not in self._bound:
            w, *vectors = self._parameters.native(dtype)
            self._bound[dtype] = _Bound(
                View.of(w.transpose(call.options.geometry.weight_layout.inward)),
                *(None if vector is None else View.of(vector) for vector in vectors),
            )
        bound = self._bound[dtype]
        if (key := call.kernels.size_class) not in self._packed:
            packed = View.of(pages(call.kernels.packed_bytes).view(dtype).reshape(1, 1, 1, -1))
            call.plan(call.kernels.pack(bound.w, packed, call.threads)).run()
            self._packed.setdefault(key, packed)
        steps = call.steps(strides, bound.w, self._packed[key], bound.bias, bound.alpha)
        return call.plan(steps)
