"""The gradients of a convolution with respect to its input and to its weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from faltung.conv import one_shot
from faltung.conv.arrays import Array, DType, Shape, TensorLike, as_array, native, result_type
from faltung.conv.call import BaseCall, Problem, Strides
from faltung.conv.geometry import Geometry, Padding, Pair, shape_argument
from faltung.conv.options import LayerOptions, Machine
from faltung.cpu.convolution import TransposedConvolution, WeightGradient
from faltung.cpu.plan import Plan
from faltung.cpu.views import View
from faltung.workload import ShapeError, Workload


def _workload(geometry: Geometry, x_shape: Shape, w_shape: Shape, dy_shape: Shape) -> Workload:
    """The forward convolution, which must give a result of the shape of dy."""
    workload = geometry.workload(x_shape, w_shape)
    if dy_shape != (expected := geometry.layout.from_engine(workload.output_shape)):
        raise ShapeError(
            f"dy must have the shape of the convolution's result, {geometry.layout.letters} "
            f"{expected}, not {dy_shape}"
        )
    return workload


@dataclass(frozen=True)
class _InputGradient:
    """From a workload's output to its input, whose size the output alone would not settle."""

    input_shape: Shape

    def channels(self, geometry: Geometry, w_shape: Shape) -> int:
        return geometry.weight_sizes(w_shape)[3] * geometry.groups

    def problem(self, geometry: Geometry, x_shape: Shape, w_shape: Shape) -> Problem:
        geometry.layout.sizes(self.input_shape, "input_shape")
        workload = _workload(geometry, self.input_shape, w_shape, x_shape)
        layouts = geometry.weight_layout, geometry.layout
        return Problem(TransposedConvolution, workload, workload.input_shape, *layouts)


@functools.cache
def _check_types(dy: DType, w: DType) -> None:
    """Refuse what the shared call would, but under the names that the caller knows."""
    result_type(dy, w, ("dy", "w"))


def conv2d_grad_input(
    dy: TensorLike,
    w: TensorLike,
    input_shape: Sequence[int],
    *,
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
    """Compute the gradient of `sum(conv2d(x, w) * dy)` with respect to x.

    The options, types and errors are those of the `conv2d` call.

    Args:
        dy: The gradient of the convolution's result, before any activation, in `layout`.
        w: The weights, in `weight_layout`.
        input_shape: The shape of x, and so of the result, in `layout`.
    """
    geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
    options = LayerOptions.parse(geometry, None, algorithm, threads, device)
    return input_gradient(options, dy, w, shape_argument(input_shape, "input_shape"), out)


def input_gradient(
    options: LayerOptions,
    dy: TensorLike,
    w: TensorLike,
    input_shape: Shape,
    out: TensorLike | None = None,
) -> Array:
    """`conv2d_grad_input` for a caller that keeps its checked options."""
    dy, w = as_array(dy, "dy"), as_array(w, "w")
    _check_types(dy.dtype, w.dtype)
    return one_shot.compute(_InputGradient(input_shape), options, dy, w, out=out)


class _WeightCall(BaseCall):
    """Its plans take the addresses of x, the result, dy and the workspace."""

    def __init__(
        self,
        options: LayerOptions,
        machine: Machine,
        w_shape: Shape,
        x_shape: Shape,
        x_type: DType,
        dy_shape: Shape,
        dy_type: DType,
    ) -> None:
        super().__init__(options, machine, result_type(x_type, dy_type, ("x", "dy")))
        options.geometry.weight_layout.sizes(w_shape, "weight_shape")
        workload = _workload(options.geometry, x_shape, w_shape, dy_shape)
        self.x_shape, self.dy_shape, self.result_shape = x_shape, dy_shape, w_shape
        self.kernels = WeightGradient(workload, self.compute_type, self.target, options.algorithm)


_weight_call = functools.lru_cache(one_shot.KEPT_PLANS)(_WeightCall)


@functools.lru_cache(one_shot.KEPT_PLANS)
def _weight_plan(dy_strides: Strides, call: _WeightCall, strides: tuple[Strides, ...]) -> Plan:
    geometry = call.options.geometry
    x = call.view(0, geometry.layout, call.x_shape, strides[0])
    dw = call.view(1, geometry.weight_layout, call.result_shape, strides[1])
    dy = call.view(2, geometry.layout, call.dy_shape, dy_strides)
    workspace = View.flat(call.kernels.workspace_bytes, call.compute_type, 3)
    return call.plan(call.kernels.steps(x, dy, workspace, dw, call.threads))


def conv2d_grad_weight(
    x: TensorLike,
    dy: TensorLike,
    weight_shape: Sequence[int],
    *,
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
    """Compute the gradient of `sum(conv2d(x, w) * dy)` with respect to w.

    The options, types and errors are those of the `conv2d` call. An empty batch gives zeros.

    Args:
        x: The images, in `layout`.
        dy: The gradient of the convolution's result, before any activation, in `layout`.
        weight_shape: The shape of w, and so of the result, in `weight_layout`.
    """
    geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout)
    options = LayerOptions.parse(geometry, None, algorithm, threads, device)
    return weight_gradient(options, x, dy, shape_argument(weight_shape, "weight_shape"), out)


def weight_gradient(
    options: LayerOptions,
    x: TensorLike,
    dy: TensorLike,
    weight_shape: Shape,
    out: TensorLike | None = None,
) -> Array:
    """`conv2d_grad_weight` for a caller that keeps its checked options."""
    x, dy = as_array(x, "x"), as_array(dy, "dy")
    if options.device == "webgpu":
        from faltung.conv import gpu

        options.geometry.weight_layout.sizes(weight_shape, "weight_shape")
        workload = _workload(options.geometry, x.shape, weight_shape, dy.shape)
        return gpu.weight_gradient(options, workload, x, dy, out)
    call = _weight_call(
        options, options.machine(), weight_shape, x.shape, x.dtype, dy.shape, dy.dtype
    )
    dy = native(dy, call.compute_type)
    operands = dy, one_shot.workspace(call.kernels.workspace_bytes)
    return call.run(functools.partial(_weight_plan, dy.strides), x, None, out, operands)
