"""What happens to a finished sum on its way to memory."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.functions import VectorMath
from faltung.cpu.jit.values import BYTE, FLOAT32, INT32, Index, Pointer, Type, Value
from faltung.cpu.linkage import Tensor
from faltung.cpu.views import View
from faltung.elementwise import Program

Data = TypeVar("Data")


class Operand(NamedTuple, Generic[Data]):
    """A tensor of the output's shape, and whether it changes with the pixel and the channel."""

    tensor: Data
    per_pixel: bool
    per_channel: bool

    @staticmethod
    def of(view: View) -> Operand[View]:
        """An operand that repeats where its strides are zero."""
        return Operand(view, any(view.strides[:3]), view.strides[3] != 0)


class Offset(NamedTuple, Generic[Data]):
    """`base + slope * unsigned(zero_point)`, by channel, which completes an integer sum."""

    base: Data
    slope: Data
    zero_point: Data


class Epilogue(NamedTuple, Generic[Data]):
    """A program whose inputs are the sum and then the operands: views, or in a kernel, tensors.

    It sees integers as float32. Its result must be a whole number in range if it is stored as one.
    """

    program: Program = Program()
    operands: tuple[Operand[Data], ...] = ()
    offset: Offset[Data] | None = None

    @property
    def pixel_tensors(self) -> list[Data]:
        """The operands that change from pixel to pixel."""
        return [operand.tensor for operand in self.operands if operand.per_pixel]


def pixel_tensors(y: Tensor, epilogue: Epilogue[Tensor]) -> list[Tensor]:
    """The tensors that `Finisher.store` needs a pixel of."""
    return [y, *epilogue.pixel_tensors]


def unsigned(byte: Value) -> Value:
    """An 8-bit integer on the scale from 0 to 255: a signed one grows by 128."""
    return byte if byte.type.kind == "u" else (byte ^ 128).bitcast(BYTE)


def as_float(value: Value) -> Value:
    """A value as programs compute with it."""
    return value if value.type.is_float else value.to(INT32).to(FLOAT32)


def working_type(element: Type) -> Type:
    """The type that programs compute in for a stored type. It decides the lanes of a vector."""
    return element if element.is_float else FLOAT32


def channel_mask(k: Builder, count: Index, lanes: int, *, ragged: bool) -> Value | None:
    """The mask for a vector with `count` channels left, if there are vectors that are not full."""
    return k.first_lanes(count, lanes) if ragged else None


class Finisher:
    """Applies an epilogue to one vector of channels, at any number of pixels."""

    def __init__(
        self, k: Builder, epilogue: Epilogue[Tensor], channel: Value, mask: Value | None
    ) -> None:
        self._k, self._epilogue, self._channel, self._mask = k, epilogue, channel, mask
        self._shared = {
            number: self._load(operand, operand.tensor.base)
            for number, operand in enumerate(epilogue.operands)
            if not operand.per_pixel
        }
        self._offset = None
        if (offset := epilogue.offset) is not None:
            base, slope = ((t.base + channel).load(k.lanes(INT32), mask) for t in offset[:2])
            self._offset = base + slope * unsigned(offset.zero_point.base.load()).to(INT32)

    def _load(self, operand: Operand[Tensor], pixel: Pointer) -> Value:
        lanes = self._k.lanes(working_type(pixel.element))
        if not operand.per_channel:
            return as_float(pixel.load()).splat(lanes)
        step = 1 if operand.per_pixel else operand.tensor.strides[3]  # zero for an absent bias
        return as_float((pixel + self._channel * step).load(lanes, self._mask))

    def value(self, total: Value | None, pixel: list[Pointer]) -> Value:
        """The program's result, given the address of channel 0 in each of its `pixel_tensors`.

        Without a `total`, the operands are the only inputs.
        """
        pointers = iter(pixel)
        inputs = [
            self._load(operand, next(pointers)) if operand.per_pixel else self._shared[number]
            for number, operand in enumerate(self._epilogue.operands)
        ]
        if total is not None:
            total = total if self._offset is None else total + self._offset.to(total.type)
            if not self._epilogue.program.calls:
                return total
            inputs.insert(0, as_float(total))
        return self._epilogue.program(VectorMath(self._k), inputs)

    def store(self, total: Value | None, pixel: list[Pointer]) -> None:
        """Finish a sum. `pixel` has the output's address first, then those that `value` takes."""
        result, stored = self.value(total, pixel[1:]), pixel[0].element
        if result.type.times(1) != stored:
            result = (result if stored.is_float else result.to(INT32)).to(stored)
        (pixel[0] + self._channel).store(result, self._mask)
