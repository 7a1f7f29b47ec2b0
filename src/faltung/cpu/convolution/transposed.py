"""Transposed convolution, which is also the input gradient, as forward convolutions by phase."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from faltung.cpu import pointwise
from faltung.cpu.convolution.base import RawWeights, zeros
from faltung.cpu.convolution.depthwise import Depthwise
from faltung.cpu.convolution.forward import Convolution
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Step
from faltung.cpu.staging import Staging
from faltung.cpu.views import CACHE_LINE_BYTES, View
from faltung.decomposition import Phase, transpose
from faltung.regions import Ranges, Regions, round_up
from faltung.schedule import UnservedError
from faltung.workload import Workload

# Up to this many phases share their work items, and with them their inputs and outputs in cache.
_MOST_JOINED_PHASES = 4


class Part(NamedTuple):
    """The outputs of one phase down and one across, and where its packed weights start."""

    down: Phase
    across: Phase
    convolution: Convolution
    offset: int


class TransposedConvolution:
    """Takes tensors of a workload's output shape to its input shape, with no inserted zeros.

    It has the interface of `Convolution`, and takes the workload's own weights.
    """

    def __init__(
        self, workload: Workload, dtype: np.dtype[Any], target: Target, algorithm: str
    ) -> None:
        self.workload = workload
        self._parts: list[Part] = []
        self.packed_bytes, refusals = 0, []
        reached = transpose(workload.height), transpose(workload.width)
        for down, across in itertools.product(*reached):
            channels = workload.out_channels, workload.in_channels
            forward = Workload(workload.batch, *channels, workload.groups, down.axis, across.axis)
            try:
                convolution = self._forward(forward, (down, across), dtype, target, algorithm)
            except UnservedError as refusal:  # such as a phase of one tap among larger ones
                refusals.append(refusal)
                convolution = self._forward(forward, (down, across), dtype, target, "direct")
            self._parts.append(Part(down, across, convolution, self.packed_bytes // dtype.itemsize))
            self.packed_bytes += round_up(convolution.packed_bytes, CACHE_LINE_BYTES)
        if refusals and len(refusals) == len(self._parts):
            raise refusals[0]
        self.size_class: Hashable = tuple(
            (
                p.down.last_tap,
                p.down.tap_step,
                p.across.last_tap,
                p.across.tap_step,
                p.convolution.size_class,
            )
            for p in self._parts
        )

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(str(part.convolution) for part in self._parts))

    def _forward(
        self,
        workload: Workload,
        _phases: tuple[Phase, Phase],
        dtype: np.dtype[Any],
        target: Target,
        algorithm: str,
    ) -> Convolution:
        """The convolution of one phase down and one across."""
        return Convolution(workload, dtype, target, algorithm)

    def _weights(self, part: Part, w: View, packed: View) -> tuple[RawWeights, View]:
        """A phase's taps, mirrored and with inputs and outputs swapped, and their packed form."""
        group_outputs = self.workload.group_outputs
        taps = w.sliced(0, 0, group_outputs)
        for axis, phase in enumerate((part.down, part.across), 1):
            taps = taps.sliced(axis, phase.last_tap, phase.axis.kernel, -phase.tap_step)
        weights = RawWeights(taps.transposed(3, 1, 2, 0), group_outputs * w.strides[0])
        return weights, packed._replace(offset=packed.offset + part.offset)

    def _within(self, view: View, down: Phase, across: Phase) -> View:
        view = view.sliced(1, down.first, down.outputs, self.workload.height.stride)
        return view.sliced(2, across.first, across.outputs, self.workload.width.stride)

    def _epilogue(self, epilogue: Epilogue[View], down: Phase, across: Phase) -> Epilogue[View]:
        operands = (
            o._replace(tensor=self._within(o.tensor, down, across)) for o in epilogue.operands
        )
        return Epilogue(epilogue.program, tuple(operands))

    def pack(self, w: View, packed: View, threads: int) -> list[Step]:
        """The steps that fill `packed` from the raw weights."""
        packs = (p.convolution.pack(*self._weights(p, w, packed), threads) for p in self._parts)
        return list(itertools.chain.from_iterable(packs))

    def steps(
        self, x: View, w: View, packed: View, y: View, epilogue: Epilogue[View], threads: int
    ) -> list[Step]:
        """The steps that compute `y`, which must not overlap the other tensors."""
        if not self.workload.batch:
            return []
        axes = self.workload.height, self.workload.width
        phases = math.prod(min(axis.stride, axis.size) for axis in axes)
        # Joined phases share their ranges of channels. Only a depthwise panel spans groups.
        algorithms = [part.convolution.algorithm for part in self._parts]
        panels = {(a.panel_outputs, isinstance(a, Depthwise)) for a in algorithms}
        if 1 < len(self._parts) == phases <= _MOST_JOINED_PHASES and len(panels) == 1:
            return [self._joined(x, w, packed, y, epilogue, threads)]
        steps = []
        if len(self._parts) < phases:  # outputs that no tap reaches are the epilogue of zero
            operands = [zeros(0, y.dtype), *(operand.tensor for operand in epilogue.operands)]
            operands = [operand._replace(shape=y.shape) for operand in operands]
            steps = pointwise.elementwise(epilogue.program, operands, y, threads)
        for part in self._parts:
            outputs = self._within(y, *part[:2]), self._epilogue(epilogue, *part[:2])
            steps += part.convolution.steps(x, *self._weights(part, w, packed), *outputs, threads)
        return steps

    def _joined(
        self, x: View, w: View, packed: View, y: View, epilogue: Epilogue[View], threads: int
    ) -> Step:
        """One step whose items go through all phases of some inputs."""
        algorithms = [part.convolution.algorithm for part in self._parts]
        rows, columns = (
            math.lcm(*steps) for steps in zip(*(a.period for a in algorithms), strict=True)
        )
        # Winograd is the most particular about its items. The first phase has the most outputs.
        leader = max(algorithms, key=lambda algorithm: algorithm.period)
        grid = leader.regions(threads, (rows, columns))

        def scaled(ranges: Ranges, step: int, size: int) -> Ranges:
            starts = [min(start * step, size) for start, _ in ranges]
            return list(itertools.pairwise([*starts, size]))

        def boxes(steps: tuple[int, int], shape: tuple[int, ...]) -> Regions:
            down, across = map(scaled, grid[1:3], steps, shape[1:3])
            return grid._replace(rows=down, columns=across)

        regions = [boxes((1, 1), algorithm.workload.output_shape) for algorithm in algorithms]
        staging, stages = Staging(), []
        if not x.channels_last:
            x = staging.read(
                x, Regions.hull([a.inputs(r) for a, r in zip(algorithms, regions, strict=True)])
            )
        strides = self.workload.height.stride, self.workload.width.stride
        y = staging.write(y, boxes(strides, y.shape))
        for part, own in zip(self._parts, regions, strict=True):
            target = self._within(y, *part[:2])
            outputs = target._replace(origin=y.origin and own), self._epilogue(epilogue, *part[:2])
            stages += part.convolution.stages(own, x, *self._weights(part, w, packed), *outputs)
        return Step(staging.around(stages), channels_first=self.workload.groups > 1)
