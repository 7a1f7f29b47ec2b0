"""Assembles a shader from its tensors, its numbers and its body.

Sizes, strides and offsets are uniforms, so the text, which is the key of the compiled pipeline,
says only how each tensor is read. All names come from this package.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.cpu.views import Buffer, View
from faltung.elementwise import Program
from faltung.regions import ceil_div, round_up
from faltung.runtime.placement import allocate
from faltung.webgpu.device import VECTOR_BYTES, Device, Memory
from faltung.webgpu.wgsl import LIBRARY, Block

FLOAT = np.dtype(np.float32)
LANES = 4
# Mesa's software adapter silently ends a thread's loops after 65,535 rounds in all.
LONGEST_LOOP = 16384
_GROUP_THREADS = 64


class TooLargeError(MemoryError):
    """One dispatch cannot bind all its tensors."""


class Dispatch(NamedTuple):
    """A shader with its uniforms, the pages of memory that it binds, and its workgroups."""

    source: str
    uniforms: bytes
    bindings: tuple[tuple[Buffer, int], ...]
    writable: tuple[bool, ...]
    groups: tuple[int, int]


class Epilogue(NamedTuple):
    """A program, and its operands: views of the result's shape, or numbers."""

    program: Program = Program()
    operands: tuple[View | float, ...] = ()

    @property
    def views(self) -> list[View]:
        """The operands that lie in memory."""
        return [x for x in self.operands if isinstance(x, View)]

    def map(self, change: Callable[[View], View]) -> Epilogue:
        """The same with each view changed."""
        operands = (change(x) if isinstance(x, View) else x for x in self.operands)
        return Epilogue(self.program, tuple(operands))

    def with_views(self, views: Sequence[View]) -> Epilogue:
        """The same with other `views`."""
        remaining = iter(views)
        return self.map(lambda _: next(remaining))


def scratch(*shape: int) -> View:
    """A dense tensor in the arena."""
    return allocate(shape, FLOAT)


def lone(view: View) -> View:
    """A view with a last axis of one element, so that only the first lane is used."""
    return view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0))


def slicer(axis: int, start: int, stop: int) -> Callable[[View], View]:
    """What cuts views to a range along an axis."""
    return lambda view: view.sliced(axis, start, stop - start)


def quads(count: int) -> int:
    """The vectors that hold so many elements."""
    return ceil_div(count, LANES)


def pages(view: View, device: Device) -> range:
    """The pages of its storage that a view reaches."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    first = view.offset + sum(reach for reach in reaches if reach < 0)
    last = view.offset + sum(reach for reach in reaches if reach > 0)
    page = device.page_bytes // FLOAT.itemsize
    return range(first // page, last // page + 1)


def _steps(view: View) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]


def _aligned(view: View) -> bool:
    *outer, last = _steps(view)
    return last == 1 and not any(n % LANES for n in (view.offset, view.shape[-1], *outer))


def _indices(rank: int) -> tuple[str, str]:
    """The parameters of a function that takes a position, and the same as arguments."""
    return ", ".join(f"i{a}: i32" for a in range(rank)), ", ".join(f"i{a}" for a in range(rank))


class Shader:
    """One dispatch under construction.

    A tensor is read and written four elements at a time along its last axis, from a multiple of 4
    that lies inside it. Lanes past the end read as zero and are not written.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._numbers: dict[str, int | float] = {}
        self._tensors: list[tuple[str, View, bool]] = []
        self._texts: dict[str, None] = {}

    def numbers(self, **values: int | float) -> None:
        """Make each value available as `p.name`."""
        self._numbers |= values

    def read(self, **views: View) -> None:
        """Define `name(i0, i1, ...) -> vec4f` for each view."""
        self._tensors += [(name, view, False) for name, view in views.items()]

    def write(self, **views: View) -> None:
        """Define `name(i0, i1, ..., value)` for each view."""
        self._tensors += [(name, view, True) for name, view in views.items()]

    def define(self, text: str) -> None:
        """Add declarations, unless they are there already."""
        self._texts[text] = None

    def evaluate(self, block: Block, epilogue: Epilogue, at: str, *leading: Any) -> Any:
        """Emit a program whose inputs are the `leading` values, then its operands at a position."""
        values = list(leading)
        for number, operand in enumerate(epilogue.operands):
            name = f"operand{number}"
            if isinstance(operand, View):
                self.read(**{name: operand})
                values.append(block.let(f"{name}({at})"))
            else:
                self.numbers(**{name: float(operand)})
                values.append(block.let(f"vec4f(p.{name})"))
        math_: Any = block
        return epilogue.program(math_, values)

    def result(self, y: View, epilogue: Epilogue) -> None:
        """Define `store(i0, i1, ..., value)`, which writes the epilogue of a value to `y`."""
        (parameters, at), block = _indices(len(y.shape)), Block()
        value = self.evaluate(block, epilogue, at, block.let("value"))
        self.write(y=y)
        self.define(f"fn store({parameters}, value: vec4f) {{\n{block}\ny({at}, {value});\n}}")

    def unravel(self, index: str, sizes: Mapping[str, int]) -> str:
        """Statements that split an index into named ones, of which the last moves fastest."""
        first, *others = sizes
        self.numbers(**{f"count_{name}": sizes[name] for name in others})
        lines = [f"var rest_{first} = u32({index});"]
        for name in reversed(others):
            lines.append(f"let {name} = i32(rest_{first} % u32(p.count_{name}));")
            lines.append(f"rest_{first} /= u32(p.count_{name});")
        return "\n".join([*lines, f"let {first} = i32(rest_{first});"])

    def each(self, body: str, **sizes: int) -> list[Dispatch]:
        """Run the body in a thread for each combination of the named indices."""
        total = math.prod(sizes.values())
        self.numbers(threads=total)
        head = f"let id = group * {_GROUP_THREADS} + thread;\nif (id >= p.threads) {{ return; }}"
        body = f"{head}\n{self.unravel('id', sizes)}\n{body}"
        return self.grouped(body, ceil_div(total, _GROUP_THREADS), _GROUP_THREADS)

    def grouped(self, body: str, groups: int, threads: int) -> list[Dispatch]:
        """Run the body, which sees its `group` and its `thread`, in so many workgroups."""
        if not groups:
            return []
        rows = ceil_div(groups, self._device.most_groups)
        columns = ceil_div(groups, rows)
        self.numbers(groups=groups, group_columns=columns)
        bindings, accessors = self._bind()
        if any(abs(value) >= 2**31 for value in self._numbers.values() if type(value) is not float):
            raise TooLargeError("a layer has more elements than WebGPU's 32-bit indices can count")
        kinds = {name: "f" if type(v) is float else "i" for name, v in self._numbers.items()}
        source = f"""
struct Numbers {{ {", ".join(f"{name}: {kind}32" for name, kind in kinds.items())} }}
@group(0) @binding(0) var<uniform> p: Numbers;
{accessors}
{LIBRARY}
{"".join(self._texts)}
@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) member: u32) {{
let group = i32(place.y) * p.group_columns + i32(place.x);
let thread = i32(member);
if (group >= p.groups) {{ return; }}
{body}
}}"""
        uniforms = struct.pack("".join(kinds.values()), *self._numbers.values())
        uniforms = uniforms.ljust(round_up(len(uniforms), VECTOR_BYTES), b"\0")
        return [Dispatch(source, uniforms, tuple(bindings), (*bindings.values(),), (columns, rows))]

    def _bind(self) -> tuple[dict[tuple[Buffer, int], bool], str]:
        """Whether each page is writable, and the functions that reach the tensors in them."""
        scalar = {id(view.storage) for _, view, _ in self._tensors if not _aligned(view)}
        written = {id(view.storage) for _, view, writes in self._tensors if writes}
        slots: dict[tuple[Buffer, int], int] = {}
        texts = []
        for name, view, writes in self._tensors:
            assert isinstance(view.storage, Buffer)
            keys = [(view.storage, page) for page in pages(view, self._device)]
            arrays = [f"memory{slots.setdefault(key, len(slots) + 1)}" for key in keys]
            texts.append(self._accessor(name, view, arrays, id(view.storage) not in scalar, writes))
        if len(slots) > self._device.most_bindings:
            raise TooLargeError(
                f"a layer needs {len(slots)} bindings of up to {self._device.page_bytes >> 20} "
                f"MiB, and WebGPU allows {self._device.most_bindings}: use smaller inputs"
            )
        writable = {}
        for (storage, page), slot in slots.items():
            # Parts of the arena share a buffer, which a dispatch must use in only one way.
            constant = isinstance(storage, Memory) and id(storage) not in written
            writable[storage, page] = not constant
            texts.append(
                f"@group(0) @binding({slot}) var<storage, {'read' if constant else 'read_write'}> "
                f"memory{slot}: array<{'f32' if id(storage) in scalar else 'vec4f'}>;"
            )
        return writable, "\n".join(texts)

    def _accessor(
        self, name: str, view: View, arrays: Sequence[str], vectors: bool, writes: bool
    ) -> str:
        steps, last = _steps(view), len(view.shape) - 1
        unit = LANES if vectors else 1
        page = self._device.page_bytes // FLOAT.itemsize
        start = view.offset - pages(view, self._device)[0] * page
        self.numbers(**{f"{name}_step{axis}": step // unit for axis, step in enumerate(steps)})
        self.numbers(**{f"{name}_start": start // unit, f"{name}_size": view.shape[last]})
        terms = [f"p.{name}_start", *(f"i{a} * p.{name}_step{a}" for a in range(last))]
        terms.append(f"(i{last} >> 2u)" if vectors else f"i{last} * p.{name}_step{last}")

        kind = "vec4f" if vectors else "f32"
        access = "{} = value; return;" if writes else "return {};"
        cases = [access.format(f"{a}[i - {n * page // unit}]") for n, a in enumerate(arrays)]
        guarded = [f"if (i < {n * page // unit}) {{ {c} }}" for n, c in enumerate(cases[:-1], 1)]
        ending = f", value: {kind})" if writes else f") -> {kind}"
        element = f"fn {name}_at(i: i32{ending} {{ {' '.join([*guarded, cases[-1]])} }}"

        if vectors:
            body = f"{name}_at(i, value);" if writes else f"return {name}_at(i);"
        elif not writes and not steps[last] and view.shape[last] % LANES == 0:
            body = f"return vec4f({name}_at(i));"
        else:
            lines = []
            for lane in range(1 if view.shape[last] == 1 else LANES):
                at = f"{name}_at(i + {lane} * p.{name}_step{last}"
                move = f"{at}, value[{lane}]);" if writes else f"value[{lane}] = {at});"
                lines.append(
                    f"if (i{last} + {lane} < p.{name}_size) {{ {move} }}" if lane else move
                )
            body = "\n".join(lines if writes else ["var value = vec4f();", *lines, "return value;"])
        ending = ", value: vec4f)" if writes else ") -> vec4f"
        head = f"fn {name}({_indices(last + 1)[0]}{ending}"
        return f"{element}\n{head} {{\nlet i = {' + '.join(terms)};\n{body}\n}}"
