"""The weight gradient as steps: partial sums over parts of the pixels, and then their total."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.cpu import pointwise
from faltung.cpu.convolution.base import describe_cpu, zeros
from faltung.cpu.convolution.partial_sums import (
    HEADER_ELEMENTS,
    DepthwiseSums,
    DirectSums,
    PartialSums,
)
from faltung.cpu.convolution.winograd_sums import WinogradSums
from faltung.cpu.jit.target import Target
from faltung.cpu.plan import Step
from faltung.cpu.views import View
from faltung.schedule.gradient import choose_gradient
from faltung.workload import Workload

_ALGORITHMS: dict[str, type[PartialSums]] = {
    "direct": DirectSums,
    "depthwise": DepthwiseSums,
    "winograd": WinogradSums,
}


class WeightGradient:
    """The gradient of a workload's weights, from its input and the gradient of its output.

    If Winograd's sums show the trace of an outlier, the direct algorithm computes them again.
    """

    def __init__(
        self, workload: Workload, dtype: np.dtype[Any], target: Target, algorithm: str
    ) -> None:
        workload, self._first_taps = (
            workload.trimmed() if algorithm == "auto" else (workload, (0, 0))
        )
        self.workload, cpu = workload, describe_cpu(target)
        self.choice = choose_gradient(workload, dtype, cpu, algorithm)
        schedules = [self.choice.schedule]
        if schedules[0].algorithm == "winograd":
            schedules.append(choose_gradient(workload, dtype, cpu, "direct").schedule)
        self._sums = [
            _ALGORITHMS[s.algorithm](workload, s, dtype, target)
            for s in schedules
            if workload.batch
        ]
        count = max((sums.count for sums in self._sums), default=0)
        self.workspace_bytes = (HEADER_ELEMENTS + count) * dtype.itemsize

    def __str__(self) -> str:
        return str(self.choice.schedule)

    def steps(self, x: View, dy: View, workspace: View, dw: View, threads: int) -> list[Step]:
        """The steps that fill `dw`, in OHWI order. `workspace` is flat, with any contents."""
        zero = zeros(0, dw.dtype)._replace(shape=(1, 1, 1, 1))
        if not self._sums:
            return pointwise.copy(zero, dw, threads)
        (top, left), (_, rows, columns, _) = self._first_taps, self.workload.weight_shape
        live = dw.sliced(1, top, rows).sliced(2, left, columns)
        steps, *again = (sums.steps(x, dy, workspace, live, threads) for sums in self._sums)
        if live.shape != dw.shape:
            steps = pointwise.copy(zero, dw, threads) + steps
        if not again:
            return steps
        flag = workspace._replace(shape=(1, 1, 1, 1))
        repeated = [step._replace(only_if=flag) for step in again[0]]
        return [*pointwise.copy(zero, flag, threads), *steps, *repeated]
