"""The workgroup-tiled matrix product, which every algorithm with sums over channels feeds."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from faltung.cpu.views import View
from faltung.regions import ceil_div, round_up
from faltung.schedule.candidates import LONGEST_CARRIED_SUM
from faltung.webgpu.device import Device
from faltung.webgpu.schedules import BUSY_THREADS, Tile
from faltung.webgpu.shader import LANES, Dispatch, Epilogue, Shader, quads, scratch

# A sum is shared among workgroups only if each gets at least this many terms.
_SHORTEST_PART = 256


class Product(NamedTuple):
    """`finish(z, m, n, sum over k of left(locate(z, m), k) * right(z, k, n))`.

    `factors` defines the first three in a shader, and `result` the last. `locate` gives a `vec4i`,
    `left` four values of k, and `right` and `finish` take four of n. None is called out of range.
    If `by_rows`, neighbouring threads load neighbouring rows of the left factor. A running sum
    starts again after `run` terms.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    factors: Callable[[Shader], None]
    result: Callable[[Shader], None]
    by_rows: bool = False
    run: int = LONGEST_CARRIED_SUM


def multiply(device: Device, product: Product, tile: Tile) -> list[Dispatch]:
    """The product. A long sum, or one with few results, is cut into parts that are added later."""
    batch, rows, columns, depth = product[:4]
    threads = max(tile.groups(batch, rows, columns), 1) * tile.down * tile.across
    wanted = 1 if device.info["software"] else min(BUSY_THREADS // threads, depth // _SHORTEST_PART)
    parts = max(wanted, ceil_div(depth, LONGEST_CARRIED_SUM), 1)
    length = round_up(ceil_div(depth, parts), tile.depth)

    s = Shader(device)
    product.factors(s)
    s.numbers(rows=rows, columns=columns, depth=depth, length=length)
    if parts == 1:
        product.result(s)
        finish = "finish(z, {}, {}, {});"
    else:
        partial = scratch(parts, batch, rows, round_up(columns, LANES))
        s.write(partial=partial)
        finish = "partial(part, z, {}, {}, {});"
    sizes = {"z": batch, "part": parts, "band": ceil_div(rows, tile.height)}
    head = s.unravel("group", {**sizes, "panel": ceil_div(columns, tile.width)})
    body = _tiled(s, tile, finish, product.by_rows, product.run if length > product.run else 0)
    groups = parts * tile.groups(batch, rows, columns)
    dispatches = s.grouped(f"{head}\n{body}", groups, tile.down * tile.across)
    if parts == 1:
        return dispatches

    s = Shader(device)
    product.result(s)
    s.read(partial=partial)
    s.numbers(parts=parts)
    body = """var sum = vec4f();
        for (var part = 0; part < p.parts; part++) { sum += partial(part, z, m, quad * 4); }
        finish(z, m, quad * 4, sum);"""
    return dispatches + s.each(body, z=batch, m=rows, quad=quads(columns))


def _tiled(s: Shader, tile: Tile, finish: str, by_rows: bool, run: int) -> str:
    """The main loop. The next block is fetched into registers while the present one is used."""
    threads, steps, wide = tile.down * tile.across, tile.depth // LANES, tile.width // LANES
    pitch = tile.height + 1  # The spare vector spreads a pixel's loads over the banks.
    s.define(f"var<workgroup> lefts: array<vec4f, {steps * pitch}>;")
    s.define(f"var<workgroup> rights: array<vec4f, {tile.depth * wide}>;")
    setup, fetch, stage = [], [], []
    for i in range(steps * tile.height // threads):
        slot = f"(thread + {i * threads})"
        row, step = f"thread / {steps} + {i * threads // steps}", f"thread % {steps}"
        if by_rows:
            row, step = f"{slot} % {tile.height}", f"{slot} / {tile.height}"
        # Rows past the end repeat the last, and their sums are dropped.
        setup.append(f"let at{i} = locate(z, min(top + {row}, p.rows - 1)); var a{i} = vec4f();")
        k = f"k + ({step}) * 4"
        fetch.append(f"a{i} = vec4f(); if ({k} < stop) {{ a{i} = left(at{i}, {k}); }}")
        stage.append(f"lefts[({step}) * {pitch} + {row}] = a{i};")
    for i in range(tile.depth * wide // threads):
        k, n = f"k + thread / {wide} + {i * threads // wide}", f"side + thread % {wide} * 4"
        setup.append(f"var b{i} = vec4f();")
        fetch.append(
            f"b{i} = vec4f(); if ({k} < stop && {n} < p.columns) {{ b{i} = right(z, {k}, {n}); }}"
        )
        stage.append(f"rights[thread + {i * threads}] = b{i};")

    cells = list(itertools.product(range(tile.rows), range(tile.vectors)))
    update = [
        f"let w{j}_{v} = rights[(step * 4 + {j}) * {wide} + tx + {v * tile.across}];"
        for j, v in itertools.product(range(LANES), range(tile.vectors))
    ]
    for r in range(tile.rows):
        update.append(f"let x{r} = lefts[step * {pitch} + ty + {r * tile.down}];")
        for j, v in itertools.product(range(LANES), range(tile.vectors)):
            update.append(f"s{r}_{v} = fma(vec4f(x{r}[{j}]), w{j}_{v}, s{r}_{v});")
    carry, store = [], []
    for r, v in cells:
        m, n = f"top + ty + {r * tile.down}", f"side + (tx + {v * tile.across}) * 4"
        setup.append(f"var s{r}_{v} = vec4f();" + f" var t{r}_{v} = vec4f();" * bool(run))
        carry.append(f"t{r}_{v} += s{r}_{v}; s{r}_{v} = vec4f();")
        total = f"s{r}_{v}" + f" + t{r}_{v}" * bool(run)
        store.append(f"if ({m} < p.rows && {n} < p.columns) {{ {finish.format(m, n, total)} }}")
    lines = "\n".join
    return f"""
let tx = thread % {tile.across}; let ty = thread / {tile.across};
let top = band * {tile.height}; let side = panel * {tile.width};
let start = part * p.length; let stop = min(start + p.length, p.depth);
{lines(setup)}
var k = start;
{lines(fetch)}
while (k < stop) {{
{lines(stage)}
workgroupBarrier();
k += {tile.depth};
{lines(fetch)}
{lines(f"{{ let step = {step}; {lines(update)} }}" for step in range(steps))}
{f"if ((k - start) % {run} == 0) {{ {lines(carry)} }}" if run else ""}
workgroupBarrier();
}}
{lines(store)}"""


def matmul(
    a: View, b: View, y: View, epilogue: Epilogue, run: int = LONGEST_CARRIED_SUM
) -> Product:
    """`y[i, j] = epilogue(a[i, j] @ b[i, j])`, for views of four axes with equal first two."""
    batch = "z / p.inner, z % p.inner"

    def factors(s: Shader) -> None:
        s.numbers(inner=y.shape[1])
        s.read(a=a, b=b)
        s.define(f"""
fn locate(z: i32, m: i32) -> vec4i {{ return vec4i({batch}, m, 0); }}
fn left(at: vec4i, k: i32) -> vec4f {{ return a(at.x, at.y, at.z, k); }}
fn right(z: i32, k: i32, n: i32) -> vec4f {{ return b({batch}, k, n); }}""")

    def result(s: Shader) -> None:
        s.numbers(inner=y.shape[1])
        s.result(y, epilogue)
        s.define(f"fn finish(z: i32, m: i32, n: i32, sum: vec4f) {{ store({batch}, m, n, sum); }}")

    sizes = y.shape[0] * y.shape[1], y.shape[2], y.shape[3], a.shape[3]
    return Product(*sizes, factors, result, a.strides[3] != 1, run)
