"""A checked call: what its shapes and types decide, and how its arrays reach a plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, Self

import numpy as np

from faltung.conv.arrays import (
    Array,
    DType,
    Shape,
    TensorLike,
    as_array,
    can_write,
    check_out,
    check_real,
    compute_type,
    native,
    per_channel,
    result_type,
    type_of,
)
from faltung.conv.geometry import Geometry, Layout
from faltung.conv.options import LayerOptions, Machine
from faltung.cpu.convolution import Convolution, TransposedConvolution, layer_epilogue
from faltung.cpu.memory import address, empty
from faltung.cpu.plan import Plan, Step, View
from faltung.workload import ShapeError, Workload

Strides = tuple[int, ...]


class Problem(NamedTuple):
    """The kernels for a workload, the shape of their result in the engine's order, and layouts."""

    kernels: type[Convolution | TransposedConvolution]
    workload: Workload
    result_shape: Shape
    w_layout: Layout
    result_layout: Layout


class Operation(Hashable, Protocol):
    """A product of images x and a second factor w. Equal operations share their plans."""

    def channels(self, geometry: Geometry, w_shape: Shape) -> int:
        """Check the shape of w, and count the result's channels."""

    def problem(self, geometry: Geometry, x_shape: Shape, w_shape: Shape) -> Problem:
        """Check the shapes, which are in the caller's layouts, and say what to compute."""


class Parameters(NamedTuple):
    """The weights in the caller's layout, with a bias and an `alpha` per output channel."""

    w: Array
    bias: Array | None
    alpha: Array | None

    @classmethod
    def parse(
        cls,
        operation: Operation,
        options: LayerOptions,
        w: TensorLike,
        bias: TensorLike | None,
        alpha: TensorLike | None,
    ) -> Parameters:
        """Check the arrays as a caller passed them."""
        w = as_array(w, "w")
        check_real(w.dtype, "w")
        channels = operation.channels(options.geometry, w.shape)
        bias = None if bias is None else per_channel(bias, "bias", channels)
        return cls(w, bias, options.slopes(alpha, channels))

    @property
    def signature(self) -> tuple[Shape, DType, DType | None]:
        """What a `FloatCall` depends on: the weights' shape and type, and the bias's type."""
        return self.w.shape, self.w.dtype, type_of(self.bias)

    def native(self, dtype: DType) -> Parameters:
        """The same values as kernels of this type read them, copied only where they must be."""
        bias, alpha = (
            None
            if vector is None
            else np.ascontiguousarray(native(vector, dtype))[None, None, None]
            for vector in (self.bias, self.alpha)
        )
        return Parameters(native(self.w, dtype), bias, alpha)


class BaseCall:
    """How arrays reach a plan, and how its result reaches the caller. It holds no data."""

    result_shape: Shape

    def __init__(self, options: LayerOptions, machine: Machine, dtype: DType) -> None:
        self.options = options
        self.target, self.threads = machine
        self.result_type, self.compute_type = dtype, compute_type(dtype)

    def view(
        self, slot: int, layout: Layout, shape: Shape, strides: Strides, dtype: DType | None = None
    ) -> View:
        """Describe a buffer from its shape and its strides in bytes, both in `layout`."""
        dtype = self.compute_type if dtype is None else dtype
        elements = layout.to_engine([stride // dtype.itemsize for stride in strides])
        return View(slot, layout.to_engine(shape), elements, dtype)

    def readable(self, image: Array) -> Array:
        """An input or a residual as the kernels read it."""
        return native(image, self.compute_type)

    def plan(self, steps: list[Step]) -> Plan:
        """Compile steps. Their tiles and packed weights suit only this call's instruction set."""
        return Plan(steps, self.threads, self.target)

    def run(
        self,
        planner: Callable[[Self, tuple[Strides, ...]], Plan],
        x: Array,
        residual: Array | None,
        out: object,
        operands: tuple[Array, ...] = (),
    ) -> Array:
        """Run `planner(self, strides)`, whose further slots take the `operands`."""
        shape, dtype = self.result_shape, self.compute_type
        if residual is not None and residual.shape != shape:
            raise ShapeError(f"residual must have the result's shape {shape}, not {residual.shape}")
        result = None if out is None else check_out(out, shape, self.result_type)
        x = self.readable(x)
        extra = () if residual is None else (self.readable(residual),)
        direct = result is not None and can_write(result, dtype, (x, *extra, *operands))
        y = result if result is not None and direct else empty(shape, dtype)
        images = x, y, *extra
        plan = planner(self, tuple([image.strides for image in images]))
        plan.run(*map(address, images + operands))
        if result is None:
            if dtype == self.result_type:
                return y
            result = empty(shape, self.result_type)
        if not direct:
            # Like the kernels, rounding to float16 overflows to infinity without a warning.
            with np.errstate(all="ignore"):
                result[...] = y
        return result if not isinstance(out, np.ndarray) else out


class FloatCall(BaseCall):
    """All that follows from a call's options, shapes and types.

    Its plans take the addresses of x, the result and, if there is one, the residual.
    """

    def __init__(
        self,
        operation: Operation,
        options: LayerOptions,
        machine: Machine,
        w_shape: Shape,
        w_type: DType,
        bias_type: DType | None,
        x_shape: Shape,
        x_type: DType,
        residual_type: DType | None,
    ) -> None:
        dtype = result_type(x_type, w_type, bias=bias_type, residual=residual_type)
        super().__init__(options, machine, dtype)
        self.problem = problem = operation.problem(options.geometry, x_shape, w_shape)
        self.x_shape, self.w_shape = x_shape, w_shape
        self.result_shape = problem.result_layout.from_engine(problem.result_shape)
        self.kernels = problem.kernels(
            problem.workload, self.compute_type, self.target, options.algorithm
        )

    def steps(
        self,
        strides: tuple[Strides, ...],
        w: View,
        packed: View,
        bias: View | None,
        alpha: View | None,
    ) -> list[Step]:
        """The convolution of x, the result and perhaps a residual that have these strides."""
        x = self.view(0, self.options.geometry.layout, self.x_shape, strides[0])
        y, *residual = (
            self.view(slot, self.problem.result_layout, self.result_shape, each)
            for slot, each in enumerate(strides[1:], 1)
        )
        epilogue = layer_epilogue(
            self.compute_type,
            bias,
            residual[0] if residual else None,
            self.options.activation,
            alpha,
        )
        return self.kernels.steps(x, w, packed, y, epilogue, self.threads)
