"""Turns fused units into dispatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from faltung.cpu.pointwise import four_axes
from faltung.cpu.views import View, dense_strides
from faltung.elementwise import Program
from faltung.graph import primitives
from faltung.graph.constants import Array
from faltung.graph.fusion import Unit
from faltung.graph.model import Node
from faltung.graph.trace import Tensor
from faltung.runtime import placement
from faltung.schedule import UnservedError
from faltung.webgpu import convolution, pointwise, schedules, windows
from faltung.webgpu.device import Device, Memory
from faltung.webgpu.plan import Plan, upload
from faltung.webgpu.product import matmul, multiply
from faltung.webgpu.shader import FLOAT, LONGEST_LOOP, Dispatch, Epilogue, TooLargeError, scratch
from faltung.workload import Workload

Chooser = Callable[[Workload], schedules.Schedule]
# A constant, or the shape and the order in memory of an array that comes with each call.
Argument = Tensor | tuple[tuple[int, ...], tuple[int, ...]]

_SERVED = (
    *(type(None), primitives.Conv, primitives.ConvTranspose, primitives.ConvWeightGradient),
    *(primitives.MatMul, primitives.Pool, primitives.Resample, primitives.Reduce),
    *(primitives.Reshape, primitives.Transpose, primitives.Slice, primitives.Broadcast),
    *(primitives.Concat, primitives.Pad),
)
# Resampling keeps its indices in float32.
_LONGEST_RESAMPLED_AXIS = 2**24


def has_kernel(unit: Unit) -> bool:
    """Whether a unit can run on the device."""
    primitive, tensors = unit.primitive, (*unit.inputs, *unit.operands, unit.output)
    if type(primitive) not in _SERVED or any(tensor.dtype != FLOAT for tensor in tensors):
        return False
    if isinstance(primitive, primitives.Pool):
        return primitive.height.kernel * primitive.width.kernel <= LONGEST_LOOP
    if isinstance(primitive, primitives.Resample):
        taps = primitive.height.indices.shape[1] * primitive.width.indices.shape[1]
        return taps <= LONGEST_LOOP and max(unit.inputs[0].shape[2:]) <= _LONGEST_RESAMPLED_AXIS
    return True


class Piece(NamedTuple):
    """The dispatches of one unit, or of the copies to the outputs."""

    units: Sequence[Unit]
    algorithm: str
    steps: list[Dispatch]


def _image(view: View, groups: int = 1) -> View:
    """From NCHW to (image, row, column, group, channel)."""
    (n, c, h, w), (sn, sc, sh, sw) = view.shape, view.strides
    c //= groups
    return view._replace(shape=(n, h, w, groups, c), strides=(sn, sh, sw, sc * c, sc))


def _filter(view: View, groups: int) -> View:
    """From OIHW to (group, output, row, column, input)."""
    return _image(view.transposed(1, 0, 2, 3), groups).transposed(3, 4, 1, 2, 0)


def _unfused(unit: Unit) -> Iterator[Unit]:
    """A unit for the primitive and for each call, which bind fewer tensors at once."""
    reduces = isinstance(unit.primitive, primitives.Reduce)
    shape = (
        primitives.broadcast(*[x.shape for x in unit.operands]) if reduces else unit.output.shape
    )
    values = list(unit.operands)
    if unit.primitive is not None and not reduces:
        values.insert(0, Tensor(shape, FLOAT))
        yield replace(unit, program=Program(), operands=(), output=values[0])
    for number, (name, indices) in enumerate(unit.program.calls, 1):
        last = number == len(unit.program.calls) and not reduces
        operands = tuple([values[index] for index in indices])
        values.append(unit.output if last else Tensor(shape, FLOAT))
        program = Program(((name, tuple(range(len(operands)))),))
        yield Unit(None, (), program, operands, values[-1], unit.nodes, unit.owner)
    if reduces:
        yield replace(unit, program=Program(), operands=(values[-1],))


class Lowering:
    """The `pieces` and the `plan` of some units, for inputs and outputs in given orders of axes.

    Constants are sent to the device and packed on the way, once for all plans. Where `choose` has
    no schedule, a transposed convolution's phase takes the default, and so may a whole layer that
    is not `strict`.
    """

    def __init__(
        self,
        device: Device,
        units: Sequence[Unit],
        inputs: Mapping[Tensor, Sequence[int]],
        outputs: Sequence[tuple[Tensor, Sequence[int]]],
        choose: Chooser,
        *,
        strict: bool = False,
    ) -> None:
        self._device, self._choose, self._strict = device, choose, strict
        self._views = {x: placement.allocate(x.shape, FLOAT, order) for x, order in inputs.items()}
        sources = list(self._views.values())
        places = [(y, placement.allocate(y.shape, FLOAT, order)) for y, order in outputs]
        self._wanted = placement.destinations(units, dict(reversed(places)))
        self._steps: list[Dispatch] = []
        self._algorithms: list[str] = []
        self.pieces: list[Piece] = []
        for unit in units:
            self._lower(unit)
            self._finish([unit])
        for tensor, view in places:
            self._copy(self._view(tensor), view)
        self._finish([])
        steps = [piece.steps for piece in self.pieces]
        self.plan = Plan(device, steps, sources, [view for _, view in places])

    def _finish(self, units: Sequence[Unit]) -> None:
        if self._steps:
            self.pieces.append(
                Piece(units, "; ".join(dict.fromkeys(self._algorithms)), self._steps)
            )
        self._steps, self._algorithms = [], []

    def _resident(self, shape: tuple[int, ...], values: Array | None = None) -> View:
        """A dense tensor with memory of its own."""
        memory = Memory(self._device, math.prod(shape) * FLOAT.itemsize)
        if values is not None:
            upload(self._device, values, memory)
        return View(memory, shape, dense_strides(shape), FLOAT)

    def _view(self, tensor: Tensor) -> View:
        if tensor.constant is None:
            return self._views[tensor]
        prepared = tensor.constant.prepared
        if self._device not in prepared:
            prepared[self._device] = self._resident(tensor.shape, tensor.constant.value)
        view: View = prepared[self._device]
        return view

    def _result(self, unit: Unit, default: View | None = None) -> View:
        view = self._wanted.get(unit.output) or default or placement.allocate_image(unit.output)
        self._views[unit.output] = view
        return view

    def _copy(self, x: View, y: View) -> None:
        if x.shape != y.shape or not placement.same_place(x, y):
            self._steps += pointwise.copy(self._device, x, y)

    def _epilogue(self, unit: Unit, shape: tuple[int, ...]) -> Epilogue:
        operands = [
            float(x.constant.value.item())
            if x.constant is not None and math.prod(x.shape) == 1
            else self._view(x).broadcast(shape)
            for x in unit.operands
        ]
        return Epilogue(unit.program, tuple(operands))

    def _lower(self, unit: Unit) -> None:
        done = len(self._steps)
        try:
            self._compute(unit)
        except TooLargeError:
            if len(unit.program.calls) + (unit.primitive is not None) < 2:
                raise
            del self._steps[done:]
            for part in _unfused(unit):
                self._lower(part)

    def _compute(self, unit: Unit) -> None:
        device, shape = self._device, unit.output.shape
        if 0 in shape:
            self._result(unit)
            return
        inputs, epilogue = list(map(self._view, unit.inputs)), Epilogue()
        if not isinstance(unit.primitive, primitives.Reduce):
            epilogue = self._epilogue(unit, shape)
        match primitive := unit.primitive:
            case primitives.Conv(workload) | primitives.ConvTranspose(workload):
                self._convolve(unit, workload, *inputs, epilogue=epilogue)
            case primitives.ConvWeightGradient(workload):
                x, dy = (_image(view, workload.groups) for view in inputs)
                dw = _filter(self._result(unit), workload.groups)
                self._algorithms.append("im2col")
                self._steps += convolution.weight_gradient(device, workload, x, dy, dw)
            case primitives.MatMul():
                self._matmul(self._result(unit, scratch(*shape)), *inputs, epilogue=epilogue)
            case primitives.Pool():
                x, y = _image(inputs[0]), _image(self._result(unit))
                self._steps += windows.pool(device, primitive, x, y, epilogue.map(_image))
            case primitives.Resample(height, width):
                pairs = (np.stack([taps.indices, taps.weights], -1) for taps in (height, width))
                down, across = (self._resident(table.shape, table) for table in pairs)
                x, y, end = _image(inputs[0]), _image(self._result(unit)), epilogue.map(_image)
                self._steps += windows.resample(device, x, y, end, down=down, across=across)
            case primitives.Reduce(kind):
                shape = primitives.broadcast(*[tensor.shape for tensor in unit.operands])
                formula, y = self._epilogue(unit, shape), self._result(unit)
                self._steps += pointwise.reduce(device, kind, formula, shape, y)
            case None:
                like = placement.allocate_like(unit.output, epilogue.views)
                self._steps += pointwise.elementwise(device, epilogue, self._result(unit, like))
            case primitives.Concat(axis):
                places = placement.parts(unit, self._result(unit), axis)
                for view, place in zip(inputs, places, strict=True):
                    self._copy(view, place)
            case primitives.Pad():
                placement.pad(primitive, inputs[0], inputs[1], self._result(unit), self._copy)
            case _:
                wanted = self._wanted.get(unit.output)
                self._views[unit.output] = placement.rearranged(unit, inputs[0], wanted, self._copy)

    def _matmul(self, y: View, a: View, b: View, *, epilogue: Epilogue) -> None:
        a, b = (
            a.broadcast((*y.shape[:-1], a.shape[-1])),
            b.broadcast((*y.shape[:-2], *b.shape[-2:])),
        )
        for left, right, result, *operands in four_axes([a, b, y, *epilogue.views]):
            product = matmul(left, right, result, epilogue.with_views(operands))
            self._steps += multiply(self._device, product, schedules.tiles(*product[:3])[0])

    def _convolve(
        self, unit: Unit, workload: Workload, x: View, w: View, *, epilogue: Epilogue
    ) -> None:
        device, groups = self._device, workload.groups
        x, w, y = _image(x, groups), _filter(w, groups), _image(self._result(unit), groups)
        epilogue = epilogue.map(lambda view: _image(view, groups))
        parts: list[tuple[Workload, View, convolution.Change]] = [(workload, w, lambda v: v)]
        if isinstance(unit.primitive, primitives.ConvTranspose):
            parts = list(convolution.phases(workload, w))
        if sum(forward.pixels for forward, *_ in parts) < math.prod(y.shape[:3]):
            of_zero = epilogue._replace(operands=(0.0, *epilogue.operands))
            self._steps += pointwise.elementwise(device, of_zero, y)
        refusals = []
        for forward, taps, within in parts:
            try:
                schedule = self._choose(forward)
            except UnservedError as refusal:
                refusals.append(refusal)
                schedule = schedules.choose(device.info, forward, "auto")
            self._algorithms.append(str(schedule))
            kernels = convolution.Convolution(device, forward, schedule)
            packed = self._packed(kernels, unit.inputs[1], taps)
            self._steps += kernels.steps(x, taps, packed, within(y), epilogue.map(within))
        if self._strict and refusals and len(refusals) == len(parts):
            raise refusals[0]

    def _packed(self, kernels: convolution.Convolution, weights: Tensor, w: View) -> View:
        """Packed weights: made once for a constant, and otherwise on every run."""
        if weights.constant is None:
            packed = scratch(*kernels.packed_shape)
            self._steps += kernels.pack(w, packed)
            return packed
        prepared = weights.constant.prepared
        key: Hashable = self._device, kernels.packing, w.shape, w.strides, w.offset
        if key not in prepared:
            packed = self._resident(kernels.packed_shape)
            Plan(self._device, [kernels.pack(w, packed)]).run()
            prepared[key] = packed
        known: View = prepared[key]
        return known


def lower_call(
    device: Device,
    primitive: primitives.Primitive,
    program: Program,
    arguments: Sequence[Argument],
    order: tuple[int, ...],
    choose: Chooser,
) -> Lowering:
    """One product of two factors and the program's operands, whose result's axes lie in `order`."""
    tensors = [a if isinstance(a, Tensor) else Tensor(a[0], FLOAT) for a in arguments]
    inputs = {x: a[1] for x, a in zip(tensors, arguments, strict=True) if not isinstance(a, Tensor)}
    y = Tensor(primitive.shape(), FLOAT)
    node = Node(op="Conv", name="", inputs=(), outputs=(), attributes={}, opset=1)
    unit = Unit(primitive, tuple(tensors[:2]), program, tuple(tensors[2:]), y, (), node)
    return Lowering(device, [unit], inputs, [(y, order)], choose, strict=True)
