"""Check the scales and zero points of 8-bit tensors, and turn them into an epilogue."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from faltung.conv.arrays import Array, DType, TensorLike, as_array, check_real, per_channel
from faltung.cpu.kernels.epilogue import Epilogue, Operand
from faltung.cpu.views import View
from faltung.elementwise import Program
from faltung.workload import ShapeError

BYTE_TYPES = np.dtype(np.uint8), np.dtype(np.int8)
_CLAMPS = {"relu": (0.0, np.inf), "relu6": (0.0, 6.0)}


def check_bytes(dtype: DType, name: str) -> None:
    """Refuse all but 8-bit integers."""
    if dtype not in BYTE_TYPES:
        raise TypeError(f"{name} must hold uint8 or int8, not {dtype}")


def check_fits(values: Array | int, name: str, dtype: DType) -> None:
    """Refuse whole numbers that a type cannot hold."""
    limits = np.iinfo(dtype)
    for value in int(np.min(values)), int(np.max(values)):
        if not limits.min <= value <= limits.max:
            raise ValueError(f"{name} must fit {dtype} ({limits.min} to {limits.max}), not {value}")


def _numbers(value: TensorLike, name: str, channels: int | None) -> Array:
    if channels is not None:
        return per_channel(value, name, channels, scalar=True)
    array = as_array(value, name)
    check_real(array.dtype, name)
    if array.shape not in ((), (1,)):
        raise ShapeError(f"{name} must be a scalar, not of shape {array.shape}")
    return array.reshape(())


def whole(value: TensorLike, name: str, channels: int | None = None) -> Array:
    """A copy of an integer, or with `channels`, of one for each output channel."""
    array = _numbers(value, name, channels)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return array.copy()


def scale(value: TensorLike, name: str, channels: int | None = None) -> Array:
    """A scale in float32, or with `channels`, one for each output channel."""
    with np.errstate(over="ignore"):
        array = _numbers(value, name, channels).astype(np.float32)
    if not ((array >= np.finfo(np.float32).tiny) & np.isfinite(array)).all():
        raise ValueError(f"{name} must be positive and within the range of float32, not {value!s}")
    return array


def bounds(clamp: TensorLike | None) -> tuple[float, float]:
    """The lowest and highest real value of the result."""
    array = as_array((-np.inf, np.inf) if clamp is None else clamp, "clamp")
    check_real(array.dtype, "clamp")
    if array.shape != (2,) or not array[0] <= array[1]:
        raise ValueError(f"clamp must be (low, high) with low <= high, not {clamp!s}")
    return float(array[0]), float(array[1])


class Requantization(NamedTuple):
    """How int32 sums become bytes. `unit` is the real worth of a sum of 1, by channel."""

    unit: Array
    bias: Array | None
    alpha: Array | None
    clamp: tuple[float, float]
    y_scale: Array
    y_zero_point: Array
    residual_scale: Array | None
    residual_zero_point: Array

    def epilogue(self, activation: str | None, y: View, residual: View | None) -> Epilogue[View]:
        """In float32 and without fused multiply-adds, which not every CPU has."""
        operands: list[Operand[View]] = []
        calls: list[tuple[str, list[int]]] = []  # -n stands for the result of the nth call

        def call(name: str, *arguments: int | View | Array) -> int:
            numbers = []
            for argument in arguments:
                if isinstance(argument, np.ndarray | np.generic):
                    vector = np.array(argument, np.float32).reshape(1, 1, 1, -1)
                    operands.append(Operand.of(View.of(vector).broadcast(y.shape)))
                elif isinstance(argument, View):
                    operands.append(Operand(argument, True, argument.strides[3] != 0))
                numbers.append(argument if isinstance(argument, int) else len(operands))
            calls.append((name, numbers))
            return -len(calls)

        # Clamps commute with scaling, so without another activation all is in the result's units.
        real = activation is not None and activation not in _CLAMPS
        worth = np.float32(1) if real else self.y_scale
        limits, zero_point = np.iinfo(y.dtype), int(self.y_zero_point)
        ends = np.clip(_CLAMPS.get(activation or "", (-np.inf, np.inf)), *self.clamp)
        with np.errstate(over="ignore", under="ignore"):
            total = call("multiply", 0, self.unit / worth)
            if self.bias is not None:
                total = call("add", total, self.bias / worth)
            if residual is not None and self.residual_scale is not None:
                term = call("subtract", residual, self.residual_zero_point)
                total = call("add", total, call("multiply", term, self.residual_scale / worth))
            ends = ends.astype(np.float32) / self.y_scale
        if activation is not None and real:
            total = call(activation, total, *([] if self.alpha is None else [self.alpha]))
            total = call("divide", total, self.y_scale)
        ends = np.clip(ends, limits.min - zero_point, limits.max - zero_point)
        call("quantize", total, self.y_zero_point, *ends)
        numbered = (
            (name, tuple(n if n >= 0 else len(operands) - n for n in numbers))
            for name, numbers in calls
        )
        return Epilogue(Program(tuple(numbered)), tuple(operands))
