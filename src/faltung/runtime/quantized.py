"""The kernels and packed weights of units that multiply integers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from faltung.cpu.convolution import Convolution, TransposedConvolution
from faltung.cpu.convolution.base import RawWeights
from faltung.cpu.convolution.calibrated import CalibratedConvolution, Calibration
from faltung.cpu.convolution.integer import IntegerConvolution, IntegerWeights
from faltung.cpu.convolution.transposed import Part
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.views import View
from faltung.decomposition import Phase
from faltung.graph import primitives
from faltung.graph.fusion import Unit
from faltung.schedule import UnservedError
from faltung.workload import Workload

T = TypeVar("T")


class IntegerLayer:
    """One of `primitives.INTEGER_PRODUCTS`, or one phase of a transposed convolution.

    What it derives from the weights is kept with them, for plans of other sizes.
    """

    def __init__(
        self,
        unit: Unit,
        workload: Workload,
        target: Target,
        algorithm: str,
        phases: tuple[Phase, ...] = (),
        calibration: Calibration | None = None,
    ) -> None:
        w, zero_point = unit.inputs[1].constant, unit.inputs[3].constant
        assert w is not None
        assert zero_point is not None
        taps = [(phase.last_tap, phase.tap_step) for phase in phases]
        self._store = w.prepared
        self._key: tuple[object, ...] = (type(unit.primitive), zero_point, *taps)

        def as_ohwi() -> IntegerWeights:
            if isinstance(unit.primitive, primitives.MatMul):
                return IntegerWeights(w.value.T[:, None, None], zero_point.value)
            if not taps:
                return IntegerWeights(w.value.transpose(0, 2, 3, 1), zero_point.value)
            down, across = (slice(last, None, -step) for last, step in taps)
            return IntegerWeights(w.value.transpose(1, 2, 3, 0)[:, down, across], zero_point.value)

        weights = self._kept(IntegerWeights, as_ohwi)
        # A feed may stand in for the zero point that was calibrated with.
        if calibration and (x_zero_point := unit.inputs[2].constant) is not None:
            calibration = calibration._replace(zero_point=x_zero_point.value.ravel()[0])
        else:
            calibration = None
        self.kernels = _kernels(workload, weights, target, algorithm, calibration)

    def _kept(self, name: Hashable, make: Callable[[], T]) -> T:
        if (key := (self._key, name)) not in self._store:
            self._store.setdefault(key, make())
        kept: T = self._store[key]
        return kept

    def packed(self, threads: int) -> View:
        """The packed weights, made once for each size class."""
        return self._kept(self.kernels.size_class, lambda: self.kernels.packed(threads))

    def epilogue(self, epilogue: Epilogue[View], zero_point: View) -> Epilogue[View]:
        """An epilogue that first allows for the input's zero point."""
        return epilogue._replace(offset=self.kernels.offset(zero_point.broadcast((1, 1, 1, 1))))


def _kernels(
    workload: Workload,
    weights: IntegerWeights,
    target: Target,
    algorithm: str,
    calibration: Calibration | None,
) -> IntegerConvolution:
    """The one place that chooses how a layer multiplies its integers."""
    try:
        if calibration and algorithm == "auto":
            return CalibratedConvolution(workload, weights, target, calibration)
        return IntegerConvolution(workload, weights, target, algorithm)
    except UnservedError:
        return IntegerConvolution(workload, weights, target, "auto")


class IntegerTransposed(TransposedConvolution):
    """A transposed convolution whose phases are integer layers. Taps must reach every output.

    Each phase has its own packed weights, so the `w` and `packed` of `steps` are not read.
    """

    def __init__(
        self, unit: Unit, zero_point: View, target: Target, threads: int, algorithm: str
    ) -> None:
        assert isinstance(unit.primitive, primitives.IntegerConvTranspose)
        self._unit, self._zero_point, self._threads = unit, zero_point, threads
        self._layers: dict[tuple[Phase, ...], IntegerLayer] = {}
        super().__init__(unit.primitive.workload, unit.inputs[1].dtype, target, algorithm)

    def _forward(
        self,
        workload: Workload,
        phases: tuple[Phase, Phase],
        _dtype: np.dtype[Any],
        target: Target,
        algorithm: str,
    ) -> Convolution:
        layer = self._layers[phases] = IntegerLayer(self._unit, workload, target, algorithm, phases)
        return layer.kernels

    def _weights(self, part: Part, w: View, _packed: View) -> tuple[RawWeights, View]:
        return RawWeights(w, 0), self._layers[part.down, part.across].packed(self._threads)

    def _epilogue(self, epilogue: Epilogue[View], down: Phase, across: Phase) -> Epilogue[View]:
        within = super()._epilogue(epilogue, down, across)
        return self._layers[down, across].epilogue(within, self._zero_point)
