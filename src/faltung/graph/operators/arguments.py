"""Checked readers of a node's attributes and parameters. Without a default, one is required."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from faltung.graph.model import ModelError, Node
from faltung.graph.primitives import Shape, broadcast
from faltung.graph.trace import Tensor
from faltung.workload import ShapeError

# Parameters hold a few numbers for each axis or each output.
_LONGEST_PARAMETER = 2**16


def _invalid(name: str, expected: str, value: object) -> ModelError:
    problem = "is missing" if value is None else f"must be {expected}, not {value!r}"
    return ModelError(f"{name} {problem}")


def integer(node: Node, name: str, default: int | None = None) -> int:
    """An integer attribute."""
    if isinstance(value := node.attributes.get(name, default), int):
        return value
    raise _invalid(name, "an integer", value)


def count(node: Node, name: str, default: int | None = None) -> int:
    """An attribute that is a positive integer."""
    if 0 < (value := integer(node, name, default)) < 2**31:
        return value
    raise _invalid(name, "from 1 to 2**31 - 1", value)


def number(node: Node, name: str, default: float) -> float:
    """A floating-point attribute."""
    if isinstance(value := node.attributes.get(name, default), float | int):
        return float(value)
    raise _invalid(name, "a number", value)


def choice(node: Node, name: str, *options: str) -> str:
    """An attribute that is one of `options`, by default the first."""
    if isinstance(value := node.attributes.get(name, options[0]), str) and value in options:
        return value
    raise _invalid(name, f"one of {', '.join(options)}", value)


def _list(node: Node, name: str, x: Tensor | None, default: Any, kind: type) -> tuple[Any, ...]:
    if x is None:
        values = node.attributes.get(name, default)
    elif x.constant is None or len(x.shape) > 1 or math.prod(x.shape) > _LONGEST_PARAMETER:
        raise ShapeError(f"{name} must be a short list, not a tensor of shape {x.shape}")
    else:
        values = tuple(x.constant.value.ravel().tolist())
    if isinstance(values, tuple):
        for value in values:
            if not isinstance(value, (kind, int)):
                break
        else:
            return values
    raise _invalid(name, f"a list of {kind.__name__}", values)


def integers(
    node: Node, name: str, x: Tensor | None = None, default: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """The values of the parameter `x` or, as older opsets have it, of the attribute `name`."""
    return _list(node, name, x, default, int)


def numbers(node: Node, name: str, x: Tensor | None) -> tuple[float, ...]:
    """As `integers`, and empty by default."""
    return _list(node, name, x, (), float)


def per_axis(node: Node, name: str, length: int, least: int) -> tuple[int, ...]:
    """An attribute of `length` sizes, each of which is `least` by default."""
    if name not in node.attributes:
        return (least,) * length
    values = integers(node, name)
    if len(values) != length or min(values) < least or max(values) >= 2**31:
        raise _invalid(name, f"{length} integers from {least} to 2**31 - 1", values)
    return values


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given."""
    found = tuple([axis_of(axis, rank) for axis in axes])
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {found} are not distinct")
    return found


def check_rank(x: Tensor, least: int, *, exact: bool = False) -> None:
    """Refuse a tensor with too few axes or, if `exact`, too many."""
    if len(x.shape) < least or (exact and len(x.shape) > least):
        bound = "" if exact else "at least "
        raise ShapeError(f"needs a tensor with {bound}{least} axes, not one of shape {x.shape}")


def check_shape(name: str, x: Tensor, shape: Shape) -> None:
    """Refuse a tensor of another shape."""
    if x.shape != shape:
        raise ShapeError(f"{name} must have shape {shape}, not {x.shape}")


def check_broadcasts(name: str, x: Tensor, shape: Shape) -> None:
    """Refuse a tensor that does not broadcast to `shape`."""
    if broadcast(shape, x.shape) != shape:
        raise ShapeError(f"{name} of shape {x.shape} does not broadcast to {shape}")
