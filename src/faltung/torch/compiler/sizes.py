"""The sizes in a graph with dynamic shapes, as functions of its integer inputs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

_KEPT_SIZES = 64


def value_of(argument: Any) -> Any:
    """What a node gave while tracing, such as a fake tensor, or the argument if it is no node."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def fixed(size: Any) -> int | None:
    """A size as a number, if it is the same on every call."""
    size = value_of(size)
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else None
    return size if isinstance(size, int) else None


class Sizes:
    """Lists of sizes, which are registered while compiling and evaluated together for a call."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._positions = {
            value.node.expr: position
            for position, value in enumerate(map(value_of, inputs))
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
        }
        self._lists: list[list[Any]] = []
        self._cached = functools.lru_cache(_KEPT_SIZES)(self._evaluate)

    def knows(self, size: Any) -> bool:
        """Whether a size is an integer that follows from the inputs' shapes, not their values."""
        if isinstance(size, torch.SymInt):
            return bool(size.node.expr.free_symbols <= self._positions.keys())
        return isinstance(size, int)

    def add(self, sizes: Iterable[Any]) -> int:
        """Register known sizes, and return their place in the result of `of`."""
        self._lists.append([n if isinstance(n, int) else n.node.expr for n in sizes])
        return len(self._lists) - 1

    def of(self, arguments: Sequence[Any]) -> list[tuple[int, ...]]:
        """All the lists, for the arguments of a call."""
        return self._cached(*[arguments[position] for position in self._positions.values()])

    def _evaluate(self, *numbers: int) -> list[tuple[int, ...]]:
        bound = dict(zip(self._positions, numbers, strict=True))
        return [
            tuple([n if isinstance(n, int) else int(n.subs(bound)) for n in sizes])
            for sizes in self._lists
        ]
