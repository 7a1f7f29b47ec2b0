"""Typed values and pointers whose Python operators emit LLVM instructions."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from faltung.cpu.jit.builder import Builder


class Type(NamedTuple):
    """A scalar or vector of floats (`f`), signed integers (`i`) or unsigned integers (`u`)."""

    kind: str
    bits: int
    lanes: int = 1

    @staticmethod
    def of(dtype: DTypeLike, lanes: int = 1) -> Type:
        """The type that holds a NumPy dtype."""
        dtype = np.dtype(dtype)
        return Type(dtype.kind, dtype.itemsize * 8, lanes)

    @property
    def is_float(self) -> bool:
        """Whether the elements are floating point."""
        return self.kind == "f"

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the names of intrinsics."""
        return f"v{self.lanes}" * (self.lanes > 1) + f"{'f' if self.is_float else 'i'}{self.bits}"

    def times(self, lanes: int) -> Type:
        """The same element with another number of lanes."""
        return Type(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        element = {32: "float", 64: "double"}[self.bits] if self.is_float else f"i{self.bits}"
        return f"<{self.lanes} x {element}>" if self.lanes > 1 else element

    def literal(self, number: float) -> str:
        """The IR text of a number, repeated in every lane."""
        if self.is_float:
            with np.errstate(over="ignore"):
                rounded = float(np.float32(number)) if self.bits == 32 else float(number)
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            half = 1 << (self.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return f"splat ({self.times(1)} {text})" if self.lanes > 1 else text


INDEX = Type("i", 64)
INT32 = Type("i", 32)
FLOAT32 = Type("f", 32)
BYTE = Type("u", 8)
BOOL = Type("u", 1)

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A scalar or vector in a register. Python numbers and scalars broadcast against it.

    Integers wrap. `//` and `%` round towards zero, so they need non-negative operands to agree
    with Python. Comparisons with NaN are false, except `ne`.
    """

    builder: Builder
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while generating code: use `when`")

    def _emit(self, other: Operand, floating: str, signed: str, unsigned: str = "") -> Value:
        a, b = self.builder.match(self, other)
        operation = {"f": floating, "i": signed, "u": unsigned or signed}[a.type.kind]
        result = BOOL.times(a.type.lanes) if "cmp" in operation else a.type
        return self.builder.value(result, f"{operation} {a}, {b.name}")

    def __add__(self, other: Operand) -> Value:
        return self._emit(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._emit(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Value:
        return self._emit(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._emit(other, "fdiv", "")

    def __floordiv__(self, other: Operand) -> Value:
        return self._emit(other, "", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._emit(other, "", "srem", "urem")

    def __and__(self, other: Operand) -> Value:
        return self._emit(other, "", "and")

    def __or__(self, other: Operand) -> Value:
        return self._emit(other, "", "or")

    def __xor__(self, other: Operand) -> Value:
        return self._emit(other, "", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._emit(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._emit(other, "", "ashr", "lshr")

    def __lt__(self, other: Operand) -> Value:
        return self._emit(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Operand) -> Value:
        return self._emit(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Operand) -> Value:
        return self._emit(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Operand) -> Value:
        return self._emit(other, "fcmp oge", "icmp sge", "icmp uge")

    def eq(self, other: Operand) -> Value:
        """Whether the operands are equal."""
        return self._emit(other, "fcmp oeq", "icmp eq")

    def ne(self, other: Operand) -> Value:
        """Whether the operands differ, or either is NaN."""
        return self._emit(other, "fcmp une", "icmp ne")

    def within(self, limit: Operand) -> Value:
        """Whether `0 <= self < limit`, in one comparison."""
        return self._emit(limit, "", "icmp ult")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.builder.constant(other, self.type) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.constant(other, self.type) / self

    def __neg__(self) -> Value:
        return self.builder.value(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.is_float:
            return self.builder.call(f"llvm.fabs.{self.type.suffix}", self.type, self)
        return self.builder.maximum(self, -self)

    def count_ones(self) -> Value:
        """The number of set bits."""
        return self.builder.call(f"llvm.ctpop.{self.type.suffix}", self.type, self)

    def trailing_zeros(self) -> Value:
        """The position of the lowest set bit, which must exist."""
        undefined_for_zero = self.builder.constant(1, BOOL)
        return self.builder.call(
            f"llvm.cttz.{self.type.suffix}", self.type, self, undefined_for_zero
        )

    def sqrt(self) -> Value:
        """The square root."""
        return self.builder.call(f"llvm.sqrt.{self.type.suffix}", self.type, self)

    def to(self, element: Type) -> Value:
        """Convert each lane to another element type. Floats round towards zero."""
        old, new = self.type, element.times(self.type.lanes)
        if old.is_float != new.is_float:
            sign = "s" if "i" in (old.kind, new.kind) else "u"
            operation = f"fpto{sign}i" if old.is_float else f"{sign}itofp"
        elif old.bits == new.bits:
            return self.bitcast(new)
        elif old.bits > new.bits:
            operation = "fptrunc" if old.is_float else "trunc"
        else:
            operation = {"f": "fpext", "i": "sext", "u": "zext"}[old.kind]
        return self.builder.value(new, f"{operation} {self} to {new}")

    def bitcast(self, element: Type) -> Value:
        """The same bits, cut into elements of another type."""
        new = element.times(self.type.bits * self.type.lanes // element.bits)
        return self.builder.value(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> Value:
        """A scalar, or a short vector, repeated to fill a vector."""
        if lanes == self.type.lanes:
            return self
        if self.type.lanes > 1:
            return self.shuffle([lane % self.type.lanes for lane in range(lanes)])
        wide = self.type.times(lanes)
        first = self.builder.value(wide, f"insertelement {wide} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, lanes: list[int], other: Value | None = None) -> Value:
        """Pick lanes by number. Those of `other` follow this vector's."""
        if len(lanes) == 1 and lanes[0] < self.type.lanes:
            return self.builder.value(self.type.times(1), f"extractelement {self}, i32 {lanes[0]}")
        picks = self.builder.vector(lanes, INT32)
        second = f"{self.type} poison" if other is None else other
        return self.builder.value(
            self.type.times(len(lanes)), f"shufflevector {self}, {second}, {picks}"
        )


@dataclass(frozen=True, slots=True, eq=False)
class Pointer:
    """An address of elements. Offsets count elements, and only their alignment is assumed."""

    builder: Builder
    element: Type
    name: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        step = f"getelementptr {self.element}, {self}, {self.builder.index(offset)}"
        return Pointer(self.builder, self.element, self.builder.assign(step))

    def __sub__(self, offset: Index) -> Pointer:
        return self + -offset

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value)

    @property
    def _align(self) -> str:
        return f"align {self.element.bits // 8}"

    def cast(self, element: Type) -> Pointer:
        """The same address, holding another type."""
        return Pointer(self.builder, element, self.name)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Read consecutive elements. Lanes that are masked off touch no memory and are zero."""
        loaded = self.element.times(lanes)
        if mask is None:
            return self.builder.value(loaded, f"load {loaded}, {self}, {self._align}")
        name, zero = f"llvm.masked.load.{loaded.suffix}.p0", self.builder.constant(0, loaded)
        return self.builder.call(name, loaded, self, self._alignment(), mask, zero)

    def store(self, value: Operand, mask: Value | None = None) -> None:
        """Write consecutive elements, but none whose lane is masked off."""
        if not isinstance(value, Value):
            value = self.builder.constant(value, self.element)
        if mask is None:
            self.builder.emit(f"store {value}, {self}, {self._align}")
        else:
            name = f"llvm.masked.store.{value.type.suffix}.p0"
            self.builder.call_void(name, value, self, self._alignment(), mask)

    def _alignment(self) -> Value:
        return self.builder.constant(self.element.bits // 8, INT32)

    def gather(self, offsets: list[Value]) -> Value:
        """A vector of the elements at the given offsets."""
        wide = self.element.times(len(offsets))
        vector = Value(self.builder, wide, "poison")
        for lane, offset in enumerate(offsets):
            vector = self.builder.value(wide, f"insertelement {vector}, {self[offset]}, i32 {lane}")
        return vector

    def address(self, offsets: Index = 0) -> Value:
        """The addresses at a scalar or a vector of offsets, as entries for a table of pointers."""
        base = self.builder.value(INDEX, f"ptrtoint {self} to i64")
        return base + offsets * (self.element.bits // 8)

    def load_pointer(self, element: Type) -> Pointer:
        """Read an address from a table of 8-byte entries."""
        return Pointer(self.builder, element, self.builder.assign(f"load ptr, {self}, align 8"))

    def store_pointer(self, pointer: Pointer) -> None:
        """Write an address into a table of 8-byte entries."""
        self.builder.emit(f"store {pointer}, {self}, align 8")

    def prefetch(self, *, level: int = 1, write: bool = False) -> None:
        """Start fetching this cache line into a cache level. Any address is allowed."""
        options = (self.builder.constant(n, INT32) for n in (write, 4 - level, 1))
        self.builder.call_void("llvm.prefetch.p0", self, *options)

    def load_atomic(self) -> Value:
        """Read a value that other threads write."""
        text = f"load atomic {self.element}, {self} seq_cst, {self._align}"
        return self.builder.value(self.element, text)

    def update_atomic(self, operation: str, operand: Index) -> Value:
        """Apply `add`, `and`, `or`, `max` or `xchg` to an index in memory; return the old value."""
        text = f"atomicrmw {operation} {self}, {self.builder.index(operand)} seq_cst"
        return self.builder.value(self.element, text)

    def compare_exchange(self, old: Index, new: Index) -> Value:
        """Replace an index in memory if it still is `old`, and say whether it was."""
        k = self.builder
        pair = k.assign(f"cmpxchg {self}, {k.index(old)}, {k.index(new)} seq_cst seq_cst")
        return k.value(BOOL, f"extractvalue {{i64, i1}} {pair}, 1")
