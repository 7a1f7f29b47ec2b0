"""Kernels that slide a window: the padded input that they share, depthwise layers and pooling."""

from __future__ import annotations

from faltung.cpu.views import View
from faltung.graph.primitives import Pool
from faltung.webgpu.device import Device
from faltung.webgpu.shader import Dispatch, Epilogue, Shader, quads
from faltung.workload import Axis, Workload


def source(s: Shader, x: View, height: Axis, width: Axis) -> None:
    """Define `pixel(image, row, column, group, channel)`, which is zero in the padding.

    `input_row` and `input_column` take an output and a tap. Each field of the axes is a uniform,
    such as `p.down_kernel` or `p.across_output`.
    """
    s.read(x=x)
    for name, function, axis in ("down", "input_row", height), ("across", "input_column", width):
        fields = {**axis._asdict(), "output": axis.output}
        s.numbers(**{f"{name}_{field}": value for field, value in fields.items()})
        s.define(f"""
fn {function}(output: i32, tap: i32) -> i32 {{
  return output * p.{name}_stride + tap * p.{name}_dilation - p.{name}_before;
}}""")
    s.define("""
fn inside(row: i32, column: i32) -> bool {
  return u32(row) < u32(p.down_size) && u32(column) < u32(p.across_size);
}
fn pixel(image: i32, row: i32, column: i32, g: i32, c: i32) -> vec4f {
  if (inside(row, column)) { return x(image, row, column, g, c); }
  return vec4f();
}""")


def each_tap(body: str) -> str:
    """Loop over the taps `i` and `j` of output `row` and `column`, which lie at `h` and `v`."""
    return f"""
for (var i = 0; i < p.down_kernel; i++) {{ for (var j = 0; j < p.across_kernel; j++) {{
  let h = input_row(row, i); let v = input_column(column, j);
  {body}
}} }}"""


def each_output(s: Shader, body: str, y: View) -> list[Dispatch]:
    """Run the body for each `image`, `row`, `column`, `g` and `quad` of channels of `y`."""
    images, rows, columns, groups, channels = y.shape
    return s.each(body, image=images, row=rows, column=columns, g=groups, quad=quads(channels))


def depthwise(
    device: Device, workload: Workload, x: View, w: View, y: View, epilogue: Epilogue
) -> list[Dispatch]:
    """A convolution whose lanes are groups: these are the last axis of images and weights."""
    s = Shader(device)
    source(s, x, workload.height, workload.width)
    s.read(w=w)
    s.result(y, epilogue)
    s.numbers(inputs=workload.group_inputs)
    add = "sum = fma(pixel(image, h, v, c, quad * 4), w(g, i, j, c, quad * 4), sum);"
    body = f"""var sum = vec4f();
        for (var c = 0; c < p.inputs; c++) {{ {each_tap(add)} }}
        store(image, row, column, g, quad * 4, sum);"""
    return each_output(s, body, y)


def pool(device: Device, primitive: Pool, x: View, y: View, epilogue: Epilogue) -> list[Dispatch]:
    """Pool an image of one group."""
    s = Shader(device)
    source(s, x, primitive.height, primitive.width)
    s.result(y, epilogue)
    if primitive.kind == "max":
        s.numbers(lowest=float("-inf"))
        keep = """if (inside(h, v)) {
            let value = x(image, h, v, g, quad * 4);
            best = select(best, value, less(best, value) | is_nan(value));
        }"""
        body = f"var best = vec4f(p.lowest); {each_tap(keep)} let pooled = best;"
    else:
        s.numbers(**dict(zip(("top", "bottom", "left", "right"), primitive.counted, strict=True)))
        add = """sum += pixel(image, h, v, g, quad * 4);
            count += f32(h >= -p.top && h < p.down_size + p.bottom
                && v >= -p.left && v < p.across_size + p.right);"""
        body = f"var sum = vec4f(); var count = 0.0; {each_tap(add)} let pooled = sum / count;"
    return each_output(s, f"{body} store(image, row, column, g, quad * 4, pooled);", y)


def resample(
    device: Device, x: View, y: View, epilogue: Epilogue, **tables: View
) -> list[Dispatch]:
    """Filter an image of one group. The tables `down` and `across` hold (index, weight) pairs."""
    s = Shader(device)
    s.read(x=x, **tables)
    s.result(y, epilogue)
    s.numbers(**{f"{name}_taps": table.shape[1] for name, table in tables.items()})
    body = """var sum = vec4f();
        for (var i = 0; i < p.down_taps; i++) {
          let h = down(row, i, 0);
          var line = vec4f();
          for (var j = 0; j < p.across_taps; j++) {
            let v = across(column, j, 0);
            line += v.y * x(image, i32(h.x), i32(v.x), g, quad * 4);
          }
          sum += h.y * line;
        }
        store(image, row, column, g, quad * 4, sum);"""
    return each_output(s, body, y)
