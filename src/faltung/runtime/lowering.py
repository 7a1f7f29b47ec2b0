"""Turns fused units into the CPU's steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from faltung.cpu import bands, memory, pointwise, windows
from faltung.cpu.convolution import Convolution, TransposedConvolution
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels.epilogue import Epilogue, Operand
from faltung.cpu.matmul import matmul
from faltung.cpu.plan import Plan, Step
from faltung.cpu.views import CACHE_LINE_BYTES, Buffer, View
from faltung.graph import primitives
from faltung.graph.fusion import Unit
from faltung.graph.trace import Tensor
from faltung.runtime import placement
from faltung.runtime.arena import assign_offsets
from faltung.runtime.placement import CHANNELS_LAST, allocate, allocate_image
from faltung.schedule import UnservedError
from faltung.workload import Axis, Workload


Kernels = Convolution | TransposedConvolution
Kind = TypeVar("Kind", Convolution, TransposedConvolution)


class Options(NamedTuple):
    """What a network runs on, and the algorithm for those convolutions that it can serve."""

    target: Target
    threads: int
    algorithm: str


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
        self._readers: defaultdict[Tensor, list[Unit]] = defaultdict(list)
        for unit in units:
            for tensor in unit.inputs + unit.operands:
                self._readers[tensor].append(unit)
        self._steps: list[Step] = []
        self._algorithms: list[str] = []
        self._convolutions: dict[Unit, Convolution] = {}
        self.pieces: list[Piece] = []

        for chain in self._chains(units):
            self._lower(chain)
            self._finish(chain)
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

    def _scheduled(self, kind: type[Kind], workload: Workload, x: Tensor) -> Kind:
        try:
            return kind(workload, x.dtype, self._options.target, self._options.algorithm)
        except UnservedError:
            return kind(workload, x.dtype, self._options.target, "auto")

    def _convolution(self, unit: Unit) -> Convolution | None:
        if unit not in self._convolutions and isinstance(conv := unit.primitive, primitives.Conv):
            self._convolutions[unit] = self._scheduled(Convolution, conv.workload, unit.output)
        return self._convolutions.get(unit)

    def _packed(self, kernels: Kernels, weights: Tensor, w: View) -> View:
        """Packed weights: made once for a constant, and otherwise on every run."""
        self._algorithms.append(str(kernels))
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
        x, w = (_nhwc(self._view(tensor)) for tensor in unit.inputs)
        packed, y = self._packed(kernels, unit.inputs[1], w), _nhwc(self._result(unit))
        self._steps += kernels.steps(x, w, packed, y, self._epilogue(unit), self._threads)

    # Bands

    def _follower(self, unit: Unit) -> Unit | None:
        """The only unit that reads a unit's output, if it reads it as its image and no other way."""
        follower, *others = self._readers[unit.output] or [unit]
        private = not others and unit.output not in self._wanted
        return follower if private and follower.inputs[:1] == (unit.output,) else None

    def _joins(self, unit: Unit, follower: Unit) -> bool:
        """Whether a convolution's output should be made band by band for its follower."""
        producer, primitive = self._convolution(unit), follower.primitive
        if producer is None:
            return False
        if isinstance(primitive, primitives.Pool):
            return bands.pays(producer, primitive.height, self._threads)
        if (consumer := self._convolution(follower)) is None or consumer.algorithm.period != (1, 1):
            return False
        # Only beside a depthwise layer is there so little arithmetic that traffic matters.
        kinds = {kernels.choice.schedule.algorithm for kernels in (producer, consumer)}
        return "depthwise" in kinds and bands.pays(
            producer, consumer.workload.height, self._threads
        )

    def _tiled_pooling(self, unit: Unit) -> Unit | None:
        """A pooling that can take each of a convolution's items as soon as that is done."""
        for reader in self._readers[unit.output] if self._convolution(unit) else ():
            if isinstance(pool := reader.primitive, primitives.Pool) and bands.tiles_exactly(pool):
                if (
                    all(tensor.constant for tensor in reader.operands)
                    and 0 not in unit.output.shape
                ):
                    return reader
        return None

    def _chains(self, units: Sequence[Unit]) -> list[list[Unit]]:
        """The units in groups that run together, in an order in which they can run."""
        turns = {unit: [unit] for unit in units}
        taken: set[Unit] = set()
        for unit in units:
            if unit in taken:
                continue
            if pool := self._tiled_pooling(unit):
                turns[unit] += turns.pop(pool)
                taken.add(pool)
                continue
            chain = turns[unit]
            while (follower := self._follower(chain[-1])) and self._joins(chain[-1], follower):
                # Rows that are made twice would multiply along a chain with two windows.
                windows = [u for u in (*chain[1:], follower) if self._has_window(u)]
                if len(windows) > 1 or len(chain) == 3 or (windows == [follower] and chain[1:]):
                    break
                del turns[chain[-1]]
                chain = turns[follower] = [*chain, follower]
                taken.add(follower)
        return list(turns.values())

    def _has_window(self, unit: Unit) -> bool:
        convolution = self._convolution(unit)
        return convolution is None or convolution.workload.taps > 1

    def _conv_layer(self, unit: Unit) -> bands.ConvLayer:
        convolution, w = self._convolutions[unit], _nhwc(self._view(unit.inputs[1]))
        packed = self._packed(convolution, unit.inputs[1], w)
        return bands.ConvLayer(convolution, w, packed, self._epilogue(unit))

    def _pool_layer(self, unit: Unit, pool: primitives.Pool) -> bands.PoolLayer:
        shape = tuple([unit.output.shape[axis] for axis in CHANNELS_LAST])
        return bands.PoolLayer(pool, shape, self._epilogue(unit))

    def _lower_chain(self, chain: list[Unit]) -> None:
        first, *_, last = chain
        x, y = _nhwc(self._view(first.inputs[0])), _nhwc(self._result(last))
        layers = [self._conv_layer(unit) for unit in chain if unit in self._convolutions]
        if not isinstance(pool := last.primitive, primitives.Pool):
            step = bands.by_bands(layers, x, y, self._threads)
        elif last is self._tiled_pooling(first):
            between = None if self._follower(first) else _nhwc(self._result(first))
            pooling = self._pool_layer(last, pool)
            step = bands.with_pooling(layers[0], pooling, x, between, y, self._threads)
        else:
            step = bands.by_bands([*layers, self._pool_layer(last, pool)], x, y, self._threads)
        self._steps.append(step)

    # The other primitives

    def _lower(self, chain: list[Unit]) -> None:
        unit, threads = chain[0], self._threads
        if len(chain) > 1:
            return self._lower_chain(chain)
        if 0 in unit.output.shape:
            self._result(unit)
            return None
        inputs = [self._view(tensor) for tensor in unit.inputs]
        match primitive := unit.primitive:
            case primitives.Conv():
                self._convolve(unit, self._convolutions[unit])
            case primitives.ConvTranspose(workload):
                self._convolve(unit, self._scheduled(TransposedConvolution, workload, unit.output))
            case primitives.MatMul():
                self._matmul(unit, *inputs)
            case primitives.Pool():
                x, y = _nhwc(inputs[0]), _nhwc(self._result(unit))
                self._steps += windows.pool(primitive, x, y, self._epilogue(unit), threads)
            case primitives.Resample():
                x, y = _nhwc(inputs[0]), _nhwc(self._result(unit))
                if not x.channels_last:
                    x = self._copy(x, allocate(x.shape, x.dtype))
                self._steps += windows.resample(primitive, x, y, self._epilogue(unit), threads)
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
                self._pad(primitive, inputs[0], inputs[1], self._result(unit))
            case _:
                self._views[unit.output] = self._rearranged(unit, inputs[0])
        return None

    def _rearranged(self, unit: Unit, x: View) -> View:
        """The result of a primitive that only moves elements, with no copy where strides do."""
        match unit.primitive:
            case primitives.Transpose(order):
                return x.transposed(*order)
            case primitives.Broadcast():
                return x.broadcast(unit.output.shape)
            case primitives.Slice(ranges):
                for axis, kept in enumerate(ranges):
                    x = x.sliced(axis, kept.start, len(kept), kept.step if len(kept) > 1 else 1)
                return x
        shape = unit.output.shape
        if (view := x.reshaped(shape)) is not None:
            return view
        for y in (
            self._wanted.get(unit.output),
            allocate_image(unit.output),
            allocate(shape, x.dtype),
        ):
            if y is not None and (same := y.reshaped(x.shape)) is not None:
                self._copy(x, same)
                return y
        raise AssertionError("a contiguous tensor takes any shape")

    def _pad(self, pad: primitives.Pad, x: View, value: View, y: View) -> None:
        self._copy(x, placement.interior(y, pad))
        for axis, (before, after) in enumerate(pad.widths):
            for start, count in (0, before), (y.shape[axis] - after, after):
                self._copy(value, y.sliced(axis, start, count))
            y = y.sliced(axis, before, x.shape[axis])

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
        y = self._result(unit, allocate(shape, a.dtype))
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
            kernels = Convolution(workload, a.dtype, self._options.target, "direct")
            w = right._replace(shape=(1, 1, *b.shape[-2:]), strides=(0, 0, *b.strides[-2:]))
            w = w.transposed(3, 0, 1, 2)
            packed = self._packed(kernels, unit.inputs[1], w)
            self._steps += kernels.steps(x, w, packed, result, epilogue, self._threads)
