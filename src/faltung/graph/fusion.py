"""Groups element-wise calls with each other, and with the call that feeds or reduces them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from faltung.elementwise import Program
from faltung.graph.model import Node
from faltung.graph.primitives import (
    Concat,
    Conv,
    Convert,
    ConvTranspose,
    ConvWeightGradient,
    Elementwise,
    MatMul,
    Pool,
    Primitive,
    Reduce,
    Resample,
    Unpool,
)
from faltung.graph.trace import Call, Tensor

# Primitives whose kernels run a program on each result before they store it.
_TAKES_EPILOGUE = (Conv, ConvTranspose, MatMul, Pool, Resample, Unpool)
# A program is inlined for each sum in a register tile, and its operands want registers.
_MOST_CALLS = 12
_POINTWISE = (Elementwise, Convert)


@dataclass(slots=True, eq=False)
class Unit:
    """Calls that run as one: `program(primitive(*inputs), *operands)`.

    With no primitive, the operands are the program's only inputs. The same goes for a `Reduce`,
    which takes the program's result.
    """

    primitive: Primitive | None
    inputs: tuple[Tensor, ...]
    program: Program
    operands: tuple[Tensor, ...]
    output: Tensor
    nodes: tuple[Node, ...]
    owner: Node  # of the primitive, or else the first node

    @property
    def flops(self) -> int:
        """The multiplications and additions of its products, were they all carried out."""
        if isinstance(self.primitive, Conv | ConvTranspose | ConvWeightGradient):
            return self.primitive.workload.flops
        if isinstance(self.primitive, MatMul):
            return 2 * math.prod(self.output.shape) * self.inputs[0].shape[-1]
        return 0


def _unit(calls: list[Call]) -> Unit:
    """The unit of a group's calls, in order."""
    anchor = next((c for c in calls if not isinstance(c.primitive, _POINTWISE)), None)
    nodes, output = tuple(dict.fromkeys([call.node for call in calls])), calls[-1].output
    pointwise = [call for call in calls if call is not anchor]
    reduces = anchor is not None and isinstance(anchor.primitive, Reduce)
    leading = [] if anchor is None or reduces else [anchor.output]
    made = [call.output for call in pointwise if isinstance(call.primitive, Elementwise)]
    # Within a program a conversion does nothing, so its result is its input.
    same = {c.output: c.inputs[0] for c in pointwise if isinstance(c.primitive, Convert)}
    read = [tensor for call in (calls if reduces else pointwise) for tensor in call.inputs]
    operands = [tensor for tensor in dict.fromkeys(read) if tensor not in [*made, *leading, *same]]
    numbers = {tensor: number for number, tensor in enumerate(leading + operands + made)}
    for result, source in same.items():
        numbers[result] = numbers[source]
    program = Program(
        tuple(
            [
                (call.primitive.function, tuple([numbers[tensor] for tensor in call.inputs]))
                for call in pointwise
                if isinstance(call.primitive, Elementwise)
            ]
        )
    )
    inputs = anchor.inputs if anchor is not None and not reduces else ()
    primitive, owner = anchor.primitive if anchor else None, (anchor or calls[0]).node
    return Unit(primitive, inputs, program, tuple(operands), output, nodes, owner)


@dataclass(slots=True, eq=False)
class _Group:
    """Calls, last first, whose element-wise members all have one shape."""

    calls: list[Call]
    shape: tuple[int, ...] | None  # None if nothing more can join
    anchor: Call | None

    @property
    def length(self) -> int:
        return sum(not isinstance(call.primitive, Convert) for call in self.calls)

    def takes(self, call: Call) -> bool:
        if call.output.shape != self.shape or _narrows(call):
            return False
        if isinstance(call.primitive, _POINTWISE):
            return self.length < _MOST_CALLS
        return self.anchor is None and isinstance(call.primitive, _TAKES_EPILOGUE)


def _narrows(call: Call) -> bool:
    return isinstance(call.primitive, Convert) and call.output.dtype.kind != "f"


def _joined(groups: Sequence[_Group], readers: Mapping[Tensor, set[_Group | None]]) -> list[_Group]:
    """Groups in order. One that ends in integers joins its only reader if all of it fits.

    So when a quantized run of calls has to be cut, what is stored is the integers.
    """
    feeding: defaultdict[_Group | None, list[_Group]] = defaultdict(list)
    kept = dict.fromkeys(groups)
    for group in groups:
        for earlier in reversed(feeding[group]):
            fits = earlier.shape == group.shape and earlier.length + group.length <= _MOST_CALLS
            if fits and not (earlier.anchor and group.anchor):
                group.calls += earlier.calls
                group.anchor = group.anchor or earlier.anchor
                del kept[earlier]
        reader, *others = readers[group.calls[0].output]
        if _narrows(group.calls[0]) and not others:
            feeding[reader].append(group)
    return list(kept)


def fuse(calls: Sequence[Call], outputs: Collection[Tensor]) -> list[Unit]:
    """Units in an order in which they can run. A tensor that two units read is always stored."""
    groups: list[_Group] = []
    # For each tensor, the groups whose program reads it, and None for any other use.
    readers: defaultdict[Tensor, set[_Group | None]] = defaultdict(set)
    for tensor in outputs:
        readers[tensor].add(None)
    for call in reversed(calls):
        pointwise = isinstance(call.primitive, _POINTWISE)
        group, *others = readers[call.output]
        if group is not None and not others and group.takes(call):
            group.calls.append(call)
            group.anchor = group.anchor if pointwise else call
            in_program = pointwise
        else:
            in_program = pointwise or isinstance(call.primitive, Reduce)
            shape = (call.output if pointwise else call.inputs[0]).shape if in_program else None
            group = _Group([call], shape, None if pointwise else call)
            groups.append(group)
        for tensor in call.inputs:
            readers[tensor].add(group if in_program else None)
    return [_unit(group.calls[::-1]) for group in _joined(groups[::-1], readers)]


def rectified(units: Sequence[Unit]) -> set[Tensor]:
    """The tensors that come from a ReLU or a clamp, and so are likely to hold many zeros."""
    found: set[Tensor] = set()
    for unit in units:
        if unit.program.calls:
            keeps = unit.program.calls[-1][0] in ("relu", "relu6", "clip")
        else:
            keeps = isinstance(unit.primitive, Concat) and found.issuperset(unit.inputs)
        if keeps and not isinstance(unit.primitive, Reduce):
            found.add(unit.output)
    return found
