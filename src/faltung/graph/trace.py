"""A graph for one set of input sizes: calls of primitives on tensors of known shape."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.graph.constants import Constant
from faltung.graph.model import Node
from faltung.graph.primitives import Elementwise, Foldable, Primitive, Shape

NATIVE_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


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


@dataclass(slots=True, eq=False)
class Call:
    """A primitive applied to tensors, on behalf of a node."""

    primitive: Primitive
    inputs: tuple[Tensor, ...]
    output: Tensor
    node: Node


@functools.lru_cache(1024)
def _scalar(text: str, dtype: np.dtype[Any]) -> Constant:
    return Constant.of(np.array(float(text), dtype))


class Trace:
    """Records calls in order. Those whose inputs are all constant are folded instead."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.node: Node  # the node whose rule is running

    def apply(self, primitive: Primitive, *inputs: Tensor) -> Tensor:
        """The result of a primitive, which has the type of its first input."""
        shape, dtype = primitive.shape(*[x.shape for x in inputs]), inputs[0].dtype
        constants = [x.constant for x in inputs if x.constant is not None]
        if len(constants) == len(inputs) and isinstance(primitive, Foldable):
            first, *others = constants
            return Tensor.of(first.derive(primitive, *others, shape=shape, dtype=dtype))
        if dtype not in NATIVE_TYPES or any(x.dtype != dtype for x in inputs):
            raise NotNativeError
        output = Tensor(shape, dtype)
        self.calls.append(Call(primitive, inputs, output, self.node))
        return output

    def scalar(self, number: float, dtype: np.dtype[Any]) -> Tensor:
        """A number as a tensor. Equal numbers share their constant, and so what derives from it."""
        return Tensor.of(_scalar(repr(float(number)), dtype))

    def compute(self, function: str, *operands: Tensor | float) -> Tensor:
        """One of `elementwise.FUNCTIONS`. Numbers take the type of the first tensor."""
        dtype = next(x.dtype for x in operands if isinstance(x, Tensor))
        tensors = [x if isinstance(x, Tensor) else self.scalar(x, dtype) for x in operands]
        return self.apply(Elementwise(function), *tensors)
