"""The builder of one native function.

A Python `for` unrolls while generating; a `with` block is control flow in the machine code. The
IR is kept as text, which is several times quicker to produce than `llvmlite.ir` objects.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from faltung.cpu.jit.target import Target
from faltung.cpu.jit.values import BYTE, INDEX, INT32, Index, Operand, Pointer, Type, Value

Held = TypeVar("Held", Value, Pointer)


class Variable(Generic[Held]):
    """A value or pointer that changes across loop iterations and branches."""

    def __init__(self, initial: Held) -> None:
        self._initial: Held = initial
        self._type = initial.type if isinstance(initial, Value) else INDEX
        self._cell = initial.builder.stack(self._type)
        self.set(initial)

    def get(self) -> Held:
        """The current value."""
        if isinstance(self._initial, Pointer):
            return self._cell.load_pointer(self._initial.element)
        return self._cell.load(self._type.lanes)

    def set(self, value: Held) -> None:
        """Replace the value."""
        self._cell.builder.emit(f"store {value}, {self._cell}")


class Builder:
    """Collects the instructions of a function that takes pointers and returns an index."""

    def __init__(self, target: Target, name: str, parameters: int) -> None:
        self.target = target
        self.name = name
        self.parameters = [Pointer(self, INDEX, f"%parameter{i}") for i in range(parameters)]
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._subroutines: list[str] = []
        self._types = {parameter.name: "ptr" for parameter in self.parameters}
        self._names = 0

    def module(self) -> str:
        """The IR of the finished function."""
        function = self._function(f"i64 @{self.name}({', '.join(map(str, self.parameters))})")
        return "\n".join([function, *self._subroutines, *self._declarations.values()])

    def _function(self, head: str) -> str:
        head = f"define {head} noinline {self.target.attributes} {{"
        return "\n".join([head, *self._entry, *self._body, "ret i64 0", "}"])

    # Instructions

    def emit(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._body.append(instruction)

    def _fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def assign(self, instruction: str, result: str = "ptr") -> str:
        """Append an instruction and return the name of its result."""
        name = self._fresh("%v")
        self._types[name] = result
        self.emit(f"{name} = {instruction}")
        return name

    def value(self, result: Type, instruction: str) -> Value:
        """Append an instruction whose result has the given type."""
        return Value(self, result, self.assign(instruction, str(result)))

    def _call(
        self, callee: str | Pointer, result: str, arguments: Sequence[Value | Pointer]
    ) -> str:
        if isinstance(callee, str):
            types = ", ".join(str(a.type) if isinstance(a, Value) else "ptr" for a in arguments)
            self._declarations[callee] = f"declare {result} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return f"call {result} {name}({', '.join(map(str, arguments))})"

    def call(self, callee: str | Pointer, result: Type, *arguments: Value | Pointer) -> Value:
        """Call an intrinsic by name, or a function by address."""
        return self.value(result, self._call(callee, str(result), arguments))

    def call_void(self, callee: str | Pointer, *arguments: Value | Pointer) -> None:
        """Call an intrinsic or a function that has no result."""
        self.emit(self._call(callee, "void", arguments))

    # Values

    def constant(self, number: float, of: Type) -> Value:
        """A number, in every lane."""
        return Value(self, of, of.literal(number))

    def vector(self, numbers: Sequence[float], element: Type) -> Value:
        """A constant vector with one number a lane."""
        lanes = ", ".join(str(self.constant(number, element)) for number in numbers)
        return Value(self, element.times(len(numbers)), f"<{lanes}>")

    def index(self, number: Index) -> Value:
        """A 64-bit integer, whether or not it is known while generating."""
        return number if isinstance(number, Value) else self.constant(number, INDEX)

    def match(self, *operands: Operand) -> list[Value]:
        """Give numbers and scalars the type of the widest value among the operands."""
        types = [operand.type for operand in operands if isinstance(operand, Value)]
        common = max(types, key=lambda found: found.lanes, default=INDEX)
        return [
            operand.splat(common.lanes)
            if isinstance(operand, Value)
            else self.constant(operand, common)
            for operand in operands
        ]

    def lanes(self, element: Type) -> int:
        """How many elements a vector register holds."""
        return self.target.vector_bytes * 8 // element.bits

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """The mask of the first `count` lanes. `count` may be negative or beyond the vector."""
        return self.vector(range(lanes), INT32) < self.minimum(count, lanes).to(INT32)

    def where(self, condition: Value, yes: Operand, no: Operand) -> Value:
        """Choose between two values, lane by lane."""
        a, b = self.match(yes, no)
        return self.value(a.type, f"select {condition}, {a}, {b}")

    def choose(self, condition: Value, yes: Pointer, no: Pointer) -> Pointer:
        """Choose between two addresses."""
        return Pointer(self, yes.element, self.assign(f"select {condition}, {yes}, {no}"))

    def maximum(self, a: Operand, b: Operand) -> Value:
        """The larger operand, or `a` if either is NaN."""
        a, b = self.match(a, b)
        return self.where(a < b, b, a)

    def minimum(self, a: Operand, b: Operand) -> Value:
        """The smaller operand, or `a` if either is NaN."""
        a, b = self.match(a, b)
        return self.where(a > b, b, a)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, rounded once where the processor can."""
        a, b, c = self.match(a, b, c)
        if not a.type.is_float:
            return a * b + c
        return self.call(f"llvm.fmuladd.{a.type.suffix}", a.type, a, b, c)

    def round(self, x: Value) -> Value:
        """The nearest whole number, or the even one of two, for sizes below 2**22."""
        if self.target.is_x86 and not self.target.has("sse4.1"):
            shifter = 1.5 * 2.0 ** (23 if x.type.bits == 32 else 52)
            return (x + shifter) - shifter
        return self.call(f"llvm.roundeven.{x.type.suffix}", x.type, x)

    def dot(self, total: Value, x: Value, w: Value) -> Value:
        """Add to each 32-bit lane the products of its two 16-bit or four 8-bit numbers, exactly.

        Bytes need `Target.sums_bytes`. Those of `x` are unsigned, but Arm takes 128 off each.
        """
        target, bits = self.target, 8 * self.target.vector_bytes
        if w.type.bits == 8 and not target.is_x86:
            return self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, x ^ 128, w)
        if target.sums_words:
            name = "vpdpbusd" if w.type.bits == 8 else "vpdpwssd"
            return self.call(f"llvm.x86.avx512.{name}.{bits}", total.type, total, x, w)
        if target.is_x86:
            return total + self.call(target.pair_sums, total.type, x, w)
        products = x.to(INT32) * w.to(INT32)
        halves = (products.shuffle(list(range(first, first + 4))) for first in (0, 4))
        # Out of order, a tile's products would all be live at once, and spill.
        return self.in_order(total + self.call(target.pair_sums, total.type, *halves))

    def in_order(self, vector: Value) -> Value:
        """The same vector, computed after all earlier ones that went through here.

        Left alone, LLVM turns a long block of independent sums into one chain after another.
        """
        constraint = "=v,0" if self.target.is_x86 else "=w,0"
        pin = f'call {vector.type} asm sideeffect "", "{constraint}"({vector})'
        return self.value(vector.type, f"{pin} nounwind memory(inaccessiblemem: readwrite)")

    def reduce_each(self, vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Fold the lanes of each of a power of two of vectors into one lane of the result."""
        count, width = len(vectors), vectors[0].type.lanes
        while len(vectors) > 1 or width > 1:
            a, *others = vectors
            if width == 1:
                joined = list(range(2 * a.type.lanes))
                vectors = [
                    a.shuffle(joined, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
                ]
                continue
            # Each vector holds runs of `width` lanes, one for each input: halve every run.
            lanes, width = a.type.lanes * (2 if others else 1), width // 2
            low, high = ([i for i in range(lanes) if i // width % 2 == half] for half in (0, 1))
            pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
            vectors = [combine(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
        assert vectors[0].type.lanes == count
        return vectors[0]

    def stack(self, of: Type, count: int = 1) -> Pointer:
        """Memory on the stack. Frames must stay under 4 KiB, past which Windows calls a probe."""
        name = self._fresh("%cell")
        self._types[name] = "ptr"
        self._entry.append(f"{name} = alloca {of}, i32 {count}")
        return Pointer(self, of.times(1), name)

    def counter(self, initial: Index = 0) -> Variable[Value]:
        """A variable that holds an index."""
        return Variable(self.index(initial))

    # Control flow

    def _enter(self, label: str) -> None:
        self.emit(f"{label}:")

    def _jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def _branch(self, condition: Value, yes: str, no: str) -> None:
        self.emit(f"br {condition}, label %{yes}, label %{no}")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block only if the condition holds."""
        then, end = self._fresh("then"), self._fresh("end")
        self._branch(condition, then, end)
        self._enter(then)
        yield
        self._jump(end)
        self._enter(end)

    def cases(self, condition: Value) -> Iterator[bool]:
        """Generate the body of a Python `for` twice: for when the condition holds, and not."""
        labels, end = (self._fresh("yes"), self._fresh("no")), self._fresh("end")
        self._branch(condition, *labels)
        for label, holds in zip(labels, (True, False), strict=True):
            self._enter(label)
            yield holds
            self._jump(end)
        self._enter(end)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Run the block until a condition that is handed to the yielded function holds."""
        body, end = self._fresh("repeat"), self._fresh("end")

        def stop_if(condition: Value) -> None:
            rest = self._fresh("rest")
            self._branch(condition, end, rest)
            self._enter(rest)

        self._jump(body)
        self._enter(body)
        yield stop_if
        self._jump(body)
        self._enter(end)

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, *, never_empty: bool = False
    ) -> Iterator[Value]:
        """Run the block for each index of `range(start, stop, step)`, with a positive step."""
        position = self.counter(start)
        body, end = self._fresh("loop"), self._fresh("end")
        if never_empty:
            self._jump(body)
        else:
            self._branch(self.index(start) < stop, body, end)
        self._enter(body)
        current = position.get()
        yield current
        following = self.value(INDEX, f"add nsw {current}, {self.index(step).name}")
        position.set(following)
        self._branch(following < stop, body, end)
        self._enter(end)

    @contextmanager
    def subroutine(self, name: str) -> Iterator[None]:
        """Compile the block as a function of its own, so that it has all registers to itself.

        Values from outside are passed in. None that the block makes may be used after it.
        """
        outside, outer = dict(self._types), (self._entry, self._body)
        self._entry, self._body = [], []
        yield
        used = dict.fromkeys(re.findall(r"%\w+", "\n".join(self._body)))
        captured = ", ".join(f"{outside[value]} {value}" for value in used if value in outside)
        call = f"i64 @{self._fresh(f'{self.name}_{name}')}({captured})"
        self._subroutines.append(self._function(f"internal {call}"))
        self._entry, self._body = outer
        self.emit(f"{self._fresh('%v')} = call {call}")

    def leave(self, result: Index = 0) -> None:
        """Return from the function."""
        self.emit(f"ret {self.index(result)}")
        self._enter(self._fresh("unreachable"))

    # Processor state

    def pause(self) -> None:
        """Tell the processor that this is a spin loop; takes some tens of cycles."""
        if self.target.is_x86:
            self.call_void("llvm.x86.sse2.pause")
        else:
            self.call_void("llvm.aarch64.isb", self.constant(15, INT32))

    def clock(self) -> Value:
        """A running count of some 10 to 1000 ticks a microsecond."""
        ticks = self.call("llvm.readcyclecounter", INDEX)
        return ticks >> 4 if self.target.is_x86 else ticks

    def float_mode(self) -> Value:
        """The thread's floating-point control register."""
        if not self.target.is_x86:
            return self.call("llvm.aarch64.get.fpcr", INDEX)
        cell = self.stack(INT32)
        self.call_void("llvm.x86.sse.stmxcsr", cell.cast(BYTE))
        return cell.load()

    def set_float_mode(self, mode: Value | None = None) -> None:
        """Restore a mode, or set the kernels': round to nearest, flush denormals, no traps."""
        if not self.target.is_x86:
            self.call_void("llvm.aarch64.set.fpcr", self.index(1 << 24) if mode is None else mode)
            return
        cell = self.stack(INT32)
        cell.store(0x9FC0 if mode is None else mode)
        self.call_void("llvm.x86.sse.ldmxcsr", cell.cast(BYTE))
