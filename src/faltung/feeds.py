"""Check the names and arrays that a caller gives a network, before anything is planned."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from faltung.conv.arrays import Array, DType, as_array, native
from faltung.graph.model import Graph, Port
from faltung.graph.segments import needed
from faltung.workload import ShapeError


def describe(port: Port) -> str:
    """Such as `x: float32[N, 3, ?, ?]`."""
    return f"{port.name}: {'?' if port.dtype is None else port.dtype}{_sizes(port)}"


def _sizes(port: Port) -> str:
    if port.shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else str(size) for size in port.shape)}]"


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def suggestion(name: object, known: Collection[str]) -> str:
    """The end of a message about an unknown name."""
    close = difflib.get_close_matches(str(name), known, 1)
    return f". Did you mean {close[0]!r}?" if close else ""


def convert(value: Any, dtype: DType, label: str) -> Array:
    """`value` as an aligned array of `dtype`.

    Floats convert to floats, and integers to integers that hold them. An array of integers is
    refused where floats belong, since it is most often an image that was never scaled.
    """
    array = as_array(value, label)
    kinds = array.dtype.kind + dtype.kind
    written_out = isinstance(value, list | tuple | int)
    if kinds[0] in "iu" and kinds[1] in "iu":
        limits = np.iinfo(dtype)
        if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise ValueError(f"{label} has values that do not fit {dtype}")
    elif not (
        array.dtype == dtype
        or kinds in ("ff", "cc", "UO")
        or (array.dtype.kind == "f" and "float" in dtype.name)  # Such as bfloat16.
        or (written_out and (kinds == "if" or not array.size))
    ):
        raise TypeError(f"{label} must be {dtype}, not {array.dtype}")
    with np.errstate(over="ignore"):
        return native(array, dtype)


class Slot:
    """Checks what is fed under one name. Floats that have no declared type become `floats`."""

    __slots__ = ("_dtype", "_fixed", "_floats", "_label", "_port", "_rank")

    def __init__(self, kind: str, port: Port, floats: DType | None = None) -> None:
        self._label, self._port, self._floats = f"{kind} {port.name!r}", port, floats
        self._dtype = port.dtype
        self._rank = None if port.shape is None else len(port.shape)
        self._fixed = [(a, size) for a, size in enumerate(port.shape or ()) if type(size) is int]

    def __call__(self, value: Any) -> Array:
        """The value as the engine takes it."""
        if type(value) is np.ndarray and value.dtype is self._dtype and value.flags.aligned:
            array = value
        elif self._dtype is not None:
            array = convert(value, self._dtype, self._label)
        else:
            array = as_array(value, self._label)
            floats = self._floats if array.dtype.kind == "f" else None
            array = native(array, array.dtype.newbyteorder("=") if floats is None else floats)
        shape = array.shape
        if self._rank is not None and len(shape) != self._rank:
            raise ShapeError(
                f"{self._label} must have the {self._rank} axes {_sizes(self._port)}, not shape "
                f"{shape}"
            )
        for axis, size in self._fixed:
            if shape[axis] != size:
                raise ShapeError(
                    f"{self._label} must have shape {_sizes(self._port)}, not {shape}: axis {axis} "
                    "differs"
                )
        return array


class Request:
    """A checked choice of the tensors to feed and of those to compute.

    `slots` has a check for each feed that is a tensor, and not a sequence or the like. `types` has
    the position and type of each output whose type is declared. `floats` is the model's float type.
    """

    __slots__ = ("floats", "slots", "types")

    def __init__(self, graph: Graph, fed: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        declared = {port.name: port for port in (*graph.inputs, *graph.overridable)}
        results = {port.name: port for port in graph.outputs}
        known = {*declared, *graph.weights, *(n for node in graph.nodes for n in node.outputs if n)}
        for names, kind, ports in (fed, "input", graph.inputs), (outputs, "output", graph.outputs):
            for name in names:
                if name not in known:
                    raise ValueError(
                        f"there is no tensor named {name!r}: the network's {kind}s are "
                        f"{_listed(port.name for port in ports)}{suggestion(name, known)}"
                    )
        if absent := [port for port in graph.inputs if port.name not in fed]:
            nodes = needed(graph, outputs, fed)
            read = {*outputs, *(name for node in nodes for name in node.inputs)}
            if missing := [describe(port) for port in absent if port.name in read]:
                raise ValueError(f"missing input {'; '.join(missing)}")

        types = (port.dtype for port in (*graph.inputs, *graph.outputs))
        floats = next((dtype for dtype in types if dtype is not None and dtype.kind == "f"), None)

        def slot(name: str) -> Slot:
            if name in declared:
                return Slot("input", declared[name])
            if name in graph.weights:
                return weight_slot(graph, name)
            return Slot("tensor", Port(name, None, None), floats)

        self.floats = floats
        self.slots = [(name, slot(name)) for name in fed if name not in graph.containers]
        self.types = [
            (index, dtype)
            for index, name in enumerate(outputs)
            if name in results and (dtype := results[name].dtype) is not None
        ]


def weight_slot(graph: Graph, name: str) -> Slot:
    """Checks a new value for a weight, whose shape and type stay as they are."""
    weight = graph.weights[name]
    return Slot("weight", Port(name, weight.dtype, weight.shape))
