"""How a Python function becomes a native kernel, and how its arguments reach it.

A kernel is written as `kernel(k: Builder, region: Region, **arguments)`. What it receives depends
on the type of what the plan passes:

| the plan passes | the kernel gets | known |
|---|---|---|
| `int`, `float` | `Value` | at run time |
| `View` | `Tensor` | at run time, but for its dtype |
| `Scratch` | `Pointer` | at run time, but for its dtype |
| `Box` of regions | `Box` of the current `Region` | at run time |
| a tuple, named or not | the same kind of tuple, of its converted fields | field by field |
| anything else: `None`, `bool`, `str`, a frozen dataclass | the object itself | when compiling |
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from faltung.cpu import memory
from faltung.cpu.jit import compiler
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.target import Target
from faltung.cpu.jit.values import BYTE, INDEX, Index, Pointer, Type, Value
from faltung.cpu.views import Buffer, Scratch, View
from faltung.regions import Regions

Kernel = Callable[..., None]

# A thread's memory starts with a table of the current item's boxes, eight words each. Box 0 is all
# zero: the origin of every tensor that is stored whole.
BOX_WORDS = 8
MAX_BOXES = 32
# The `Turn` follows them.
TURN_AT = MAX_BOXES * BOX_WORDS
# Buffer numbers in an argument block. The caller's buffers follow.
ABSOLUTE, THREAD = -2, -1


class Ahead(Regions):
    """Regions of which a stage gets the box that its thread will most likely take next."""


class Planes(Regions):
    """Regions of a tensor whose axes are in NCHW order, in a step whose others are NHWC."""


def in_step_order(regions: Regions) -> Regions:
    """The ranges of images, rows, columns and channels."""
    return Regions._make(regions[i] for i in (0, 2, 3, 1)) if type(regions) is Planes else regions


class Span(NamedTuple):
    """A run-time range."""

    start: Value
    stop: Value

    @property
    def size(self) -> Value:
        """The length of the range."""
        return self.stop - self.start


class Region(NamedTuple):
    """The box of its output that one call of a kernel computes. It may be empty."""

    images: Span
    rows: Span
    columns: Span
    channels: Span


def _region(box: Pointer) -> Region:
    return Region(*(Span(box[2 * axis], box[2 * axis + 1]) for axis in range(4)))


@dataclass(frozen=True, slots=True)
class Box:
    """As an argument, some regions. The kernel gets the current one."""

    region: Any


class Turn(NamedTuple):
    """In a step with runs: the item's part of the pixels, and if a box is its first or last."""

    part: Value
    first: Value
    last: Value

    @staticmethod
    def of(k: Builder) -> Turn:
        """The turn of the current call."""
        words = k.parameters[3] + TURN_AT
        return Turn(words[0], words[1].eq(0), words[2].eq(0))


@dataclass(frozen=True, slots=True)
class Tensor:
    """A view inside a kernel."""

    base: Pointer
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]

    @property
    def element(self) -> Type:
        """The type of one element."""
        return self.base.element

    def at(self, *position: Index) -> Pointer:
        """The address of an element. Positions that are left out are zero."""
        terms = (stride * index for stride, index in zip(self.strides, position, strict=False))
        return self.base + sum(terms)


class StepLayout(Protocol):
    """Where a step keeps its scratch and its boxes, and what it must keep alive."""

    def offset_bytes(self, scratch: Scratch) -> int:
        """The position of a scratch area in the thread's memory."""

    def box(self, regions: Regions) -> int:
        """The number of the table entry that holds the current box of `regions`."""

    def keep(self, array: object) -> None:
        """Hold a reference for as long as the plan lives."""


def encode(argument: Any, words: list[int], layout: StepLayout) -> object:
    """Append the run-time part of an argument to `words`, and return the compile-time part."""
    kind = type(argument)
    if kind is int:
        words.append(argument)
    elif kind is View:
        storage, shape, strides, dtype, offset, origin = argument
        offset, box = offset * dtype.itemsize, 0 if origin is None else layout.box(origin)
        if isinstance(storage, Buffer):
            offset, storage = offset + storage.offset_bytes, storage.slot
        elif isinstance(storage, Scratch):
            offset += layout.offset_bytes(storage)
            storage = THREAD
        elif isinstance(storage, np.ndarray):
            layout.keep(storage)
            offset += memory.address(storage)
            storage = ABSOLUTE
        words += (storage, offset, box, *shape, *strides)
        return kind, dtype
    elif kind is Scratch:
        words.append(layout.offset_bytes(argument))
        return kind, argument.dtype
    elif kind is Box:
        words.append(layout.box(argument.region))
    elif kind is float:
        words += struct.unpack("q", struct.pack("d", argument))
    elif isinstance(argument, tuple):
        return kind, *[encode(field, words, layout) for field in argument]
    elif isinstance(argument, np.generic):
        return encode(argument.item(), words, layout)
    else:
        return argument
    return kind


def _decode(k: Builder, signature: Any, words: Iterator[Value]) -> object:
    """Load an argument inside the kernel: the inverse of `encode`."""
    buffers, thread = k.parameters[2:]
    if signature is int:
        return next(words)
    if signature is Box:
        return Box(_region(thread + next(words) * BOX_WORDS))
    if signature is float:
        return next(words).bitcast(Type("f", 64))
    if not isinstance(signature, tuple):
        return signature
    kind, *fields = signature
    if kind is Scratch:
        return (thread.cast(BYTE) + next(words)).cast(Type.of(fields[0]))
    if kind is View:
        storage, offset, box, *sizes = itertools.islice(words, 11)
        buffer = (buffers + (storage - ABSOLUTE)).load_pointer(BYTE)
        start = k.choose(storage.eq(THREAD), thread.cast(BYTE), buffer) + offset
        origin = sum(thread[box * BOX_WORDS + 2 * axis] * sizes[4 + axis] for axis in range(4))
        base = start.cast(Type.of(fields[0])) - origin
        return Tensor(base, tuple(sizes[:4]), tuple(sizes[4:]))
    decoded = [_decode(k, field, words) for field in fields]
    return tuple(decoded) if kind is tuple else kind(*decoded)


class Specialization(NamedTuple):
    """A kernel with the compile-time part of its arguments: one native function."""

    kernel: Kernel
    signature: tuple[tuple[str, object], ...]
    target: Target

    @staticmethod
    def of(
        kernel: Kernel,
        arguments: Mapping[str, object],
        target: Target,
        words: list[int],
        layout: StepLayout,
    ) -> Specialization:
        """Split the arguments of a call, appending their run-time part to `words`."""
        parts = [(name, encode(value, words, layout)) for name, value in arguments.items()]
        return Specialization(kernel, tuple(parts), target)

    @property
    def name(self) -> str:
        """The symbol of the function."""
        return f"{self.kernel.__name__}_{self.target.isa}"

    def generate(self) -> str:
        """The IR of `function(arguments, box, buffers, thread memory)`."""
        k = Builder(self.target, self.name, parameters=4)
        block, box = k.parameters[:2]
        words = (block.cast(INDEX)[i] for i in itertools.count())
        arguments = {name: _decode(k, part, words) for name, part in self.signature}
        self.kernel(k, _region(box), **arguments)
        return k.module()


@functools.cache
def link(function: Specialization) -> int:
    """The address of a kernel, compiled or loaded if this is its first use."""
    key = f"{function.kernel.__module__}.{function.name}{function.signature}"
    return compiler.load(function.name, key, function.target, function.generate)
