"""A graph for one set of input sizes: calls of primitives on tensors of known shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from faltung.graph.constants import Constant
from faltung.graph.model import ModelError, Node
from faltung.graph.primitives import (
    Convert,
    Elementwise,
    Foldable,
    Primitive,
    Reshape,
    Shape,
    Supplied,
    only_selects,
)
from faltung.workload import ShapeError

T = TypeVar("T")

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)
NATIVE_TYPES = (FLOAT32, np.dtype(np.float64))
BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


class NotNativeError(Exception):
    """A node that primitives cannot express, for these types and sizes. NumPy will run it."""


@dataclass(slots=True, eq=False)
class Tensor:
    """A value in a trace: an input, a constant, or the result of a call."""

    shape: Shape
    dtype: np.dtype[Any]
    constant: Constant | None = None

    @staticmethod
    def of(constant: Constant) -> Tensor:
        """A tensor whose values do not depend on the inputs'."""
        return Tensor(constant.shape, constant.dtype, constant)

    def cast(self, dtype: np.dtype[Any]) -> Tensor:
        """In another type, where float16 means float32. Only plain constants can change type."""
        dtype = widened_type(dtype)
        if dtype == self.dtype:
            return self
        if self.constant is None or not all(map(_is_plain, (self.dtype, dtype))):
            raise NotNativeError
        return Tensor.of(self.constant.derive(_converter(dtype), shape=self.shape, dtype=dtype))


def widened_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that is computed in: float32 for float16."""
    return FLOAT32 if dtype.char == "e" else dtype


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return issubclass(dtype.type, np.number | np.bool_)


@functools.cache
def _converter(dtype: np.dtype[Any]) -> Callable[..., Any]:
    return functools.partial(np.asarray, dtype=dtype)


def common_type(tensors: Sequence[Tensor]) -> np.dtype[Any]:
    """The type that all of the tensors have, or a `ModelError`."""
    dtype = tensors[0].dtype
    for x in tensors:
        if x.dtype != dtype:
            raise ModelError(f"cannot combine the types {dtype} and {x.dtype}")
    return dtype


def check_size(shape: Shape, what: str = "a tensor") -> None:
    """Refuse a shape whose offsets could overflow, or that no memory could hold."""
    if 0 < math.prod(shape) < 2**31 and len(shape) <= 32:
        return
    if len(shape) > 32 or max(shape) >= 2**31 or math.prod(filter(None, shape)) >= 2**40:
        raise ShapeError(f"{what} of shape {shape} is too large")


def remembered(key: Hashable, inputs: Sequence[Tensor], make: Callable[[], T]) -> T:
    """`make()`, or its last result under this key if the inputs are the same constants."""
    constants = [x.constant for x in inputs if x.constant is not None]
    if not inputs or len(constants) < len(inputs):
        return make()
    store = constants[0].prepared
    if (entry := store.get(key)) is None or entry[0] != constants:
        entry = store[key] = constants, make()
    result: T = entry[1]
    return result


@dataclass(slots=True, eq=False)
class Call:
    """A primitive applied to tensors, on behalf of a node."""

    primitive: Primitive
    inputs: tuple[Tensor, ...]
    output: Tensor
    node: Node
    differentiable: bool = True


@functools.lru_cache(1024)
def _scalar(text: str, dtype: np.dtype[Any]) -> Constant:
    with np.errstate(over="ignore"):
        number = float(text) if dtype.kind == "f" else int(text)
        return Constant.of(np.array(number, widened_type(dtype)))


_elementwise = functools.cache(Elementwise)


class Trace:
    """Records calls in order. Those whose inputs are all constant are folded instead."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.node: Node  # the node whose rule is running

    def apply(
        self, primitive: Primitive, *inputs: Tensor, dtype: np.dtype[Any] | None = None
    ) -> Tensor:
        """The result of a primitive, whose inputs all have its type unless `dtype` gives that."""
        shape, native = primitive.shape(*[x.shape for x in inputs]), dtype is not None
        if dtype is None:
            dtype = common_type(inputs)
            native = dtype in NATIVE_TYPES or (dtype in BYTES and only_selects(primitive))
        check_size(shape)
        constants = [x.constant for x in inputs if x.constant is not None]
        if len(constants) == len(inputs) and isinstance(primitive, Foldable):
            first, *others = constants
            return Tensor.of(first.derive(primitive, *others, shape=shape, dtype=dtype))
        if not native:
            raise NotNativeError
        for x in inputs:
            # The only empty tensors that back ends see are empty batches that give empty batches.
            if 0 in x.shape and (0 in x.shape[1:] or shape[:1] != (0,)):
                raise NotNativeError
        if 0 in shape and 0 in shape[1:]:
            raise NotNativeError
        output = Tensor(shape, dtype)
        self.calls.append(Call(primitive, inputs, output, self.node))
        return output

    def supply(self, primitive: Supplied, dtype: np.dtype[Any], *inputs: Tensor) -> Tensor:
        """A tensor that NumPy makes before each run. No gradient flows through it."""
        output = Tensor(primitive.to, dtype)
        self.calls.append(Call(primitive, inputs, output, self.node, differentiable=False))
        return output

    def distinct(self, x: Tensor) -> Tensor:
        """The values of `x` as a new tensor that is never folded, and so has its own gradient."""
        if x.dtype not in NATIVE_TYPES:
            return x
        self.calls.append(Call(Reshape(x.shape), (x,), y := Tensor(x.shape, x.dtype), self.node))
        return y

    @contextmanager
    def without_gradient(self) -> Iterator[None]:
        """Calls in this block count as constants in a backward pass."""
        first = len(self.calls)
        yield
        for call in self.calls[first:]:
            call.differentiable = False

    def scalar(self, number: float, dtype: np.dtype[Any]) -> Tensor:
        """A number as a tensor. Equal numbers share their constant, and so what derives from it."""
        return Tensor.of(_scalar(repr(float(number) if dtype.kind == "f" else int(number)), dtype))

    def convert(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        """`x` in a type that holds its values, which may be its own."""
        return x if dtype == x.dtype else self.apply(Convert(dtype), x, dtype=dtype)

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        """As `Tensor.cast`, but kernels also read bytes and int32 as float32."""
        if x.constant is None and x.dtype in (*BYTES, INT32) and dtype == FLOAT32:
            return self.convert(x, dtype)
        return x.cast(dtype)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """`x` in a shape, which may be its own."""
        return x if shape == x.shape else self.apply(Reshape(shape), x)

    def compute(self, function: str, *operands: Tensor | float) -> Tensor:
        """One of `elementwise.FUNCTIONS`. Numbers take the type of the first tensor."""
        dtype = next(x.dtype for x in operands if isinstance(x, Tensor))
        tensors = [x if isinstance(x, Tensor) else self.scalar(x, dtype) for x in operands]
        return self.apply(_elementwise(function), *tensors)
