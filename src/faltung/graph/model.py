"""A loaded network, in ONNX's vocabulary and for any input size. It never changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from faltung.graph.constants import Constant


class ModelError(ValueError):
    """A model that is damaged, inconsistent or cannot run."""


class Port(NamedTuple):
    """An input or output as declared. A size is a number, a symbol, or None if it is free."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Node:
    """One operator, as version `opset` of its `domain` defines it. An omitted input is "".

    The outer tensors that its subgraphs read count as inputs, after the operator's own.
    """

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    domain: str = ""

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"


class Header(NamedTuple):
    """What a file says about itself, under ONNX's names."""

    graph_name: str = "network"
    graph_doc_string: str = ""
    producer_name: str = "faltung"
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    ir_version: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Inputs do not include the weights.

    `overridable` lists the weights that the file also declares as inputs. `containers` holds the
    ONNX type of each port that is not a tensor, and `opsets` the file's version of each domain.
    `default_shapes` has the sizes that a file declares for inputs that also take others, `losses`
    the weight of each tensor in the objective, and `labels` the float inputs that take integers.
    `blobs` are the tensors that the file names, if translating it made others.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: Mapping[str, Constant]
    metadata: Mapping[str, str] = field(default_factory=dict)
    header: Header = field(default_factory=Header)
    overridable: tuple[Port, ...] = ()
    containers: Mapping[str, Any] = field(default_factory=dict)
    opsets: Mapping[str, int] = field(default_factory=dict)
    default_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    losses: Mapping[str, float] = field(default_factory=dict)
    labels: frozenset[str] = frozenset()
    blobs: frozenset[str] | None = None
