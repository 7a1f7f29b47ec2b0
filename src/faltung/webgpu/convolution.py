"""Convolution, its transpose and its weight gradient as dispatches.

Images have the axes (image, row, column, group, channel), and weights (group, output, row, column,
input). Layout is only strides.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

from faltung.cpu.views import View
from faltung.decomposition import Phase, transpose
from faltung.regions import round_up, split
from faltung.webgpu import pointwise, windows
from faltung.webgpu.device import Device
from faltung.webgpu.product import Product, multiply
from faltung.webgpu.schedules import Schedule, tiles
from faltung.webgpu.shader import (
    LANES,
    Dispatch,
    Epilogue,
    Shader,
    TooLargeError,
    lone,
    pages,
    slicer,
)
from faltung.webgpu.winograd import Transforms
from faltung.workload import Workload

# Sums over pixels are long and often of one sign, so they start again sooner than others.
_GRADIENT_RUN = 256

Change = Callable[[View], View]

_PATCH = """
fn output_at(z: i32, m: i32) -> vec4i {
  let line = m / p.columns_out;
  return vec4i(line / p.rows_out, line % p.rows_out, m % p.columns_out, z);
}
fn tap_at(k: i32) -> vec3i {
  let tap = u32(k) / u32(p.tap_length);
  let i = tap / u32(p.kernel_width);
  return vec3i(i32(i), i32(tap) - i32(i) * p.kernel_width, k - i32(tap) * p.tap_length);
}"""


def _patches(s: Shader, workload: Workload, x: View | None) -> None:
    """Define the pixel of a row of the im2col matrix, the tap of a column, and with `x`, data."""
    s.numbers(rows_out=workload.height.output, columns_out=workload.width.output)
    s.numbers(tap_length=round_up(workload.group_inputs, LANES), kernel_width=workload.width.kernel)
    s.define(_PATCH)
    if x is not None:
        windows.source(s, x, workload.height, workload.width)
        s.define("""
fn gather(at: vec4i, k: i32) -> vec4f {
  let tap = tap_at(k);
  return pixel(at.x, input_row(at.y, tap.x), input_column(at.z, tap.y), at.w, tap.z);
}""")


def _groups_last(image: View) -> View:
    return image.transposed(0, 1, 2, 4, 3)


class Convolution:
    """A workload under a schedule."""

    def __init__(self, device: Device, workload: Workload, schedule: Schedule) -> None:
        self._device, self._workload, self.schedule = device, workload, schedule
        self._transforms = Transforms(device, workload, schedule)
        self.packed_shape: tuple[int, ...] = self._transforms.packed_shape
        if schedule.algorithm == "depthwise":
            self.packed_shape = workload.group_outputs, *workload.weight_shape[1:], workload.groups
        self.packing = schedule.algorithm, schedule.transforms, *schedule.pieces(workload)

    def pack(self, w: View, packed: View) -> list[Dispatch]:
        """Fill a dense tensor of `packed_shape`."""
        if self.schedule.algorithm == "depthwise":
            return pointwise.copy(self._device, w.transposed(1, 2, 3, 4, 0), packed)
        return self._transforms.pack(w, packed)

    def steps(self, x: View, w: View, packed: View, y: View, end: Epilogue) -> list[Dispatch]:
        """Compute `y`, by halves if its tensors need too many bindings."""
        device, workload = self._device, self._workload
        try:
            return self._whole(x, w, packed, y, end)
        except TooLargeError:
            if y.shape[:2] == (1, 1) or all(len(pages(view, device)) == 1 for view in (x, y)):
                raise
        dispatches = []
        for half, inputs, outputs in _halves(workload):
            kernels = Convolution(device, half, self.schedule)
            dispatches += kernels.steps(inputs(x), w, packed, outputs(y), end.map(outputs))
        return dispatches

    def _whole(self, x: View, w: View, packed: View, y: View, end: Epilogue) -> list[Dispatch]:
        device, workload, schedule = self._device, self._workload, self.schedule
        if schedule.tile is None:
            x, y, end = _groups_last(x), _groups_last(y), end.map(_groups_last)
            return windows.depthwise(device, workload, x, packed, y, end)
        if schedule.algorithm == "winograd":
            return self._transforms.convolve(x, w, packed, y, end)

        def factors(s: Shader) -> None:
            _patches(s, workload, x)
            s.read(w=packed)
            s.define("""
fn locate(z: i32, m: i32) -> vec4i { return output_at(z, m); }
fn left(at: vec4i, k: i32) -> vec4f { return gather(at, k); }
fn right(z: i32, k: i32, n: i32) -> vec4f { return w(0, z, k, n); }""")

        def result(s: Shader) -> None:
            _patches(s, workload, None)
            s.result(y, end)
            s.define("""
fn finish(z: i32, m: i32, n: i32, sum: vec4f) {
  let at = output_at(z, m);
  store(at.x, at.y, at.z, z, n, sum);
}""")

        product = Product(*schedule.product(workload), factors, result, x.strides[4] != 1)
        return multiply(device, product, schedule.tile)


def _halves(workload: Workload) -> Iterator[tuple[Workload, Change, Change]]:
    """Halves of the batch or else of the rows, and what cuts inputs and outputs to each."""
    if workload.batch > 1:
        for start, stop in split(workload.batch, 2):
            images = slicer(0, start, stop)
            yield dataclasses.replace(workload, batch=stop - start), images, images
        return
    axis = workload.height
    for start, stop in split(axis.output, 2):
        low, high = axis.window(start, stop)
        first = min(max(low, 0), axis.size - 1)
        last = max(min(high, axis.size), first + 1)
        rows = axis._replace(size=last - first, before=first - low, after=high - last)
        half = dataclasses.replace(workload, height=rows)
        yield half, slicer(1, first, last), slicer(1, start, stop)


def phases(workload: Workload, w: View) -> Iterator[tuple[Workload, View, Change]]:
    """A transposed convolution as forward ones: each with its taps, and what picks its outputs.

    Outputs that no tap reaches are in none.
    """

    def within(down: Phase, across: Phase, view: View) -> View:
        view = view.sliced(1, down.first, down.outputs, workload.height.stride)
        return view.sliced(2, across.first, across.outputs, workload.width.stride)

    sizes = workload.batch, workload.out_channels, workload.in_channels, workload.groups
    for both in itertools.product(transpose(workload.height), transpose(workload.width)):
        taps = w.transposed(0, 4, 2, 3, 1)
        for axis, phase in enumerate(both, 2):
            taps = taps.sliced(axis, phase.last_tap, phase.axis.kernel, -phase.tap_step)
        forward = Workload(*sizes, both[0].axis, both[1].axis)
        yield forward, taps, functools.partial(within, *both)


def weight_gradient(
    device: Device, workload: Workload, x: View, dy: View, dw: View
) -> list[Dispatch]:
    """The transpose of `dy` times the im2col matrix, which is a sum over all pixels."""

    def factors(s: Shader) -> None:
        _patches(s, workload, x)
        s.read(dy=lone(dy))
        s.define("""
fn locate(z: i32, m: i32) -> vec4i { return vec4i(z, m, 0, 0); }
fn slope(at: vec4i, k: i32) -> f32 {
  if (k >= p.depth) { return 0.0; }
  let o = output_at(0, k);
  return dy(o.x, o.y, o.z, at.x, at.y, 0).x;
}
fn left(at: vec4i, k: i32) -> vec4f {
  return vec4f(slope(at, k), slope(at, k + 1), slope(at, k + 2), slope(at, k + 3));
}
fn right(z: i32, k: i32, n: i32) -> vec4f { return gather(output_at(z, k), n); }""")

    def result(s: Shader) -> None:
        _patches(s, workload, None)
        s.write(dw=dw)
        s.define("""
fn finish(z: i32, m: i32, n: i32, sum: vec4f) {
  let tap = tap_at(n);
  dw(z, m, tap.x, tap.y, tap.z, sum);
}""")

    columns = workload.taps * round_up(workload.group_inputs, LANES)
    sizes = workload.groups, workload.group_outputs, columns
    product = Product(*sizes, workload.pixels, factors, result, dy.strides[4] == 1, _GRADIENT_RUN)
    return multiply(device, product, tiles(*sizes)[0])
