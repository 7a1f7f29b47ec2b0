"""A network's segment on the device. Units that have no kernel there run on the CPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from faltung.cpu import memory
from faltung.cpu.views import View, dense_strides
from faltung.graph.constants import Array
from faltung.graph.fusion import Unit
from faltung.graph.trace import Tensor
from faltung.runtime.engine import PROFILE_RUNS, CpuProgram, Timing, timing
from faltung.runtime.lowering import Options
from faltung.webgpu import schedules
from faltung.webgpu.device import default_device
from faltung.webgpu.lowering import Lowering, has_kernel
from faltung.webgpu.plan import memory_order


def check_type(dtype: np.dtype[np.generic]) -> None:
    """Refuse what float32 would silently round."""
    if dtype == np.float64:
        raise TypeError("device='webgpu' has no float64: convert to float32, or use device='cpu'")


class _OnDevice:
    """Units that all have kernels, with the interface of `CpuProgram`."""

    arena_bytes = 0

    def __init__(
        self,
        units: Sequence[Unit],
        inputs: Mapping[Tensor, View],
        outputs: Sequence[tuple[Tensor, View]],
        options: Options,
    ) -> None:
        device = default_device()
        self._lowering = Lowering(
            device,
            units,
            {tensor: memory_order(view.strides) for tensor, view in inputs.items()},
            [(tensor, ()) for tensor, _ in outputs],
            functools.partial(schedules.choose, device.info, algorithm=options.algorithm),
        )
        self._inputs = len(inputs)

    def run(self, arrays: Sequence[Array], _arena: int, timings: list[Timing] | None) -> None:
        plan, inputs = self._lowering.plan, arrays[: self._inputs]
        plan.run(inputs, arrays[self._inputs :])
        if timings is not None:
            seconds = np.median([plan.time(inputs) for _ in range(PROFILE_RUNS)], axis=0)
            for piece, taken in zip(self._lowering.pieces, seconds, strict=True):
                timings.append(timing(piece.units, piece.algorithm, taken))


class GpuProgram:
    """Stretches of units on the device and on the CPU. Tensors cross only between stretches."""

    def __init__(
        self,
        units: Sequence[Unit],
        inputs: Mapping[Tensor, View],
        outputs: Sequence[tuple[Tensor, View]],
        options: Options,
    ) -> None:
        for unit in units:
            for tensor in (*unit.inputs, *unit.operands, unit.output):
                check_type(tensor.dtype)
        self._inputs, self._outputs = list(inputs), [tensor for tensor, _ in outputs]
        self._stretches: list[tuple[_OnDevice | CpuProgram, list[Tensor], list[Tensor]]] = []
        groups = [(served, list(some)) for served, some in itertools.groupby(units, has_kernel)]
        reads = [[x for unit in some for x in (*unit.inputs, *unit.operands)] for _, some in groups]
        for number, (served, some) in enumerate(groups):
            made = dict.fromkeys(unit.output for unit in some)
            later = {*self._outputs, *itertools.chain(*reads[number + 1 :])}
            taken = [x for x in dict.fromkeys(reads[number]) if x not in made and not x.constant]
            given = [tensor for tensor in made if tensor in later]
            views = [
                (x, View(slot, x.shape, (inputs.get(x) or _dense(x)).strides, x.dtype))
                for slot, x in enumerate([*taken, *given], 1)
            ]
            kind = _OnDevice if served else CpuProgram
            program = kind(some, dict(views[: len(taken)]), views[len(taken) :], options)
            self._stretches.append((program, taken, given))
        self.arena_bytes = max((program.arena_bytes for program, *_ in self._stretches), default=0)

    def run(self, arrays: Sequence[Array], arena: int, timings: list[Timing] | None) -> None:
        """As `CpuProgram.run`. The algorithm of a step that ran on the CPU says so."""
        results = list(zip(self._outputs, arrays[len(self._inputs) :], strict=True))
        values = dict(results) | dict(zip(self._inputs, arrays, strict=False))
        for program, taken, given in self._stretches:
            values |= {x: memory.empty(x.shape, x.dtype) for x in given if x not in values}
            own: list[Timing] = []
            program.run([values[x] for x in taken + given], arena, None if timings is None else own)
            if timings is not None:
                prefix = "on the CPU " if isinstance(program, CpuProgram) else ""
                timings += [t._replace(algorithm=(prefix + t.algorithm).strip()) for t in own]
        for tensor, result in results:
            if values[tensor] is not result:
                result[...] = values[tensor]


def _dense(tensor: Tensor) -> View:
    return View(0, tensor.shape, dense_strides(tensor.shape), tensor.dtype)
