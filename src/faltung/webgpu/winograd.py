"""Winograd as transforms round a batched product, and the guard against outliers.

Images have the axes (image, row, column, group, channel), and weights (group, output, row, column,
input). The pieces of a large or strided kernel are further input channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from faltung.cpu.convolution.winograd import OUTLIER_ERROR
from faltung.cpu.views import View
from faltung.regions import ceil_div, round_up, split
from faltung.webgpu import windows
from faltung.webgpu.device import Device
from faltung.webgpu.product import matmul, multiply
from faltung.webgpu.schedules import WINOGRAD_RUN, Schedule
from faltung.webgpu.shader import FLOAT, LANES, Dispatch, Epilogue, Shader, quads, scratch
from faltung.webgpu.wgsl import Block, Value
from faltung.winograd import Program, algorithm
from faltung.workload import Workload

# One thread sums the squares of this many channels of a pixel.
_ENERGY_CHANNELS = 64


def _transform(
    block: Block, programs: Sequence[Program], element: Callable[[int, int], str]
) -> dict[tuple[int, int], Value]:
    """Apply one program down and one across to a grid of expressions."""
    down, across = programs
    rows = [
        across([block.let(element(i, j)) for j in range(across.inputs)], block.multiply_add)
        for i in range(down.inputs)
    ]
    columns = [down(column, block.multiply_add) for column in zip(*rows, strict=True)]
    return {(i, j): value for j, column in enumerate(columns) for i, value in enumerate(column)}


class Transforms:
    """The dispatches of one workload. With F(1,1), `pack` also serves im2col."""

    def __init__(self, device: Device, workload: Workload, schedule: Schedule) -> None:
        self._device, self._workload, self._schedule = device, workload, schedule
        self._algorithms = [algorithm(t.m, t.r) for t in schedule.transforms]
        self._pieces, self._counts = schedule.pieces(workload), schedule.tile_counts(workload)
        self._positions = math.prod(t.size for t in schedule.transforms)
        depth, outputs = schedule.product(workload)[3], round_up(workload.group_outputs, LANES)
        self.packed_shape = self._positions, workload.groups, depth, outputs

    def _shader(self) -> Shader:
        """One with each axis's `first_tap` of a piece, and `first_output` of a tile."""
        s = Shader(self._device)
        s.numbers(inputs=self._workload.group_inputs, outputs=self._workload.group_outputs)
        for name, pieces, f in zip(("down", "across"), self._pieces, self._algorithms, strict=True):
            s.numbers(**{f"{name}_{field}": value for field, value in pieces._asdict().items()})
            taps, outputs = f"p.{name}_tap_step", f"p.{name}_output_step"
            s.define(f"""
fn {name}_first_tap(n: i32) -> i32 {{ return n / {taps} * {taps} * {f.r} + n % {taps}; }}
fn {name}_first_output(t: i32) -> i32 {{
  return t / {outputs} * {outputs} * {f.m} + t % {outputs};
}}
fn {name}_tile(o: i32) -> i32 {{ return o / ({outputs} * {f.m}) * {outputs} + o % {outputs}; }}""")
        return s

    def _position(self, i: int, j: int) -> int:
        return i * self._algorithms[1].size + j

    def _corner(self, s: Shader, first: int) -> str:
        """Statements that find the `image`, `row` and `column` of the first output of `tile`."""
        s.numbers(first=first)
        sizes = {"image": self._workload.batch, "band": self._counts[0], "strip": self._counts[1]}
        return f"""{s.unravel("p.first + tile", sizes)}
            let row = down_first_output(band); let column = across_first_output(strip);"""

    def pack(self, w: View, packed: View) -> list[Dispatch]:
        """Transform the weights to (position, group, piece and input, output), padded with 0."""
        s, block, workload = self._shader(), Block(), self._workload
        s.read(w=w.transposed(0, 2, 3, 4, 1))
        s.write(packed=packed)
        s.numbers(height=workload.height.kernel, width=workload.width.kernel)
        s.define("""
fn tap(g: i32, i: i32, j: i32, c: i32, o: i32) -> vec4f {
  if (i < p.height && j < p.width && c < p.inputs) { return w(g, i, j, c, o); }
  return vec4f();
}""")
        values = _transform(
            block,
            [f.weight for f in self._algorithms],
            lambda i, j: f"tap(g, h + {i} * p.down_tap_step, v + {j} * p.across_tap_step, c, o)",
        )
        stores = (f"packed({self._position(*at)}, g, k, o, {v});" for at, v in values.items())
        body = f"""let h = down_first_tap(upper); let v = across_first_tap(lower);
            let k = (upper * p.across_total + lower) * p.count_c + c; let o = quad * 4;
            {block} {"".join(stores)}"""
        down, across = (pieces.total for pieces in self._pieces)
        inputs, outputs = round_up(workload.group_inputs, LANES), quads(workload.group_outputs)
        return s.each(body, g=workload.groups, upper=down, lower=across, c=inputs, quad=outputs)

    def convolve(self, x: View, w: View, packed: View, y: View, end: Epilogue) -> list[Dispatch]:
        """All of Winograd, in runs of tiles whose transforms fit a binding."""
        device, tile = self._device, self._schedule.tile
        assert tile is not None
        positions, groups, depth, outputs = self.packed_shape
        total = self._workload.batch * math.prod(self._counts)
        most = device.page_bytes // (positions * groups * max(depth, outputs) * FLOAT.itemsize)
        dispatches = []
        for start, stop in split(total, ceil_div(total, max(most, 1))):
            factors = scratch(positions, groups, stop - start, depth)
            sums = scratch(positions, groups, stop - start, outputs)
            dispatches += self._input(x, factors, start)
            product = matmul(factors, packed, sums, Epilogue(), WINOGRAD_RUN)
            dispatches += multiply(device, product, tile)
            dispatches += self._output(sums, y, end, start)
        return dispatches + self._guard(x, w, y, end)

    def _tile_input(self, i: int, j: int) -> str:
        return f"h + {i} * p.down_input_step, v + {j} * p.across_input_step"

    def _input(self, x: View, factors: View, first: int) -> list[Dispatch]:
        s, block, workload = self._shader(), Block(), self._workload
        windows.source(s, x, workload.height, workload.width)
        s.write(factors=factors)
        values = _transform(
            block,
            [f.input for f in self._algorithms],
            lambda i, j: f"pixel(image, {self._tile_input(i, j)}, g, quad * 4)",
        )
        stores = (f"factors({self._position(*at)}, g, tile, k, {v});" for at, v in values.items())
        body = f"""{self._corner(s, first)}
            let h = input_row(row, down_first_tap(upper));
            let v = input_column(column, across_first_tap(lower));
            let k = ((upper * p.across_total + lower) * p.count_quad + quad) * 4;
            {block} {"".join(stores)}"""
        down, across = (pieces.total for pieces in self._pieces)
        sizes = {"g": workload.groups, "tile": factors.shape[2], "upper": down, "lower": across}
        return s.each(body, **sizes, quad=quads(workload.group_inputs))

    def _output(self, sums: View, y: View, epilogue: Epilogue, first: int) -> list[Dispatch]:
        s, block = self._shader(), Block()
        s.read(sums=sums)
        s.result(y, epilogue)
        s.numbers(height=y.shape[1], width=y.shape[2])
        s.define("""
fn put(image: i32, row: i32, column: i32, g: i32, c: i32, value: vec4f) {
  if (row < p.height && column < p.width) { store(image, row, column, g, c, value); }
}""")
        values = _transform(
            block,
            [f.output for f in self._algorithms],
            lambda i, j: f"sums({self._position(i, j)}, g, tile, quad * 4)",
        )
        stores = (
            f"put(image, row + {i} * p.down_output_step, column + {j} * p.across_output_step, "
            f"g, quad * 4, {value});"
            for (i, j), value in values.items()
        )
        body = f"{self._corner(s, first)} {block} {''.join(stores)}"
        return s.each(body, g=y.shape[3], tile=sums.shape[2], quad=quads(y.shape[4]))

    def _guard(self, x: View, w: View, y: View, epilogue: Epilogue) -> list[Dispatch]:
        """Recompute the outputs whose tile has far more energy than their window, as the CPU does.

        Magnitudes are capped through their bits, so no test here depends on a NaN or an infinity.
        """
        parts = ceil_div(x.shape[4], _ENERGY_CHANNELS)
        energies, verdicts = scratch(*x.shape[:3], x.shape[3] * parts, 1), scratch(*y.shape[:4], 1)
        s = Shader(self._device)
        s.read(x=x)
        s.write(energies=energies)
        s.numbers(inputs=x.shape[4])
        body = """var sum = vec4f();
            for (var c = part * 4; c < p.inputs; c += p.count_part * 4) {
              let bits = min(magnitude_bits(x(image, row, column, g, c)), vec4u(0x59000000u));
              let size = bitcast<vec4f>(bits);  // at most 2^51
              sum += max(size * size, select(vec4f(), vec4f(1e-37), bits != vec4u()));
            }
            energies(image, row, column, g * p.count_part + part, 0, vec4f(dot(sum, vec4f(1))));"""
        sizes = dict(zip(("image", "row", "column", "g"), x.shape, strict=False))
        dispatches = s.each(body, **sizes, part=parts)
        dispatches += self._survey(energies, verdicts, parts)
        return dispatches + self._repair(x, w, verdicts, y, epilogue)

    def _survey(self, energies: View, verdicts: View, parts: int) -> list[Dispatch]:
        """Give each output 0 if it is sound, 1 if its window is all zero, and 2 if spoiled."""
        s, workload = self._shader(), self._workload
        windows.source(s, energies, workload.height, workload.width)
        s.write(verdicts=verdicts)
        usual = self._positions * math.prod(p.total for p in self._pieces) / workload.taps
        s.numbers(
            parts=parts, share=1 / (usual * min(OUTLIER_ERROR / self._schedule.error, 1e3) ** 2)
        )
        grid = itertools.product(*(range(f.size) for f in self._algorithms))
        terms = (f"tile += pixel(image, {self._tile_input(*at)}, part, 0).x;" for at in grid)
        body = f"""var tile = 0.0; var window = 0.0;
            let top = down_first_output(down_tile(row));
            let side = across_first_output(across_tile(column));
            for (var part = g * p.parts; part < (g + 1) * p.parts; part++) {{
              for (var piece = 0; piece < p.down_total * p.across_total; piece++) {{
                let h = input_row(top, down_first_tap(piece / p.across_total));
                let v = input_column(side, across_first_tap(piece % p.across_total));
                {"".join(terms)}
              }}
              {windows.each_tap("window += pixel(image, h, v, part, 0).x;")}
            }}
            var verdict = select(0.0, 2.0, tile * p.share > window || tile > 1e30);
            if (window == 0.0 && tile > 0.0) {{ verdict = 1.0; }}
            verdicts(image, row, column, g, 0, vec4f(verdict));"""
        return windows.each_output(s, body, verdicts)

    def _repair(self, x: View, w: View, verdicts: View, y: View, end: Epilogue) -> list[Dispatch]:
        s, workload = self._shader(), self._workload
        windows.source(s, x, workload.height, workload.width)
        s.read(w=w, verdicts=verdicts)
        s.result(y, end)
        dots = (f"dot(a, w(g, min(quad * 4 + {o}, p.outputs - 1), i, j, c))" for o in range(LANES))
        add = f"""for (var c = 0; c < p.inputs; c += 4) {{
            let a = pixel(image, h, v, g, c);
            sum += vec4f({", ".join(dots)});
        }}"""
        body = f"""let verdict = verdicts(image, row, column, g, 0).x;
            if (verdict == 0.0) {{ return; }}
            var sum = vec4f();
            if (verdict == 2.0) {{ {windows.each_tap(add)} }}
            store(image, row, column, g, quad * 4, sum);"""
        return windows.each_output(s, body, y)
