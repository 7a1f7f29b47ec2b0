"""Copies, element-wise programs and reductions, on tensors of any rank and strides."""

from __future__ import annotations

import math
from typing import Any

from faltung.cpu.pointwise import REDUCING_FUNCTIONS, merged
from faltung.cpu.views import View
from faltung.elementwise import FUNCTIONS, Program
from faltung.regions import ceil_div, split
from faltung.webgpu.device import Device
from faltung.webgpu.shader import Dispatch, Epilogue, Shader, lone, pages, quads, scratch, slicer
from faltung.webgpu.wgsl import Block

# The most values that a thread combines. Longer reductions take several passes.
_LONGEST_RUN = 64
_NEUTRAL = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


def _merged(epilogue: Epilogue, y: View, leader: View) -> tuple[Epilogue, View]:
    y, *others = merged([y, *epilogue.views], leader)
    return epilogue.with_views(others), y


def elementwise(device: Device, formula: Epilogue, y: View) -> list[Dispatch]:
    """`y = formula`, in as many parts as its tensors' bindings need."""
    if 0 in y.shape:
        return []
    formula, y = _merged(formula, y, y)
    counts = [len(pages(view, device)) for view in (y, *formula.views)]
    if len(counts) <= device.most_bindings < sum(counts):
        view = max((y, *formula.views), key=lambda view: len(pages(view, device)))
        axis = max(range(len(y.shape)), key=lambda a: abs(view.strides[a]) * (y.shape[a] - 1))
        dispatches = []
        for start, stop in split(y.shape[axis], 2):
            half = slicer(axis, start, stop)
            dispatches += elementwise(device, formula.map(half), half(y))
        return dispatches
    s, block = Shader(device), Block()
    sizes = {f"i{axis}": size for axis, size in enumerate(y.shape[:-1])}
    at = ", ".join([*sizes, "quad * 4"])
    value = s.evaluate(block, formula, at)
    s.write(y=y)
    return s.each(f"{block}\ny({at}, {value});", **sizes, quad=quads(y.shape[-1]))


def copy(device: Device, x: View, y: View) -> list[Dispatch]:
    """`y = x`, for any two layouts."""
    return elementwise(device, Epilogue(Program(), (x.broadcast(y.shape),)), y)


def reduce(
    device: Device, kind: str, formula: Epilogue, shape: tuple[int, ...], y: View
) -> list[Dispatch]:
    """Reduce a formula of some shape along the axes where `y` has a size of 1."""
    spread = y.broadcast(shape)
    leader = max([*formula.views, spread], key=lambda view: sum(map(bool, view.strides)))
    formula, y = _merged(formula, spread, leader)
    names = [f"i{axis}" for axis in range(len(y.shape))]
    axes = list(zip(names, y.shape, y.strides, strict=True))
    reduced = {name: size for name, size, stride in axes if size > 1 and not stride}
    kept = {name: 1 if name in reduced else size for name, size, _ in axes}
    count = math.prod(reduced.values())
    parts = ceil_div(count, _LONGEST_RUN)
    y = y._replace(shape=tuple(kept.values()))
    whole = lone(y)
    partial = whole if parts == 1 else scratch(*y.shape, parts)

    s, block = Shader(device), Block()
    at = ", ".join(f"r{name}" if name in reduced else name for name in names)
    value = s.evaluate(block, formula.map(lone), f"{at}, 0")
    math_: Any = block
    total = FUNCTIONS[REDUCING_FUNCTIONS[kind]](math_, block.let("total"), value)
    s.write(y=lone(partial))
    s.numbers(count=count, parts=parts, neutral=_NEUTRAL[kind])
    s.numbers(scale=1 / count if kind == "mean" else 1.0)
    body = f"""var total = vec4f(p.neutral);
        for (var term = part; term < p.count; term += p.parts) {{
          {s.unravel("term", {f"r{name}": size for name, size in reduced.items()} or {"none": 1})}
          {block}
          total = {total};
        }}
        y({", ".join(names)}, part, 0, total * p.scale);"""
    # Neighbouring threads read neighbouring elements.
    sizes = {**kept, "part": parts} if names[-1] in reduced else {"part": parts, **kept}
    dispatches = s.each(body, **sizes)
    if parts == 1:
        return dispatches
    rest = Epilogue(Program(), (partial,))
    return dispatches + reduce(device, kind.replace("mean", "sum"), rest, partial.shape, whole)
