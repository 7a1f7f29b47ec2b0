"""The convolution calls on WebGPU, each as a graph of one unit. Importing this imports wgpu."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from faltung import extras
from faltung.conv.arrays import Array, DType, Shape, check_out, result_type, type_of
from faltung.conv.call import Operation, Parameters
from faltung.conv.geometry import Layout
from faltung.conv.options import LayerOptions
from faltung.cpu.convolution import Convolution, layer_epilogue
from faltung.cpu.views import View
from faltung.elementwise import Program
from faltung.graph import primitives
from faltung.graph.constants import Constant
from faltung.graph.trace import Tensor
from faltung.notation import format_workload
from faltung.schedule import UnservedError
from faltung.workload import ShapeError, Workload

with extras.explaining():
    from faltung.webgpu import schedules
    from faltung.webgpu.device import Device, default_device
    from faltung.webgpu.lowering import Argument, Lowering, lower_call
    from faltung.webgpu.plan import memory_order
    from faltung.webgpu.program import check_type
    from faltung.webgpu.shader import FLOAT

_KEPT_PLANS = 128


def _nchw(array: Array, layout: Layout) -> Array:
    return array.transpose(layout.inward).transpose(0, 3, 1, 2)


def _describe(array: Array | Tensor) -> Argument:
    return array if isinstance(array, Tensor) else (array.shape, memory_order(array.strides))


def _lower(
    device: Device,
    primitive: primitives.Primitive,
    program: Program,
    algorithm: str,
    order: tuple[int, ...],
    *arguments: Argument,
) -> Lowering:
    choose = functools.partial(schedules.choose, device.info, algorithm=algorithm)
    return lower_call(device, primitive, program, arguments, order, choose)


_one_shot = functools.lru_cache(_KEPT_PLANS)(_lower)


def _result(out: object, shape: Shape, dtype: DType) -> Array:
    check_type(dtype)
    return np.empty(shape, dtype) if out is None else check_out(out, shape, dtype)


class Layer:
    """An operation with its parameters, which stay on the device if they are `constant`."""

    def __init__(
        self, operation: Operation, options: LayerOptions, parameters: Parameters, *, constant: bool
    ) -> None:
        self._operation, self._options, self._parameters = operation, options, parameters
        self._device = default_device()
        w, bias, alpha = parameters
        if bias is None:
            bias = np.zeros(operation.channels(options.geometry, w.shape), FLOAT)
        arrays = [_nchw(w, options.geometry.weight_layout)]
        arrays += [vector[None, :, None, None] for vector in (bias, alpha) if vector is not None]
        self._arguments: Sequence[Array | Tensor] = arrays
        self._lower = _one_shot
        if constant:
            self._arguments = [Tensor.of(Constant.of(array)) for array in arrays]
            self._lower = functools.lru_cache(_KEPT_PLANS)(_lower)

    def _prepare(
        self, x: Array, residual: Array | None, out: object
    ) -> tuple[Lowering, list[Array], Array]:
        options, (w, bias, alpha) = self._options, self._parameters
        dtype = result_type(x.dtype, w.dtype, bias=type_of(bias), residual=type_of(residual))
        problem = self._operation.problem(options.geometry, x.shape, w.shape)
        layout = problem.result_layout
        shape = layout.from_engine(problem.result_shape)
        if residual is not None and residual.shape != shape:
            raise ShapeError(f"residual must have the result's shape {shape}, not {residual.shape}")
        y, arguments = _result(out, shape, dtype), [_nchw(x, layout), *self._arguments]
        if residual is not None:
            arguments.insert(3, _nchw(residual, layout))
        # Only which operands there are decides the program.
        some = View.flat(0, FLOAT, 0)
        term, slope = (None if array is None else some for array in (residual, alpha))
        program = layer_epilogue(FLOAT, some, term, options.activation, slope).program
        kind = primitives.Conv if problem.kernels is Convolution else primitives.ConvTranspose
        order = memory_order(_nchw(y, layout).strides)
        described = kind(problem.workload), program, options.algorithm, order
        lowering = self._lower(self._device, *described, *map(_describe, arguments))
        return lowering, [a for a in arguments if not isinstance(a, Tensor)], y

    def __call__(self, x: Array, residual: Array | None, out: object) -> Array:
        """The result, as `conv2d` gives it."""
        lowering, arrays, y = self._prepare(x, residual, out)
        lowering.plan.run(arrays, [_nchw(y, self._options.geometry.layout)])
        return out if isinstance(out, np.ndarray) else y

    def explain(self, shape: Shape, dtype: DType) -> list[tuple[str, str]]:
        """Labelled facts about how a contiguous input would run."""
        workload = self._options.geometry.workload(shape, self._parameters.w.shape)
        lowering, info = self._prepare(np.empty(shape, dtype), None, None)[0], self._device.info
        return [
            ("workload", format_workload(workload)),
            ("kernels", f"float32 on {info['name']}" + ", in software" * info["software"]),
            ("algorithm", "; ".join(piece.algorithm for piece in lowering.pieces)),
            ("dispatches", str(len(lowering.plan.dispatches))),
            ("scratch", f"{sum(lowering.plan.block_bytes)} bytes, with the input and the result"),
        ]


def weight_gradient(
    options: LayerOptions, workload: Workload, x: Array, dy: Array, out: object
) -> Array:
    """The gradient of the weights, as `conv2d_grad_weight` gives it."""
    geometry = options.geometry
    if options.algorithm.startswith("winograd"):
        raise UnservedError(
            f"algorithm={options.algorithm!r} cannot serve a weight gradient on device='webgpu'"
        )
    shape = geometry.weight_layout.from_engine(workload.weight_shape)
    dw = _result(out, shape, result_type(x.dtype, dy.dtype, ("x", "dy")))
    arrays = [_nchw(array, geometry.layout) for array in (x, dy)]
    result, primitive = _nchw(dw, geometry.weight_layout), primitives.ConvWeightGradient(workload)
    described = primitive, Program(), options.algorithm, memory_order(result.strides)
    lowering = _one_shot(default_device(), *described, *map(_describe, arrays))
    if workload.batch:
        lowering.plan.run(arrays, [result])
    else:
        dw[...] = 0
    return out if isinstance(out, np.ndarray) else dw
