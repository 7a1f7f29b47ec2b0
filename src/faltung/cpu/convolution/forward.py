"""The forward convolution: an algorithm's stages, with the copies and fetches around them."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from faltung.cpu.convolution.base import Algorithm, Operands, RawWeights, zeros
from faltung.cpu.convolution.choosing import choice_for
from faltung.cpu.convolution.depthwise import Depthwise
from faltung.cpu.convolution.direct import Direct, Im2col, Narrow
from faltung.cpu.convolution.planar import Planar
from faltung.cpu.convolution.winograd import Winograd
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels.epilogue import Epilogue, Operand
from faltung.cpu.linkage import Ahead
from faltung.cpu.plan import Stage, Step
from faltung.cpu.staging import Staging, fetch_ahead
from faltung.cpu.views import View
from faltung.elementwise import Program
from faltung.regions import Regions
from faltung.schedule import Choice
from faltung.schedule.candidates import is_narrow
from faltung.schedule.choice import ONCE
from faltung.schedule.tuned import Key
from faltung.workload import Workload

_ALGORITHMS: dict[str, type[Algorithm]] = {
    "direct": Direct,
    "im2col": Im2col,
    "depthwise": Depthwise,
    "planar": Planar,
    "winograd": Winograd,
}
# Above what layers of stride 1 or 2 take, whose work items suit the caches as they are.
_MOST_STAGED_BYTES = 16 << 20


def layer_epilogue(
    dtype: np.dtype[Any],
    bias: View | None = None,
    residual: View | None = None,
    activation: str | None = None,
    alpha: View | None = None,
) -> Epilogue[View]:
    """`activation(sum + bias + residual, alpha)`. Layers with and without a bias share kernels."""
    operands = [Operand(zeros(0, dtype) if bias is None else bias, False, True)]
    if residual is not None:
        operands.append(Operand(residual, True, residual.strides[3] != 0))
    terms = len(operands)
    if alpha is not None:
        operands.append(Operand(alpha, False, True))
    calls: list[tuple[str, tuple[int, ...]]] = []
    total = 0
    for term in range(1, terms + 1):
        calls.append(("add", (total, term)))
        total = len(operands) + len(calls)
    if activation is not None:
        calls.append((activation, (total,) if alpha is None else (total, len(operands))))
    return Epilogue(Program(tuple(calls)), tuple(operands))


class Convolution:
    """A workload with the schedule that `algorithm` selects, or that is given as a choice.

    Left to choose, it drops the taps that see nothing but padding.
    """

    def __init__(
        self,
        workload: Workload,
        dtype: np.dtype[Any],
        target: Target,
        algorithm: str | Choice,
        rectified: bool = False,
    ) -> None:
        self._first_taps, self._dropped = (0, 0), workload.taps
        if algorithm in ("auto", ONCE):
            workload, self._first_taps = workload.trimmed()
        self._dropped -= workload.taps
        if isinstance(algorithm, str):
            algorithm = choice_for(Key(workload, dtype, rectified), target, algorithm)
        self.workload, self.choice, schedule = workload, algorithm, algorithm.schedule
        narrow = schedule.algorithm == "direct" and is_narrow(workload)
        kind = Narrow if narrow else _ALGORITHMS[schedule.algorithm]
        self.algorithm = kind(workload, schedule, dtype, target)
        self.packed_bytes = self.algorithm.packed_count * dtype.itemsize
        # Equal for all convolutions of the same weights that can share their packed form.
        self.size_class: Hashable = (
            self.algorithm.packing,
            workload.groups,
            dtype,
            target,
            self._first_taps,
            workload.weight_shape,
        )

    def __str__(self) -> str:
        return str(self.choice.schedule)

    def _weights(self, w: View | RawWeights) -> RawWeights:
        view, stride = (
            w if isinstance(w, RawWeights) else (w, self.workload.group_outputs * w.strides[0])
        )
        (top, left), (_, rows, columns, _) = self._first_taps, self.workload.weight_shape
        if self._dropped:
            view = view.sliced(1, top, rows).sliced(2, left, columns)
        return RawWeights(view, stride)

    def pack(self, w: View | RawWeights, packed: View, threads: int) -> list[Step]:
        """The steps that fill `packed` from the raw weights."""
        return [Step([stage]) for stage in self.algorithm.pack(self._weights(w), packed, threads)]

    def stages(
        self,
        regions: Regions,
        x: View,
        w: View | RawWeights,
        packed: View,
        y: View,
        epilogue: Epilogue[View],
    ) -> list[Stage]:
        """The stages for some regions. Tensors in other layouts pass through scratch."""
        algorithm, staging = self.algorithm, Staging()
        listing: list[Stage] = []
        lines = None
        if algorithm.fetches_ahead:
            outputs = Ahead._make(regions) if algorithm.stores_early else regions
            wanted = [(tensor, outputs) for tensor in (y, *epilogue.pixel_tensors)]
            listing, lines = fetch_ahead(
                regions, [*wanted, (x, Ahead._make(algorithm.inputs(regions)))]
            )
        x, padding = self._input(staging, regions, x, epilogue)
        if not algorithm.writes_any_layout:
            y, epilogue = staging.write(y, regions), staging.epilogue(epilogue, regions)
        operands = Operands(x, self._weights(w), packed, y, epilogue, lines, padding)
        return listing + staging.around(algorithm.stages(regions, operands))

    def _input(
        self, staging: Staging, regions: Regions, x: View, _epilogue: Epilogue[View]
    ) -> tuple[View, View]:
        """The input as the algorithm reads it, and a pixel of padding."""
        if not (x.channels_last or self.algorithm.reads_any_layout):
            x = staging.read(x, self.algorithm.inputs(regions))
        return x, zeros(self.workload.in_channels, x.dtype)

    def _stageable(self, regions: Regions, itemsize: int) -> Regions:
        """Smaller work items, where a stride or dilation makes the copy of their input large."""

        def staged(grid: Regions) -> int:
            return math.prod(self.algorithm.inputs(grid).extent) * itemsize

        while (size := staged(regions)) > _MOST_STAGED_BYTES:
            halves = map(regions.halved, range(3), (1, *self.algorithm.period))
            if staged(smaller := min(halves, key=staged)) > 0.75 * size:
                break  # The halves would mostly copy the same pixels.
            regions = smaller
        return regions

    def steps(
        self,
        x: View,
        w: View | RawWeights,
        packed: View,
        y: View,
        epilogue: Epilogue[View],
        threads: int,
    ) -> list[Step]:
        """The steps that compute `y`, which must not overlap the other tensors."""
        if not self.workload.batch:
            return []
        regions = self.algorithm.regions(threads)
        if not (x.channels_last or self.algorithm.reads_any_layout):
            regions = self._stageable(regions, x.dtype.itemsize)
        stages = self.stages(regions, x, w, packed, y, epilogue)
        return [Step(stages, channels_first=self.workload.groups > 1)]
