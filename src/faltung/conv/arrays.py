"""Turn what a caller passes into arrays that native code can safely read and write."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faltung.workload import ShapeError

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]


class SupportsDLPack(Protocol):
    """A tensor of another library."""

    def __dlpack__(self, *, stream: None = None) -> Any: ...


TensorLike = ArrayLike | SupportsDLPack


def as_array(value: Any, name: str, *, copy: bool | None = None) -> Array:
    """See `value` as a plain NumPy array. With `copy=False` it must be the caller's memory."""
    if type(value) is np.ndarray:
        return value
    try:
        # `__array__` goes first, since DLPack drops PyTorch's lazy negation without a word.
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value, copy=None if hasattr(value, "__array__") else copy)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be used as an array on the CPU: {error}") from error


def type_of(array: Array | None) -> DType | None:
    """The type of an array that may be absent."""
    return None if array is None else array.dtype


def check_real(dtype: DType, name: str) -> None:
    """Refuse types that no kernel's type can hold."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of at most 64 bits, not {dtype}")


def result_type(
    x: DType, w: DType, names: tuple[str, str] = ("x", "w"), /, **terms: DType | None
) -> DType:
    """The type of `conv(x, w)` plus the terms that are present, by NumPy's promotion."""
    given = {names[0]: x, names[1]: w, **terms}
    present = {name: dtype for name, dtype in given.items() if dtype is not None}
    for name, dtype in present.items():
        check_real(dtype, name)
    if x.kind != "f" and w.kind != "f":
        raise TypeError(
            f"{names[0]} is {x} and {names[1]} is {w}: convert one to floating point, or use "
            "conv2d_int8 for an exact integer convolution"
        )
    return np.result_type(*present.values()).newbyteorder("=")


def compute_type(dtype: DType) -> DType:
    """The type in which kernels compute a result of type `dtype`."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def native(array: Array, dtype: DType) -> Array:
    """The array itself, with any strides, if kernels can read it as `dtype`; otherwise a copy."""
    return array if array.dtype == dtype and array.flags.aligned else array.astype(dtype)


def per_channel(value: TensorLike, name: str, channels: int, *, scalar: bool = False) -> Array:
    """Check for one value per output channel. With `scalar`, a single value stands for them all."""
    array = as_array(value, name)
    check_real(array.dtype, name)
    if scalar and array.shape in ((), (1,)):
        return np.broadcast_to(array, channels)
    if array.shape != (channels,):
        raise ShapeError(
            f"{name} must {'be a scalar or ' if scalar else ''}have shape ({channels},), one value "
            f"per output channel, not {array.shape}"
        )
    return array


def check_out(out: object, shape: Shape, dtype: DType) -> Array:
    """See `out` as an array, and check that it can hold a result of this shape and type."""
    array = as_array(out, "out", copy=False)
    if array.shape != shape:
        raise ShapeError(f"out must have the result's shape {shape}, not {array.shape}")
    if array.dtype.char != dtype.char:
        raise TypeError(f"out must have the result's type {dtype}, not {array.dtype}")
    flags = array.flags
    if not flags.c_contiguous and not _strides_nest(array):
        raise ValueError(f"out may overlap itself: shape {shape} has strides {array.strides}")
    if not flags.writeable:
        raise ValueError("out is read-only")
    return array


def can_write(out: Array, dtype: DType, inputs: Iterable[Array]) -> bool:
    """Whether kernels can store `dtype` straight into `out` while they read `inputs`."""
    return (
        out.dtype == dtype
        and out.flags.aligned
        and not any(np.may_share_memory(out, array) for array in inputs)
    )


def _strides_nest(array: Array) -> bool:
    """Whether each axis steps over all finer ones, which proves that no two elements overlap."""
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return True
