"""Turns a workload and its schedule into steps, for tensors in any layout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from faltung.cpu import machine
from faltung.cpu.convolution.base import ADDRESS, Algorithm, Operands, describe_cpu, zeros
from faltung.cpu.convolution.depthwise import Depthwise
from faltung.cpu.convolution.direct import Direct, Im2col, Narrow
from faltung.cpu.convolution.winograd import Winograd
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels import copy, fetching
from faltung.cpu.kernels.addresses import SPARE_ENTRIES
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Stage, Step
from faltung.cpu.views import Scratch, View
from faltung.regions import Regions
from faltung.schedule import Schedule
from faltung.schedule.candidates import is_narrow
from faltung.workload import Workload

__all__ = ["Convolution", "Epilogue", "describe_cpu"]

_ALGORITHMS: dict[str, type[Algorithm]] = {
    "direct": Direct,
    "im2col": Im2col,
    "depthwise": Depthwise,
    "winograd": Winograd,
}
_MOST_LINES = 16384


def copy_stage(regions: Regions, x: View, y: View) -> Stage:
    """The stage that copies the regions of `x` to `y`."""
    return Stage(copy.copy, regions, x=x, y=y, method=copy.Method.between(x, y))


class Convolution:
    """A scheduled workload. Its packed weights serve every workload of the same size class."""

    def __init__(
        self, workload: Workload, schedule: Schedule, dtype: np.dtype[Any], target: Target
    ) -> None:
        narrow = schedule.algorithm == "direct" and is_narrow(workload)
        kind = Narrow if narrow else _ALGORITHMS[schedule.algorithm]
        self.algorithm = kind(workload, schedule, dtype, target)
        self.packed_bytes = self.algorithm.packed_count * dtype.itemsize

    def pack(self, w: View, packed: View, threads: int) -> list[Step]:
        """The steps that fill `packed` from the raw weights."""
        return [Step([self.algorithm.pack(w, packed, threads)])]

    def stages(
        self, regions: Regions, x: View, w: View, packed: View, y: View, epilogue: Epilogue[View]
    ) -> list[Stage]:
        """The stages for some regions. Tensors in other layouts pass through scratch."""
        algorithm, result = self.algorithm, y
        before, lines = self._fetch_ahead(regions, x, y, epilogue.residual)
        after = []

        def fetched(tensor: View, boxes: Regions) -> View:
            staged = View.private(boxes, tensor.shape, tensor.dtype)
            before.append(copy_stage(boxes, tensor, staged))
            return staged

        if not (x.channels_last or algorithm.reads_any_layout):
            x = fetched(x, algorithm.inputs(regions))
        if epilogue.residual is not None and not epilogue.residual.channels_last:
            epilogue = epilogue._replace(residual=fetched(epilogue.residual, regions))
        if epilogue.bias is None:  # so that layers with and without one share their kernels
            epilogue = epilogue._replace(bias=zeros(0, algorithm.dtype))
        if not y.channels_last:
            y = View.private(regions, y.shape, y.dtype)
            after.append(copy_stage(regions, y, result))
        return [
            *before,
            *algorithm.stages(regions, Operands(x, w, packed, y, epilogue, lines)),
            *after,
        ]

    def _fetch_ahead(
        self, regions: Regions, x: View, *outputs: View | None
    ) -> tuple[list[Stage], Scratch]:
        """Stages that list the cache lines to fetch during an item's products, and their list.

        That gains up to a third on tensors that come from memory, and loses 3% on those in the
        last cache (Zen 5), for which the list stays empty.
        """
        algorithm, workload = self.algorithm, self.algorithm.workload
        lines = Scratch(_MOST_LINES + SPARE_ENTRIES, ADDRESS)
        if not algorithm.fetches_ahead:
            return [], lines
        elements = math.prod(workload.input_shape) + math.prod(workload.output_shape)
        if elements * algorithm.dtype.itemsize < machine.caches().l3 // 2:
            return [Stage(fetching.list_nothing, regions, lines=lines)], lines
        wanted = [(tensor, regions) for tensor in outputs if tensor is not None]
        wanted.append((x, algorithm.inputs(regions).following()))
        return [
            Stage(fetching.list_lines, boxes, tensor=t, lines=lines, capacity=_MOST_LINES, append=i)
            for i, (t, boxes) in enumerate(wanted)
        ], lines

    def steps(
        self, x: View, w: View, packed: View, y: View, epilogue: Epilogue[View], threads: int
    ) -> list[Step]:
        """The steps that compute `y`, which must not overlap the other tensors."""
        workload = self.algorithm.workload
        if not workload.batch:
            return []
        stages = self.stages(self.algorithm.regions(threads), x, w, packed, y, epilogue)
        return [Step(stages, channels_first=workload.groups > 1)]
