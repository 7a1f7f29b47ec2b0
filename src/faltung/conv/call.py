"""A checked forward call: what its shapes and types decide, and how its arrays reach a plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from faltung.conv.arrays import (
    Array,
    DType,
    Shape,
    can_write,
    check_out,
    compute_type,
    native,
    result_type,
)
from faltung.conv.geometry import Layout
from faltung.conv.options import Machine, Options
from faltung.cpu.convolution import Convolution, layer_epilogue
from faltung.cpu.memory import address, empty
from faltung.cpu.plan import Plan, Step, View
from faltung.notation import format_workload
from faltung.workload import ShapeError

Strides = tuple[int, ...]


class Parameters(NamedTuple):
    """The weights in the caller's layout, with a bias and an `alpha` per output channel."""

    w: Array
    bias: Array | None
    alpha: Array | None

    def native(self, dtype: DType) -> Parameters:
        """The same values as kernels of this type read them, copied only where they must be."""
        bias, alpha = (
            None
            if vector is None
            else np.ascontiguousarray(native(vector, dtype))[None, None, None]
            for vector in (self.bias, self.alpha)
        )
        return Parameters(native(self.w, dtype), bias, alpha)


class Call:
    """All that follows from a call's options, shapes and types. It holds no data.

    Its plans take the addresses of x, the result and, if there is one, the residual.
    """

    def __init__(
        self,
        options: Options,
        machine: Machine,
        w_shape: Shape,
        w_type: DType,
        bias_type: DType | None,
        x_shape: Shape,
        x_type: DType,
        residual_type: DType | None,
    ) -> None:
        self.options = options
        self.threads = machine.threads
        self.result_type = result_type(x_type, w_type, bias=bias_type, residual=residual_type)
        self.compute_type = compute_type(self.result_type)
        self.workload = options.geometry.workload(x_shape, w_shape)
        self.result_shape = options.geometry.layout.from_engine(self.workload.output_shape)
        self.target = target = machine.target
        workload, dtype = self.workload, self.compute_type
        self.kernels = Convolution(workload, dtype, target, options.algorithm)
        self.choice = self.kernels.choice

    def view(self, slot: int, layout: Layout, shape: Shape, strides: Strides) -> View:
        """Describe a buffer from its shape in the engine's order and its own strides in bytes."""
        itemsize = self.compute_type.itemsize
        elements = layout.to_engine([stride // itemsize for stride in strides])
        return View(slot, shape, elements, self.compute_type)

    def steps(
        self,
        strides: tuple[Strides, ...],
        w: View,
        packed: View,
        bias: View | None,
        alpha: View | None,
    ) -> list[Step]:
        """The convolution of x, the result and perhaps a residual that have these strides."""
        shapes = self.workload.input_shape, self.workload.output_shape, self.workload.output_shape
        x, y, *residual = (
            self.view(slot, self.options.geometry.layout, shapes[slot], each)
            for slot, each in enumerate(strides)
        )
        epilogue = layer_epilogue(
            self.compute_type,
            bias,
            residual[0] if residual else None,
            self.options.activation,
            alpha,
        )
        return self.kernels.steps(x, w, packed, y, epilogue, self.threads)

    def plan(self, steps: list[Step]) -> Plan:
        """Compile steps. Their tiles and packed weights suit only this call's instruction set."""
        return Plan(steps, self.threads, self.target)

    def run(
        self,
        planner: Planner,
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
        x = native(x, dtype)
        extra = () if residual is None else (native(residual, dtype),)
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

    def explain(self, plan: Plan) -> str:
        """What runs and why, one fact a line."""
        tile = self.choice.schedule.tile
        facts = [
            ("workload", format_workload(self.workload)),
            ("kernels", f"{self.compute_type} on {self.target.isa}"),
            ("algorithm", f"{self.choice.schedule}"),
            ("tiles", f"{tile.rows} pixels by {tile.vectors} vectors of channels in registers"),
            ("threads", f"{plan.threads}"),
            ("packed weights", f"{self.kernels.packed_bytes} bytes"),
            ("scratch", f"{plan.scratch_bytes} bytes a thread"),
            *(("not chosen", f"{name}: {reason}") for name, reason in self.choice.rivals),
        ]
        return "\n".join(f"{label:<16}{fact}" for label, fact in facts)


Planner = Callable[[Call, tuple[Strides, ...]], Plan]
