"""The forward convolution: one call that packs as it goes, and a layer that packs once."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from faltung.conv.arrays import Array, DType, Tensor, as_array, check_real, per_channel
from faltung.conv.call import Call, Parameters, Strides
from faltung.conv.geometry import Geometry, Padding, Pair, shape_argument
from faltung.conv.options import Options
from faltung.cpu.memory import pages
from faltung.cpu.plan import Plan
from faltung.cpu.views import View, dense_strides

# Plans are a few kilobytes each. The one-shot cache must hold every layer of a large network.
_ONE_SHOT_PLANS = 512
_LAYER_PLANS = 32
# Holds 512 x 512 float32 weights for F(6,3). A larger workspace is freed after its call.
_KEPT_WORKSPACE_BYTES = 80 * 2**20

_one_shot_call = functools.lru_cache(_ONE_SHOT_PLANS)(Call)
_thread = threading.local()


def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NCHW",
    weight_layout: str = "OIHW",
    activation: str | None = None,
    alpha: Tensor | None = None,
    residual: Tensor | None = None,
    algorithm: str = "auto",
    threads: int | None = None,
    device: str = "cpu",
    out: Tensor | None = None,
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
        activation: "relu", "relu6", "leaky_relu", "prelu", "elu", "sigmoid", "tanh", "silu",
            "gelu" or "hardswish".
        alpha: The slope of "leaky_relu", "prelu" or "elu": a scalar, or one per output channel.
        residual: An array of the result's shape.
        algorithm: "auto", "direct", "im2col", "winograd", "winograd2", "winograd4" or "winograd6".
        threads: By default, as many as the process may use. The result does not depend on it.
        device: "cpu".
        out: Receives the result, and must have its shape and type. It may overlap the inputs.

    Returns:
        `out`, or a new C-contiguous array whose type NumPy promotes from the inputs'.

    Raises:
        ValueError: A shape or an option is wrong, or `algorithm` cannot serve the call.
        TypeError: An argument has the wrong type, or `x` and `w` both hold integers.
    """
    geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
    options = Options.parse(geometry, activation, algorithm, threads, device)
    given = _parameters(options, w, bias, alpha)
    x = as_array(x, "x")
    residual = None if residual is None else as_array(residual, "residual")
    call = _one_shot_call(
        options, options.machine(), *_signature(given), x.shape, x.dtype, _type_of(residual)
    )
    w, *vectors = given.native(call.compute_type)
    workspace = _workspace(call.kernels.packed_bytes)
    planner = functools.partial(_one_shot_plan, w.strides, *(v is not None for v in vectors))
    operands = w, workspace, *(vector for vector in vectors if vector is not None)
    return call.run(planner, x, residual, out, operands)


class Conv2d:
    """A convolution with its own packed copy of the weights, for inputs of any size.

    The arguments are those of `conv2d`. A layer can be pickled, and called from several threads
    at once.
    """

    def __init__(
        self,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        layout: str = "NCHW",
        weight_layout: str = "OIHW",
        activation: str | None = None,
        alpha: Tensor | None = None,
        algorithm: str = "auto",
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
        options = Options.parse(geometry, activation, algorithm, threads, device)
        given = _parameters(options, w, bias, alpha)
        copies = Parameters(given.w.copy("K"), *(a if a is None else a.copy() for a in given[1:]))
        self.__setstate__((options, copies))

    def __getstate__(self) -> tuple[Options, Parameters]:
        return self._options, self._parameters

    def __setstate__(self, state: tuple[Options, Parameters]) -> None:
        self._options, self._parameters = options, parameters = state
        call = functools.partial(Call, options, options.machine(), *_signature(parameters))
        # These caches take no lock, which a fork could leave held, and do not refer to the layer,
        # which would keep its weights alive until a garbage collection.
        self._call = functools.lru_cache(_LAYER_PLANS)(call)
        self._plan = functools.lru_cache(_LAYER_PLANS)(_PackedWeights(parameters).plan)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Array:
        """Convolve `x`. See `conv2d` for `residual` and `out`."""
        x = as_array(x, "x")
        residual = None if residual is None else as_array(residual, "residual")
        return self._call(x.shape, x.dtype, _type_of(residual)).run(self._plan, x, residual, out)

    def __repr__(self) -> str:
        (stride, padding, dilation, groups, layout, weights), activation, *_ = self._options
        return (
            f"<Conv2d {weights.letters} {self._parameters.w.shape} on {layout.letters}, {stride=}, "
            f"{padding=}, {dilation=}, {groups=}, {activation=}>"
        )

    def explain(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> str:
        """Describe how a contiguous input would run, and why no other way was chosen.

        `dtype` is the input's, by default float32. This compiles and packs as a call would.
        """
        shape = shape_argument(input_shape, "input_shape")
        call = self._call(shape, np.dtype(np.float32 if dtype is None else dtype), None)
        strides = tuple(
            tuple(call.compute_type.itemsize * stride for stride in dense_strides(sizes))
            for sizes in (shape, call.result_shape)
        )
        return call.explain(self._plan(call, strides))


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

    def plan(self, call: Call, strides: tuple[Strides, ...]) -> Plan:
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


@functools.lru_cache(_ONE_SHOT_PLANS)
def _one_shot_plan(
    w_strides: Strides, has_bias: bool, has_alpha: bool, call: Call, strides: tuple[Strides, ...]
) -> Plan:
    """Pack and convolve. The further slots are w, the workspace, and any bias and alpha."""
    slots = itertools.count(len(strides))
    dtype, workload = call.compute_type, call.workload
    w = call.view(
        next(slots), call.options.geometry.weight_layout, workload.weight_shape, w_strides
    )
    packed = View.flat(call.kernels.packed_bytes, dtype, next(slots))
    bias, alpha = (
        View.flat(workload.out_channels * dtype.itemsize, dtype, next(slots)) if present else None
        for present in (has_bias, has_alpha)
    )
    packing = call.kernels.pack(w, packed, call.threads)
    return call.plan([*packing, *call.steps(strides, w, packed, bias, alpha)])


def _workspace(size_bytes: int) -> Array:
    """Memory for packed weights. Each thread reuses its own, since fresh pages cost faults."""
    memory: Array | None = getattr(_thread, "workspace", None)
    if memory is None or memory.nbytes < size_bytes:
        memory = pages(size_bytes)
        if size_bytes <= _KEPT_WORKSPACE_BYTES:
            _thread.workspace = memory
    return memory


def _parameters(
    options: Options, w: Tensor, bias: Tensor | None, alpha: Tensor | None
) -> Parameters:
    w = as_array(w, "w")
    check_real(w.dtype, "w")
    channels = options.geometry.weight_sizes(w.shape)[0]
    bias = None if bias is None else per_channel(bias, "bias", channels)
    return Parameters(w, bias, options.slopes(alpha, channels))


def _signature(parameters: Parameters) -> tuple[tuple[int, ...], DType, DType | None]:
    return parameters.w.shape, parameters.w.dtype, _type_of(parameters.bias)


def _type_of(array: Array | None) -> DType | None:
    return None if array is None else array.dtype
