"""Exact convolution of 8-bit integers, on the kernels of the floating-point one.

Kernels see unsigned inputs less a constant *shift*, and weights less their zero point. Padding is
the input's zero point. The epilogue's offset, `(shift - zero point) * sum of the weights`, makes
up the difference, and sums may wrap on the way there.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from faltung.cpu import memory
from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.convolution.direct import Direct
from faltung.cpu.convolution.forward import Convolution
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels import copy
from faltung.cpu.kernels.epilogue import Epilogue, Offset
from faltung.cpu.plan import Plan, Stage
from faltung.cpu.staging import Staging
from faltung.cpu.views import Scratch, View
from faltung.regions import Regions, round_up
from faltung.schedule import Choice
from faltung.schedule.integer import LARGEST_INPUT, WeightRange, choose_integer, operand_bytes
from faltung.workload import Workload

UNSIGNED = np.dtype(np.uint8)


def _vector(values: NDArray[Any]) -> View:
    return View.of(np.ascontiguousarray(values, np.int32)[None, None, None])


class IntegerWeights:
    """8-bit weights in OHWI order, with one zero point or one for each output channel."""

    def __init__(self, w: NDArray[Any], zero_point: NDArray[Any]) -> None:
        self._w, self._zero_point = w, zero_point.astype(np.int16).reshape(-1, 1, 1, 1)
        centred = self.centred()
        self.sums = centred.sum(axis=(1, 2, 3), dtype=np.int64)
        self._sizes = np.abs(centred).sum(axis=(1, 2, 3), dtype=np.int64)
        self.range = WeightRange(int(centred.min()), int(centred.max()), int(self._sizes.max()))

    def centred(self) -> NDArray[np.int16]:
        """The weights less their zero point."""
        return self._w.astype(np.int16) - self._zero_point

    def largest_sum(self, below: int, above: int, bias: NDArray[Any] | int = 0) -> int:
        """A bound on the results' size, for inputs up to `below` and `above` their zero point."""
        positive = (self._sizes + self.sums) // 2
        negative, bias = self._sizes - positive, np.asarray(bias, np.int64)
        highest = positive * above + negative * below + bias
        return int(max(highest.max(), (positive * below + negative * above - bias).max() - 1))


class IntegerConvolution(Convolution):
    """From uint8 or int8 inputs to int32 sums, which an epilogue sees as float32.

    The caller checks with `largest_sum` that the results fit. The weights are packed ahead, so the
    `w` of `steps` is not read.
    """

    def __init__(
        self, workload: Workload, weights: IntegerWeights, target: Target, algorithm: str | Choice
    ) -> None:
        if isinstance(algorithm, str):
            algorithm = choose_integer(workload, weights.range, describe_cpu(target), algorithm)
        self._integers, self._target, schedule = weights, target, algorithm.schedule
        super().__init__(workload, np.dtype(f"i{operand_bytes(schedule)}"), target, algorithm)
        multiplies_inputs = isinstance(self.algorithm, Direct)
        self._input_type = (
            self.algorithm.dtype if multiplies_inputs and schedule.tile.fold == 2 else UNSIGNED
        )
        # Arm's dot product takes two signed bytes, and so does a transform.
        signed = schedule.algorithm == "winograd" or (schedule.tile.fold == 4 and not target.is_x86)
        self._shift = LARGEST_INPUT * signed

    def packed(self, threads: int) -> View:
        """The packed weights, which serve all convolutions of the same `size_class`."""
        algorithm, w = self.algorithm, self._integers.centred()
        if isinstance(algorithm, Direct):
            taps, run = algorithm.runs
            w = w.reshape(len(w), taps, 1, run)
        spare = -w.shape[3] % algorithm.schedule.tile.fold
        w = np.pad(w.astype(algorithm.dtype), [(0, 0)] * 3 + [(0, spare)])
        packed = View.of(memory.pages(self.packed_bytes).view(w.dtype)[None, None, None])
        Plan(self.pack(View.of(w), packed, threads), threads, self._target).run()
        return packed

    def offset(self, zero_point: View, bias: NDArray[Any] | None = None) -> Offset[View]:
        """The epilogue's offset, for a scalar zero point of the input's type and an int32 bias."""
        sums = self._integers.sums
        bias = np.zeros_like(sums) if bias is None else bias
        # An int32 sum is right modulo 2**32, whatever wraps in its terms.
        return Offset(_vector(bias + sums * self._shift), _vector(-sums), zero_point)

    def _input(
        self, staging: Staging, regions: Regions, x: View, epilogue: Epilogue[View]
    ) -> tuple[View, View]:
        assert epilogue.offset is not None
        algorithm, fold = self.algorithm, self.algorithm.schedule.tile.fold
        # A run is read in whole lanes, so it must not end where the caller's memory may.
        overruns = isinstance(algorithm, Direct) and self.workload.group_inputs % fold != 0
        if x.dtype != self._input_type:
            x = staging.converted(x, algorithm.inputs(regions), self._input_type)
        elif not algorithm.reads_any_layout and (overruns or not x.channels_last):
            x = staging.copied(x, algorithm.inputs(regions))
        count = round_up(self.workload.in_channels + fold, 64)
        pixel = Scratch(count, x.dtype)
        staging.first(
            Stage(copy.fill, regions, y=pixel, count=count, value=epilogue.offset.zero_point)
        )
        return x, View(pixel, (1, 1, 1, count), (0, 0, 0, 0), x.dtype)
