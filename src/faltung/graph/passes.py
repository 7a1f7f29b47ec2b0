"""Rewrites of a trace that leave every tensor with a second consumer, and every output, intact."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np

from faltung.graph.constants import Array, Constant
from faltung.graph.primitives import Conv, Elementwise, Exact, Pad, broadcast
from faltung.graph.quantized import on_integers
from faltung.graph.trace import Call, Tensor
from faltung.workload import Axis

# `x * scale + shift`, where None stands for 1 and 0.
_Affine = tuple[Constant | None, Constant | None]
_AFFINE_CALLS = {
    (True, True): Elementwise("affine"),
    (True, False): Elementwise("multiply"),
    (False, True): Elementwise("add"),
}


def prune(calls: Sequence[Call], outputs: Collection[Tensor]) -> list[Call]:
    """The calls that the outputs depend on."""
    needed, kept = set(outputs), []
    for call in reversed(calls):
        if call.output in needed:
            needed.update(call.inputs)
            kept.append(call)
    return kept[::-1]


def _derived(function: Callable[..., Array], first: Constant, *others: Constant) -> Constant:
    shape = broadcast(first.shape, *[other.shape for other in others])
    return first.derive(function, *others, shape=shape, dtype=first.dtype)


def _combined(
    function: Callable[..., Array], a: Constant | None, b: Constant | None
) -> Constant | None:
    return a or b if a is None or b is None else _derived(function, a, b)


def _as_affine(call: Call) -> tuple[Tensor, _Affine] | None:
    """A call as a scale and a shift of one tensor, if that is what it is."""
    if not isinstance(call.primitive, Elementwise) or len(call.inputs) < 2:
        return None
    if isinstance(call.primitive, Exact):
        return None
    function, (x, other, *rest) = call.primitive.function, call.inputs
    if function in ("add", "multiply") and x.constant is not None:
        x, other = other, x
    if (constant := other.constant) is None or x.shape != call.output.shape:
        return None
    if function == "affine":
        return None if rest[0].constant is None else (x, (constant, rest[0].constant))
    if function in ("multiply", "divide"):
        return x, (constant if function == "multiply" else _derived(np.reciprocal, constant), None)
    if function in ("add", "subtract"):
        return x, (None, constant if function == "add" else _derived(np.negative, constant))
    return None


def _composed(first: _Affine, second: _Affine) -> _Affine | None:
    """One map for two, unless its constants would be larger than theirs."""
    shapes = [constant.shape for constant in (*first, *second) if constant is not None]
    if math.prod(broadcast(*shapes)) > max(map(math.prod, shapes)):
        return None
    carried = first[1] and _combined(operator.mul, first[1], second[0])
    return _combined(operator.mul, first[0], second[0]), _combined(operator.add, carried, second[1])


def _with_padding(call: Call, pad: Call) -> Call | None:
    """A convolution of a padded tensor as one of the tensor itself."""
    if not (isinstance(call.primitive, Conv) and isinstance(pad.primitive, Pad)):
        return None
    (x, value), widths, workload = pad.inputs, pad.primitive.widths, call.primitive.workload
    zero = call.inputs[2].constant if call.inputs[2:] else Constant.of(np.zeros(()))
    if not (value.constant and zero) or value.constant.value != zero.value:
        return None
    if any(map(any, widths[:2])):
        return None

    def widened(axis: Axis, before: int, after: int) -> Axis:
        size = axis.size - before - after
        return axis._replace(size=size, before=axis.before + before, after=axis.after + after)

    height, width = widened(workload.height, *widths[2]), widened(workload.width, *widths[3])
    conv = type(call.primitive)(dataclasses.replace(workload, height=height, width=width))
    return Call(conv, (x, *call.inputs[1:]), call.output, call.node)


def simplify(calls: Sequence[Call], outputs: Collection[Tensor]) -> list[Call]:
    """Run quantized calls on integers, merge runs of scales and shifts into one, and fold zero
    padding into convolutions.
    """
    calls = prune(on_integers(calls, outputs), outputs)
    uses = Counter([tensor for call in calls for tensor in call.inputs])
    uses.update(outputs)
    affine: dict[Tensor, tuple[Tensor, _Affine]] = {}
    made: dict[Tensor, Call] = {}
    for call in calls:
        result: Call | None = None
        if found := _as_affine(call):
            x, terms = found
            if x in affine and uses[x] == 1 and (both := _composed(affine[x][1], terms)):
                x, terms = affine[x][0], both
            affine[call.output] = x, terms
            primitive = _AFFINE_CALLS[terms[0] is not None, terms[1] is not None]
            inputs = x, *[Tensor.of(term) for term in terms if term is not None]
            result = Call(primitive, inputs, call.output, call.node)
        elif call.inputs and call.inputs[0] in made:
            result = _with_padding(call, made[call.inputs[0]])
        made[call.output] = result or call
    return prune(list(made.values()), outputs)
