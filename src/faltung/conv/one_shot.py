"""Runs any operation on arrays that it has not seen before, packing the weights as it goes."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any

from faltung.conv.arrays import Array, TensorLike, as_array, type_of
from faltung.conv.call import FloatCall, Operation, Parameters, Strides
from faltung.conv.options import LayerOptions
from faltung.cpu.memory import pages
from faltung.cpu.plan import Plan
from faltung.cpu.views import View
from faltung.schedule.choice import ONCE

# Plans are a few kilobytes each. The cache must hold every layer of a large network.
KEPT_PLANS = 512
# Holds 512 x 512 float32 weights for F(6,3). A larger workspace is freed after its call.
_KEPT_WORKSPACE_BYTES = 80 * 2**20

_thread = threading.local()


@functools.lru_cache(KEPT_PLANS)
def _call(operation: Operation, options: LayerOptions, *facts: Any) -> FloatCall:
    once = options._replace(algorithm=ONCE) if options.algorithm == "auto" else options
    return FloatCall(operation, once, *facts)


def compute(
    operation: Operation,
    options: LayerOptions,
    x: TensorLike,
    w: TensorLike,
    *,
    bias: TensorLike | None = None,
    alpha: TensorLike | None = None,
    residual: TensorLike | None = None,
    out: TensorLike | None = None,
) -> Array:
    """Check the arrays, and compute `activation(operation(x, w) + bias + residual)`."""
    given = Parameters.parse(operation, options, w, bias, alpha)
    x = as_array(x, "x")
    residual = None if residual is None else as_array(residual, "residual")
    if options.device == "webgpu":
        from faltung.conv import gpu

        return gpu.Layer(operation, options, given, constant=False)(x, residual, out)
    call = _call(
        operation, options, options.machine(), *given.signature, x.shape, x.dtype, type_of(residual)
    )
    w, *vectors = given.native(call.compute_type)
    packed = workspace(call.kernels.packed_bytes)
    planner = functools.partial(_plan, w.strides, *(v is not None for v in vectors))
    operands = w, packed, *(vector for vector in vectors if vector is not None)
    return call.run(planner, x, residual, out, operands)


@functools.lru_cache(KEPT_PLANS)
def _plan(
    w_strides: Strides,
    has_bias: bool,
    has_alpha: bool,
    call: FloatCall,
    strides: tuple[Strides, ...],
) -> Plan:
    """Pack and convolve. The further slots are w, the workspace, and any bias and alpha."""
    slots = itertools.count(len(strides))
    dtype, channels = call.compute_type, call.problem.result_shape[3]
    w = call.view(next(slots), call.problem.w_layout, call.w_shape, w_strides)
    packed = View.flat(call.kernels.packed_bytes, dtype, next(slots))
    bias, alpha = (
        View.flat(channels * dtype.itemsize, dtype, next(slots)) if present else None
        for present in (has_bias, has_alpha)
    )
    packing = call.kernels.pack(w, packed, call.threads)
    return call.plan([*packing, *call.steps(strides, w, packed, bias, alpha)])


def forget_plans() -> None:
    """Make later calls choose their schedules anew."""
    _call.cache_clear()


def workspace(size_bytes: int) -> Array:
    """Memory for one call. Each thread reuses its own, since fresh pages cost faults."""
    memory: Array | None = getattr(_thread, "workspace", None)
    if memory is None or memory.nbytes < size_bytes:
        memory = pages(size_bytes)
        if size_bytes <= _KEPT_WORKSPACE_BYTES:
            _thread.workspace = memory
    return memory
