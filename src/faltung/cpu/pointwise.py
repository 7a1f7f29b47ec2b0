"""Steps for copies, element-wise programs and reductions, on tensors of any rank and strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from faltung.cpu.kernels import pointwise
from faltung.cpu.kernels.epilogue import Epilogue, Operand
from faltung.cpu.plan import Stage, Step
from faltung.cpu.staging import Staging, copy_stage
from faltung.cpu.views import View
from faltung.elementwise import Program
from faltung.regions import Regions, ceil_div, cut, split, spread

# Elements of one item: some microseconds of work, and a few such boxes fit the second cache.
ITEM_ELEMENTS = 16384
# Ranges of the last axis start at a multiple of this, which is whole vectors and cache lines.
UNIT = 64
# A box that is transposed is at most this long, so that it is wide as well.
_TRANSPOSED_RUN = 256
# The most values that a lane sums in a row. Longer sums go in two steps, which also rounds better.
_LONGEST_SUM = 512
REDUCING_FUNCTIONS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], View]


def merged(views: Sequence[View], leader: View) -> list[View]:
    """Views of one shape with as few axes as they all allow, in the leader's order in memory."""
    order = sorted(range(len(leader.shape)), key=lambda axis: -abs(leader.strides[axis]))
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis in order:
        if (size := leader.shape[axis]) > 1:
            steps = [view.strides[axis] for view in views]
            if sizes and strides[-1] == [step * size for step in steps]:
                size *= sizes.pop()
                strides.pop()
            sizes.append(size)
            strides.append(steps)
    spare = max(4 - len(sizes), 0)
    shape = (1,) * spare + tuple(sizes)
    return [
        view._replace(shape=shape, strides=(0,) * spare + tuple([steps[i] for steps in strides]))
        for i, view in enumerate(views)
    ]


def four_axes(views: list[View]) -> Iterator[list[View]]:
    """Views with four axes that cover the given ones, which may differ in their last two sizes.

    Of more than four axes, the shortest outer ones are taken a position at a time.
    """
    if (spare := 4 - len(views[0].shape)) > 0:
        views = [view.broadcast((1,) * spare + view.shape) for view in views]
    shape = views[0].shape
    extra = sorted(range(len(shape) - 2), key=shape.__getitem__)[: len(shape) - 4]
    kept = [axis for axis in range(len(shape)) if axis not in extra]
    for position in itertools.product(*(range(shape[axis]) for axis in extra)):
        parts = views
        for axis, index in zip(extra, position, strict=True):
            parts = [view.sliced(axis, index, 1) for view in parts]
        yield [view.transposed(*kept) for view in parts] if extra else parts


def elementwise(program: Program, operands: Sequence[View], y: View, threads: int) -> list[Step]:
    """`y = program(*operands)`, for operands that have been broadcast to the shape of `y`."""
    if 0 in y.shape:
        return []
    views = merged([y, *operands], y)
    if crosswise := [view for view in views if view.strides[-1] not in (0, 1)]:
        # Make the axis along which such a tensor is consecutive the columns of the transposition.
        *outer, last = range(len(views[0].shape))
        outer.sort(key=lambda axis: crosswise[0].strides[axis] == 1)
        views = [view.transposed(*outer, last) for view in views]
    steps = []
    for target, *sources in four_axes(views):
        longest = _TRANSPOSED_RUN if crosswise else ITEM_ELEMENTS
        regions = spread(target.shape, threads, ITEM_ELEMENTS, UNIT, longest)
        if (
            not program.calls
            and sources[0].dtype == y.dtype
            and (crosswise or (y.dtype.kind != "f" and sources[0].strides[3]))
        ):
            steps.append(Step([copy_stage(regions, sources[0], target)]))
            continue
        staging = Staging()
        epilogue = staging.epilogue(Epilogue(program, tuple(map(Operand.of, sources))), regions)
        stage = Stage(
            pointwise.elementwise, regions, y=staging.write(target, regions), epilogue=epilogue
        )
        steps.append(Step(staging.around([stage]), channels_first=True))
    return steps


def copy(x: View, y: View, threads: int) -> list[Step]:
    """`y = x`, for any two layouts."""
    return elementwise(Program(), [x.broadcast(y.shape)], y, threads)


def reduce(
    kind: str,
    program: Program,
    operands: Sequence[View],
    y: View,
    threads: int,
    allocate: Allocate | None,
) -> list[Step]:
    """Reduce `program(*operands)` along the axes where `y` has a size of 1.

    The operands have been broadcast to one shape. Short sums of dense rows allocate nothing.
    """
    shape = operands[0].shape
    if 0 in y.shape:
        return []
    scale = math.prod(y.shape) / math.prod(shape) if kind == "mean" else 1.0
    leader = max(operands, key=lambda view: sum(stride != 0 for stride in view.strides))
    target, *sources = merged([y.broadcast(shape), *operands], leader)
    if len(target.shape) > 4 or any(view.strides[3] not in (0, 1) for view in sources):
        assert allocate is not None
        # Lay the values out with the reduced axes last, which makes them one axis.
        order = sorted(range(len(shape)), key=lambda axis: y.shape[axis] == 1)
        values = allocate(tuple(shape[axis] for axis in order), y.dtype)
        sums = allocate(tuple(y.shape[axis] for axis in order), y.dtype)
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return [
            *elementwise(program, operands, values.transposed(*inverse), threads),
            *reduce(kind, Program(), [values], sums, threads, allocate),
            *copy(sums.transposed(*inverse), y, threads),
        ]

    sizes = target.shape
    reduced = tuple(
        size > 1 and stride == 0 for size, stride in zip(sizes, target.strides, strict=True)
    )
    units = (1, 1, 1, 16 if reduced[3] else 1)
    lengths = [
        ceil_div(size, unit) if r else 1
        for size, unit, r in zip(sizes, units, reduced, strict=True)
    ]
    # The blocks depend on the shape alone, so the rounding does not depend on the threads.
    parts = cut(lengths, _LONGEST_SUM)
    blocks = [ceil_div(n, part) * unit for n, part, unit in zip(lengths, parts, units, strict=True)]
    kept = [1 if r else size for size, r in zip(sizes, reduced, strict=True)]
    boxes = spread(
        kept, threads, max(ITEM_ELEMENTS // math.prod(blocks), UNIT if kept[3] > 1 else 1), UNIT
    )
    regions = Regions._make(
        split(size, size, block) if r else ranges
        for size, block, r, ranges in zip(sizes, blocks, reduced, boxes, strict=True)
    )
    final = target._replace(shape=tuple(kept))
    partial_shape = tuple(
        len(ranges) if r else n for ranges, r, n in zip(regions, reduced, kept, strict=True)
    )
    direct = partial_shape == final.shape and final.channels_last
    partial = final
    if not direct:
        assert allocate is not None
        partial = allocate(partial_shape, y.dtype)
    stage = Stage(
        pointwise.reduce,
        regions,
        y=partial,
        prologue=Epilogue(program, tuple(map(Operand.of, sources))),
        reduction=pointwise.Reduction(REDUCING_FUNCTIONS[kind], reduced),
        blocks=tuple(blocks),
        scale=scale,
    )
    steps = [Step([stage], channels_first=True)]
    if partial_shape != final.shape:
        rest = "sum" if kind == "mean" else kind
        return steps + reduce(rest, Program(), [partial], final, threads, allocate)
    return steps if direct else steps + copy(partial, final, threads)
