"""Collects the ONNX nodes that stand for some nodes of an ATen graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import fx

from faltung.graph.constants import Constant
from faltung.graph.model import Node
from faltung.torch.compiler.sizes import fixed, value_of
from faltung.torch.sharing import DTYPES

_OPSET = 21


class UntranslatableError(Exception):
    """A call that has to stay in PyTorch."""


def require(condition: object) -> None:
    """Leave the current call to PyTorch unless this holds."""
    if not condition:
        raise UntranslatableError


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    """Sizes that have to be the same on every call."""
    numbers = tuple(map(fixed, values))
    require(None not in numbers)
    return tuple(number or 0 for number in numbers)


class Writer:
    """The nodes and constants so far. Tensors have the names of the ATen nodes that made them."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Constant] = {}
        self.sizes: dict[str, list[Any]] = {}  # lists of integers that each call has to feed
        self.current: fx.Node  # the node whose rule is running

    @property
    def result(self) -> Any:
        """The current node's fake result."""
        return value_of(self.current)

    def _name(self) -> str:
        return f"{self.current.name}:{len(self.nodes) + len(self.constants) + len(self.sizes)}"

    def _constant(self, values: Any, dtype: np.dtype[Any]) -> str:
        with np.errstate(over="ignore"):
            self.constants[name := self._name()] = Constant.of(np.array(values, dtype))
        return name

    def _input(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, fx.Node):
            require(getattr(value_of(value), "dtype", None) == self.result.dtype)
            return value.name
        require(isinstance(value, int | float))
        return self._constant(value, DTYPES[self.result.dtype])

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, whose inputs are ATen nodes, results of this, numbers or None."""
        require(not any(isinstance(value, fx.Node) for value in attributes.values()))
        names, name = tuple(map(self._input, inputs)), self._name()
        self.nodes.append(Node(op, name, names, (name,), attributes, _OPSET))
        return name

    def rename(self, source: str, name: str) -> None:
        """Give a result a second name."""
        self.nodes.append(Node("Identity", name, (source,), (name,), {}, _OPSET))

    def vector(self, sizes: Iterable[Any]) -> str:
        """A tensor of integers, which may depend on the inputs' shapes."""
        values = [value_of(size) for size in sizes]
        if None not in (numbers := [fixed(size) for size in values]):
            return self._constant(numbers, np.dtype(np.int64))
        self.sizes[name := self._name()] = values
        return name

    def filled(self, x: Any, value: float, shape: Iterable[Any]) -> Any:
        """`x`, or if it is None, a constant."""
        if x is not None:
            return x
        return self._constant(np.full(integers(shape), value), DTYPES[self.result.dtype])
