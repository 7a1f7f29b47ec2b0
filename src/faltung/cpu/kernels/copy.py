"""Copies between layouts, with zeros around the source: the way into and out of scratch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import Pointer, Type, Value
from faltung.cpu.kernels.addresses import Source, each_pixel, each_row, each_vector
from faltung.cpu.kernels.epilogue import unsigned
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.cpu.views import View


@dataclass(frozen=True)
class Method:
    """How a copy moves vectors.

    `runs`: channels are consecutive on both sides. `to_pixels` and `to_planes`: columns are
    consecutive on one side, and blocks are transposed. `interleave`: a few `planes` go into densely
    packed pixels. `scalars`: anything else.
    """

    name: str
    planes: int = 0

    @staticmethod
    def between(x: View, y: View) -> Method:
        """The best method for two layouts."""
        channels = y.shape[3]
        if channels == 1 and x.strides[2] == y.strides[2] == 1:
            return Method("runs")
        if x.strides[3] == y.strides[3] == 1 and channels > 1:
            return Method("runs")
        if x.strides[2] == y.strides[3] == 1 and channels > 1:
            packed = channels <= 4 and y.strides[2] == channels
            return Method("interleave", channels) if packed else Method("to_pixels")
        if x.strides[3] == y.strides[2] == 1 and channels > 4:
            return Method("to_planes")
        return Method("scalars")


def copy_run(k: Builder, x: Pointer, y: Pointer, count: Value) -> None:
    """Copy consecutive elements."""
    lanes = k.lanes(x.element)
    for start, mask in each_vector(k, Span(k.index(0), count), lanes):
        (y + start).store((x + start).load(lanes, mask), mask)


def _block(k: Builder, element: Type) -> int:
    """The side of a block that is transposed in registers."""
    return min(k.lanes(element), 16)


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square block by swapping ever larger sub-blocks."""
    size, rows, bit = len(rows), list(rows), 1
    while bit < size:
        low = [i - bit + size if i & bit else i for i in range(size)]
        high = [i + size if i & bit else i + bit for i in range(size)]
        for i in range(size):
            if not i & bit:
                a, b = rows[i], rows[i + bit]
                rows[i], rows[i + bit] = a.shuffle(low, b), a.shuffle(high, b)
        bit *= 2
    return rows


def _transpose(
    k: Builder,
    x: Pointer,
    x_stride: Value,
    y: Pointer,
    y_stride: Value,
    rows: Value,
    columns: Value,
) -> None:
    """`y[j * y_stride + i] = x[i * x_stride + j]` for one block of up to a vector each way."""
    lanes = _block(k, x.element)
    for whole in k.cases((rows >= lanes) & (columns >= lanes)):
        masks = [None if whole else k.first_lanes(count, lanes) for count in (columns, rows)]
        lines = [
            [k.index(i) if whole else k.minimum(count - 1, i) for i in range(lanes)]
            for count in (rows, columns)
        ]
        block = _transposed([(x + i * x_stride).load(lanes, masks[0]) for i in lines[0]])
        # Lines past the edge are written onto the last one inside, which then follows.
        for j, line in reversed(list(zip(lines[1], block, strict=True))):
            (y + j * y_stride).store(line, masks[1])


def _interleave(
    k: Builder, x: Pointer, stride: Value, y: Pointer, count: Value, planes: int, present: Value
) -> None:
    """Fill pixels of `planes` channels, of which `x` may hold only the first `present`."""
    lanes = _block(k, x.element)
    sources = [x + k.minimum(present - 1, min(c, planes - 1)) * stride for c in range(4)]
    for start, mask in each_vector(k, Span(k.index(0), count), lanes):
        loaded = [(source + start).load(lanes, mask) for source in sources]
        pairs = [a.shuffle(list(range(2 * lanes)), b) for a, b in (loaded[:2], loaded[2:])]
        for first in range(0, planes * lanes, lanes):
            picks = [i % planes * lanes + i // planes for i in range(first, first + lanes)]
            left = None if mask is None else k.first_lanes((count - start) * planes - first, lanes)
            (y + start * planes + first).store(pairs[0].shuffle(picks, pairs[1]), left)


def _copy_box(k: Builder, box: Region, x: Tensor, y: Tensor, method: Method) -> None:
    lanes, channels = _block(k, x.element), box.channels.size
    # Whole rows that follow one another on both sides are one long row.
    joined = x.strides[1].eq(box.columns.size * x.strides[2])
    joined &= y.strides[1].eq(box.columns.size * y.strides[2])
    pixels = box.columns.size * k.where(joined, box.rows.size, 1)
    last_row = k.where(joined, k.minimum(box.rows.start + 1, box.rows.stop), box.rows.stop)
    rows = box._replace(rows=Span(box.rows.start, last_row))

    def each_line() -> Iterator[tuple[Pointer, Pointer]]:
        for image, row in each_row(k, rows):
            start = (image, row, box.columns.start, box.channels.start)
            yield x.at(*start), y.at(*start)

    if method.name in ("to_pixels", "to_planes"):
        # Few planes at a time, so that the processor can follow each as a stream.
        with k.loop(0, channels, lanes) as c:
            for source, target in each_line():
                with k.loop(0, pixels, lanes) as p:
                    a, b = (
                        at + p * t.strides[2] + c * t.strides[3]
                        for at, t in ((source, x), (target, y))
                    )
                    if method.name == "to_pixels":
                        _transpose(k, a, x.strides[3], b, y.strides[2], channels - c, pixels - p)
                    else:
                        _transpose(k, a, x.strides[2], b, y.strides[3], pixels - p, channels - c)
        return
    for source, target in each_line():
        if method.name == "interleave":
            _interleave(k, source, x.strides[3], target, pixels, method.planes, channels)
        elif method.name == "runs":
            dense = x.strides[2].eq(channels) & y.strides[2].eq(channels)
            run = k.where(dense, pixels, 1)
            with k.loop(0, pixels, run) as p:
                copy_run(k, source + p * x.strides[2], target + p * y.strides[2], run * channels)
        else:
            with k.loop(0, channels) as c, k.loop(0, pixels) as p:
                value = source[p * x.strides[2] + c * x.strides[3]]
                target[p * y.strides[2] + c * y.strides[3]] = value


def copy(k: Builder, region: Region, *, x: Tensor, y: Tensor, method: Method) -> None:
    """`y = x` within the region."""
    _copy_box(k, region, x, y, method)


def copy_with_border(
    k: Builder, region: Region, *, x: Tensor, y: Tensor, method: Method, padding: Tensor
) -> None:
    """`y = x`, and padding where the region lies outside `x`. The rows of `y` are dense."""
    rows, columns = (
        Span(*(k.minimum(k.maximum(edge, span.start), span.stop) for edge in (0, size)))
        for span, size in zip(region[1:3], x.shape[1:3], strict=True)
    )
    lanes = k.lanes(y.element)
    for image, row in each_row(k, region):
        inside = (row >= rows.start) & (row < rows.stop)
        left_stop = k.where(inside, columns.start, columns.stop)
        for gap in Span(region.columns.start, left_stop), Span(columns.stop, region.columns.stop):
            start = y.at(image, row, gap.start, region.channels.start)
            for at, mask in each_vector(
                k, Span(k.index(0), gap.size * region.channels.size), lanes
            ):
                (start + at).store(padding.base.load().splat(lanes), mask)
    _copy_box(k, region._replace(rows=rows, columns=columns), x, y, method)


def copy_unsigned(k: Builder, region: Region, *, x: Tensor, y: Tensor) -> None:
    """`y = unsigned(x)`, from bytes to any integers, with channels innermost."""
    lanes, channels = k.lanes(y.element), region.channels.size
    dense = x.strides[2].eq(channels) & y.strides[2].eq(channels)
    pixels = k.where(dense, region.columns.size, 1)
    for image, row in each_row(k, region):
        with k.loop(*region.columns, pixels) as column:
            source, target = (t.at(image, row, column, region.channels.start) for t in (x, y))
            for at, mask in each_vector(k, Span(k.index(0), pixels * channels), lanes):
                (target + at).store(unsigned((source + at).load(lanes, mask)).to(y.element), mask)


def fill(k: Builder, _region: Region, *, y: Pointer, count: Value, value: Tensor) -> None:
    """Fill whole vectors with `unsigned(value)`."""
    lanes = k.lanes(y.element)
    with k.loop(0, count, lanes) as at:
        (y + at).store(unsigned(value.base.load()).to(y.element).splat(lanes))


def gather_patches(k: Builder, region: Region, *, source: Source, y: Tensor, run: Value) -> None:
    """im2col: the channels of `y` are each output pixel's window, as `[group][tap][run]`."""
    kernel, taps = source.width.kernel, source.height.kernel * source.width.kernel
    with k.loop(region.channels.start // run, (region.channels.stop + run - 1) // run) as number:
        start = k.maximum(number * run, region.channels.start)
        count = k.minimum((number + 1) * run, region.channels.stop) - start
        tap, offset = number % taps, number // taps * run + start % run
        i, j = tap // kernel, tap % kernel
        for image, row, column in each_pixel(k, region):
            pixel = source.pixel(image, source.row(row, i), source.column(column, j))
            copy_run(k, pixel + offset, y.at(image, row, column, start), count)
