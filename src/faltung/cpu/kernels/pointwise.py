"""Kernels that apply a program to each element, and perhaps reduce the results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.functions import VectorMath
from faltung.cpu.jit.values import Value
from faltung.cpu.kernels.addresses import each_pixel, each_vector
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, pixel_tensors, working_type
from faltung.cpu.linkage import Region, Tensor
from faltung.elementwise import FUNCTIONS

IDENTITIES = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}


def elementwise(k: Builder, region: Region, *, y: Tensor, epilogue: Epilogue[Tensor]) -> None:
    """`y = program(*operands)`. The last axis of each tensor is consecutive or repeats."""
    for position in each_pixel(k, region):
        pixel = [tensor.at(*position) for tensor in pixel_tensors(y, epilogue)]
        for channel, mask in each_vector(k, region.channels, k.lanes(working_type(y.element))):
            Finisher(k, epilogue, channel, mask).store(None, pixel)


@dataclass(frozen=True)
class Reduction:
    """One of the functions in `IDENTITIES`, and whether it runs along each of the four axes."""

    function: str
    axes: tuple[bool, ...]


def reduce(
    k: Builder,
    region: Region,
    *,
    y: Tensor,
    prologue: Epilogue[Tensor],
    reduction: Reduction,
    blocks: tuple[Value, ...],
    scale: Value,
) -> None:
    """Reduce `program(*operands)` over the region, and multiply by `scale`.

    Along a reduced axis a region is one of the `blocks`, whose number is its position in `y`.
    """
    lanes, across_lanes = k.lanes(y.element), reduction.axes[3]
    identity = k.constant(IDENTITIES[reduction.function], y.element.times(lanes))
    position = [span.start for span in region]

    def combine(a: Value, b: Value) -> Value:
        result: Value = FUNCTIONS[reduction.function](VectorMath(k), a, b)
        return result

    @contextmanager
    def loops(*, reduced: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in range(3):
                if reduction.axes[axis] == reduced:
                    position[axis] = stack.enter_context(k.loop(*region[axis]))
            yield

    def accumulate(total: Variable[Value], channel: Value, mask: Value | None) -> None:
        pixel = [tensor.at(*position[:3]) for tensor in prologue.pixel_tensors]
        value = Finisher(k, prologue, channel, mask).value(None, pixel)
        total.set(combine(total.get(), value if mask is None else k.where(mask, value, identity)))

    with loops(reduced=False):
        target = [
            span.start // block if reduced else index
            for span, block, reduced, index in zip(
                region, blocks, reduction.axes, position, strict=True
            )
        ]
        if across_lanes:
            total = Variable(identity)
            with loops(reduced=True):
                for channel, mask in each_vector(k, region.channels, lanes):
                    accumulate(total, channel, mask)
            y.at(*target).store(k.reduce_each([total.get()], combine) * scale.to(y.element))
        else:
            for channel, mask in each_vector(k, region.channels, lanes):
                total = Variable(identity)
                with loops(reduced=True):
                    accumulate(total, channel, mask)
                (y.at(*target[:3]) + channel).store(total.get() * scale.to(y.element), mask)
