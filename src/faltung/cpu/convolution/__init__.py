"""Turns a workload and its schedule into steps, for tensors in any layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.cpu.convolution.base import Algorithm, Operands, describe_cpu, zeros
from faltung.cpu.convolution.depthwise import Depthwise
from faltung.cpu.convolution.direct import Direct, Im2col, Narrow
from faltung.cpu.convolution.winograd import Winograd
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels import copy
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Stage, Step
from faltung.cpu.views import View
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

    def stages(self, regions: Regions, operands: Operands) -> list[Stage]:
        """The stages for some regions. Tensors in other layouts pass through scratch."""
        algorithm, (x, w, packed, y, epilogue) = self.algorithm, operands
        before, after = [], []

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
            after.append(copy_stage(regions, y, operands.y))
        return [*before, *algorithm.stages(regions, Operands(x, w, packed, y, epilogue)), *after]

    def steps(
        self, x: View, w: View, packed: View, y: View, epilogue: Epilogue[View], threads: int
    ) -> list[Step]:
        """The steps that compute `y`, which must not overlap the other tensors."""
        workload = self.algorithm.workload
        if not workload.batch:
            return []
        stages = self.stages(self.algorithm.regions(threads), Operands(x, w, packed, y, epilogue))
        return [Step(stages, channels_first=workload.groups > 1)]
