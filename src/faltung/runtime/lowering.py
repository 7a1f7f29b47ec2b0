"""Turns fused units into the CPU's steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from faltung.cpu import bands, memory, pointwise, windows
from faltung.cpu.convolution import Convolution, TransposedConvolution, WeightGradient
from faltung.cpu.convolution.calibrated import Calibration
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels.epilogue import Epilogue, Operand
from faltung.cpu.matmul import matmul
from faltung.cpu.plan import Plan, Step
from faltung.cpu.views import CACHE_LINE_BYTES, Buffer, View
from faltung.graph import primitives
from faltung.graph.fusion import Unit, rectified
from faltung.graph.trace import Tensor
from faltung.runtime import placement
from faltung.runtime.arena import assign_offsets
from faltung.runtime.chains import Chain, find_chains
from faltung.runtime.placement import CHANNELS_LAST, allocate, allocate_image
from faltung.runtime.quantized import IntegerLayer, IntegerTransposed
from faltung.schedule import UnservedError
from faltung.schedule.choice import ONCE
from faltung.workload import Axis, Workload

Kernels = Convolution | TransposedConvolution
Kind = TypeVar("Kind", Convolution, TransposedConvolution, WeightGradient)


class Options(NamedTuple):
    """What a network runs on, and the algorithm for those convolutions that it can serve."""

    target: Target
    threads: int
    algorithm: str
    calibrations: Mapping[str, Calibration]  # by node name


class Piece(NamedTuple):
    """The steps of one unit, or of a few that run by bands."""

    units: Sequence[Unit]
    algorithm: str
    steps: list[Step]


def _nhwc(view: View) -> View:
    return view.transposed(*CHANNELS_LAST)


class Lowering:
    """The `pieces` of a trace, whose inner tensors take `arena_bytes` of buffer `ARENA`.

    Weights that have not been packed yet are packed on the way.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        inputs: Mapping[Tensor, View],
        outputs: Sequence[tuple[Tensor, View]],
        options: Options,
    ) -> None:
        self._options, self._threads = options, options.threads
        self._views = dict(inputs)
        self._wanted = placement.destinations(units, dict(reversed(outputs)))
        self._lifetimes: dict[Buffer, tuple[int, int, int]] = {}
        self._steps: list[Step] = []
        self._algorithms: list[str] = []
        self._integers: dict[Kernels, IntegerLayer] = {}
        self._rectified = rectified(units)
        self._convolutions = {
            unit: self._forward(unit, unit.primitive.workload, options.algorithm)
            for unit in units
            if isinstance(unit.primitive, primitives.Conv)
        }
        self.pieces: list[Piece] = []

        for chain in find_chains(units, self._convolutions, self._wanted, options.threads):
            if len(chain.units) > 1:
                self._lower_chain(chain)
            else:
                self._lower(chain.units[0])
            self._finish(chain.units)
        for tensor, view in outputs:
            self._copy(self._view(tensor), view)
        self._finish([])
        offsets, self.arena_bytes = assign_offsets(self._lifetimes, CACHE_LINE_BYTES)
        for buffer, offset in offsets.items():
            buffer.offset_bytes = offset

    def _finish(self, units: Sequence[Unit]) -> None:
        if self._steps:
            self.pieces.append(Piece(units, ", ".join(self._algorithms), self._steps))
        self._steps, self._algorithms = [], []

    # Tensors

    def _used(self, view: View) -> View:
        """Note that the current piece reads or writes a view."""
        if isinstance(buffer := view.storage, Buffer):
            now = len(self.pieces)
            self._lifetimes[buffer] = buffer.nbytes, self._lifetimes.get(buffer, (0, now))[1], now
        return view

    def _view(self, tensor: Tensor) -> View:
        if tensor.constant is None:
            return self._used(self._views[tensor])
        prepared = tensor.constant.prepared
        if View not in prepared:
            prepared[View] = View.of(np.require(tensor.constant.value, requirements="A"))
        view: View = prepared[View]
        return view

    def _result(self, unit: Unit, default: View | None = None) -> View:
        """The place for a unit's output: where it is wanted, or else the default or an image."""
        view = self._wanted.get(unit.output) or default or allocate_image(unit.output)
        self._views[unit.output] = view
        return self._used(view)

    def _copy(self, x: View, y: View) -> View:
        if x.shape != y.shape or not placement.same_place(x, y):
            self._steps += pointwise.copy(x, self._used(y), self._threads)
        return y

    def _operands(self, unit: Unit, shape: tuple[int, ...]) -> list[View]:
        return [self._view(tensor).broadcast(shape) for tensor in unit.operands]

    def _epilogue(self, unit: Unit) -> Epilogue[View]:
        views = self._operands(unit, unit.output.shape)
        return Epilogue(unit.program, tuple([Operand.of(_nhwc(view)) for view in views]))

    # Convolutions

    def _scheduled(
        self, kind: Callable[..., Kind], workload: Workload, unit: Unit, algorithm: str
    ) -> Kind:
        if algorithm == "auto" and unit.inputs[1].constant is None and kind is not WeightGradient:
            algorithm = ONCE
        try:
            return kind(workload, unit.inputs[0].dtype, self._options.target, algorithm)
        except UnservedError:
            return kind(workload, unit.inputs[0].dtype, self._options.target, "auto")

    def _forward(self, unit: Unit, workload: Workload, algorithm: str) -> Convolution:
        if not isinstance(unit.primitive, primitives.INTEGER_PRODUCTS):
            kind = partial(Convolution, rectified=unit.inputs[0] in self._rectified)
            return self._scheduled(kind, workload, unit, algorithm)
        calibration = self._options.calibrations.get(unit.owner.name)
        layer = IntegerLayer(unit, workload, self._options.target, algorithm, (), calibration)
        self._integers[layer.kernels] = layer
        return layer.kernels

    def _bound(
        self, unit: Unit, kernels: Kernels, w: View, epilogue: Epilogue[View]
    ) -> tuple[View, Epilogue[View]]:
        """The packed weights and the complete epilogue of a product."""
        self._algorithms.append(str(kernels))
        if isinstance(kernels, IntegerTransposed):
            return w, epilogue
        if layer := self._integers.get(kernels):
            return layer.packed(self._threads), layer.epilogue(epilogue, self._view(unit.inputs[2]))
        return self._packed(kernels, unit.inputs[1], w), epilogue

    def _packed(self, kernels: Kernels, weights: Tensor, w: View) -> View:
        """Packed weights: made once for a constant, and otherwise on every run."""
        shape = 1, 1, 1, kernels.packed_bytes // w.dtype.itemsize
        if weights.constant is None:
            packed = self._used(allocate(shape, w.dtype))
            self._steps += kernels.pack(w, packed, self._threads)
            return packed
        prepared, key = weights.constant.prepared, (kernels.size_class, w.strides)
        if key not in prepared:
            packed = View.of(memory.pages(kernels.packed_bytes).view(w.dtype).reshape(shape))
            Plan(kernels.pack(w, packed, self._threads), self._threads, self._options.target).run()
            prepared.setdefault(key, packed)
        known: View = prepared[key]
        return known

    def _convolve(self, unit: Unit, kernels: Kernels) -> None:
        x, w = (_nhwc(self._view(tensor)) for tensor in unit.inputs[:2])
        packed, epilogue = self._bound(unit, kernels, w, self._epilogue(unit))
        y = _nhwc(self._result(unit))
        self._steps += kernels.steps(x, w, packed, y, epilogue, self._threads)

    def _weight_gradient(self, unit: Unit, kernels: WeightGradient, x: View, dy: View) -> None:
        self._algorithms.append(str(kernels))
        workspace = allocate((1, 1, 1, kernels.workspace_bytes // x.dtype.itemsize), x.dtype)
        dw = _nhwc(self._result(unit))
        self._steps += kernels.steps(_nhwc(x), _nhwc(dy), self._used(workspace), dw, self._threads)

    def _channels_last(self, image: View) -> View:
        """An image in NHWC order, copied unless its channels are innermost."""
        x = _nhwc(image)
        return x if x.channels_last else self._copy(x, allocate(x.shape, x.dtype))

    def _layer(self, unit: Unit) -> bands.ConvLayer | bands.PoolLayer:
        if isinstance(pool := unit.primitive, primitives.Pool):
            shape = tuple([unit.output.shape[axis] for axis in CHANNELS_LAST])
            return bands.PoolLayer(pool, shape, self._epilogue(unit), unit.output.dtype)
        convolution, w = self._convolutions[unit], _nhwc(self._view(unit.inputs[1]))
        packed, epilogue = self._bound(unit, convolution, w, self._epilogue(unit))
        return bands.ConvLayer(convolution, w, packed, epilogue, unit.output.dtype)

    def _lower_chain(self, chain: Chain) -> None:
        first, *_, last = chain.units
        x, y = _nhwc(self._view(first.inputs[0])), _nhwc(self._result(last))
        layers = list(map(self._layer, chain.units))
        if chain.by_bands:
            self._steps.append(bands.by_bands(layers, x, y, self._threads))
            return
        assert isinstance(layers[0], bands.ConvLayer)
        between = _nhwc(self._result(first)) if chain.shared else None
        self._steps.append(bands.item_by_item(layers[0], layers[1], x, between, y, self._threads))

    # The other primitives

    def _lower(self, unit: Unit) -> None:
        threads = self._threads
        if 0 in unit.output.shape:
            self._result(unit)
            return
        inputs = [self._view(tensor) for tensor in unit.inputs]
        match primitive := unit.primitive:
            case primitives.Conv():
                self._convolve(unit, self._convolutions[unit])
            case primitives.IntegerConvTranspose():
                options = self._options.target, threads, self._options.algorithm
                self._convolve(unit, IntegerTransposed(unit, inputs[2], *options))
            case primitives.ConvTranspose(workload):
                algorithm = self._options.algorithm
                self._convolve(
                    unit, self._scheduled(TransposedConvolution, workload, unit, algorithm)
                )
            case primitives.MatMul():
                self._matmul(unit, *inputs[:2])
            case primitives.Pool():
                x, y = _nhwc(inputs[0]), _nhwc(self._result(unit))
                self._steps += windows.pool(primitive, x, y, self._epilogue(unit), threads)
            case primitives.Resample():
                x, y = self._channels_last(inputs[0]), _nhwc(self._result(unit))
                self._steps += windows.resample(primitive, x, y, self._epilogue(unit), threads)
            case primitives.ConvWeightGradient(workload):
                kernels = self._scheduled(WeightGradient, workload, unit, self._options.algorithm)
                self._weight_gradient(unit, kernels, *inputs)
            case primitives.PoolWinners(pool):
                x, y = _nhwc(inputs[0]), _nhwc(self._result(unit))
                self._steps += windows.winners(pool, x, y, threads)
            case primitives.Unpool(pool):
                (dy, won), y = map(self._channels_last, inputs), _nhwc(self._result(unit))
                self._steps += windows.unpool(pool, dy, won, y, self._epilogue(unit), threads)
            case primitives.Reduce(kind):
                self._reduce(unit, kind)
            case None:
                like = placement.allocate_like(unit.output, list(map(self._view, unit.operands)))
                operands, y = self._operands(unit, unit.output.shape), self._result(unit, like)
                self._steps += pointwise.elementwise(unit.program, operands, y, threads)
            case primitives.Concat(axis):
                places = placement.parts(unit, self._result(unit), axis)
                for view, place in zip(inputs, places, strict=True):
                    self._copy(view, place)
            case primitives.Pad():
                placement.pad(primitive, inputs[0], inputs[1], self._result(unit), self._copy)
            case _:
                wanted = self._wanted.get(unit.output)
                self._views[unit.output] = placement.rearranged(unit, inputs[0], wanted, self._copy)

    def _reduce(self, unit: Unit, kind: str) -> None:
        shape = primitives.broadcast(*[tensor.shape for tensor in unit.operands])
        y = self._result(unit)
        self._steps += pointwise.reduce(
            kind,
            unit.program,
            self._operands(unit, shape),
            y,
            self._threads,
            lambda *description: self._used(allocate(*description)),
        )

    def _matmul(self, unit: Unit, a: View, b: View) -> None:
        shape = unit.output.shape
        y = self._result(unit, allocate(shape, unit.output.dtype))
        views = [a.broadcast((*shape[:-1], a.shape[-1])), y, *self._operands(unit, shape)]
        views.append(b.broadcast((*shape[:-2], *b.shape[-2:])))
        shared = math.prod(b.shape[:-2]) == 1
        for x, result, *operands, right in pointwise.four_axes(views):
            epilogue = Epilogue(unit.program, tuple(map(Operand.of, operands)))
            if not shared:
                self._steps += matmul(
                    x, right, result, epilogue, self._threads, self._options.target
                )
                continue
            images, rows, columns, depth = x.shape
            workload = Workload(images, depth, shape[-1], 1, Axis(rows), Axis(columns))
            kernels = self._forward(unit, workload, "direct")
            w = right._replace(shape=(1, 1, *b.shape[-2:]), strides=(0, 0, *b.strides[-2:]))
            w = w.transposed(3, 0, 1, 2)
            packed, epilogue = self._bound(unit, kernels, w, epilogue)
            self._steps += kernels.steps(x, w, packed, result, epilogue, self._threads)
