"""The table of rules, and the checks that all of them share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from faltung.graph.model import ModelError, Node
from faltung.graph.trace import NATIVE_TYPES, NotNativeError, Tensor, Trace

Rule = Callable[..., Tensor | Sequence[Tensor]]
Types = Collection[np.dtype[Any]] | None
R = TypeVar("R", bound=Rule)

FLOATS: frozenset[np.dtype[Any]] = frozenset(NATIVE_TYPES)
NUMBERS = FLOATS | {np.dtype(code) for code in np.typecodes["AllInteger"]}
ANY = None


@dataclass(frozen=True, slots=True)
class Operator:
    """A rule, `rule(t, node, *inputs)`, and what is known of it without running it.

    A rule raises `ShapeError` or `ModelError` for an invalid node, whose name the caller adds, and
    `NotNativeError` for a valid one that primitives cannot express.
    """

    rule: Rule
    types: Types  # of the first input; others are left to the reference
    parameters: tuple[int, ...]  # the inputs that must be constant, because their values are read
    reads_only_shapes: bool
    required: int
    accepted: int | None  # None for any number of inputs

    def waits_for(self, inputs: Sequence[Tensor | None]) -> bool:
        """Whether the value of some parameter is not known yet."""
        given = (inputs[i] for i in self.parameters if i < len(inputs))
        return any(x is not None and x.constant is None for x in given)

    def expand(self, t: Trace, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Run the rule. An output that it does not give is not native."""
        if self.accepted is not None and len(inputs) > self.accepted:
            raise ModelError(f"takes at most {self.accepted} inputs, not {len(inputs)}")
        required = inputs if self.accepted is None else inputs[: self.required]
        if len(inputs) < self.required or None in required or inputs[0] is None:
            raise ModelError("a required input is missing")
        if self.types is not None and inputs[0].dtype not in self.types:
            _check_whole_numbers(node, inputs[0].dtype)
            raise NotNativeError
        result = self.rule(t, node, *inputs)
        results = (result,) if isinstance(result, Tensor) else result
        if any(node.outputs[len(results) :]):
            raise NotNativeError
        return results


def _check_whole_numbers(node: Node, dtype: np.dtype[Any]) -> None:
    """Refuse integers where ONNX has only floats. Its reference would round results in silence."""
    from faltung.graph.protos import schema

    if dtype.kind in "iub" and (definition := schema(node)):
        allowed = definition.inputs[0].types
        if "tensor(float)" in allowed and not any("int" in t or "bool" in t for t in allowed):
            raise ModelError(f"its input {node.inputs[0]!r} must hold floats, not {dtype}")


OPERATORS: dict[str, Operator] = {}
_DOMAINS = {"": OPERATORS}


def operator(
    *names: str,
    types: Types = FLOATS,
    parameters: tuple[int, ...] = (),
    reads_only_shapes: bool = False,
    domain: str = "",
) -> Callable[[R], R]:
    """Register a rule. Its signature says which inputs are required and which optional."""

    def register(rule: R) -> R:
        inputs = list(inspect.signature(rule).parameters.values())[2:]
        variadic = inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL
        required = sum(p.default is p.empty for p in inputs) - variadic
        accepted = None if variadic else len(inputs)
        for name in names:
            _DOMAINS.setdefault(domain, {})[name] = Operator(
                rule, types, parameters, reads_only_shapes, required, accepted
            )
        return rule

    return register


def lookup(node: Node) -> Operator | None:
    """The operator of a node, if it has a rule."""
    return _DOMAINS.get(node.domain, {}).get(node.op)
