"""Direct convolution of a few input channels, whose sums are too short to pay for a table."""

from __future__ import annotations

from dataclasses import dataclass

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import Pointer, Value
from faltung.cpu.kernels.addresses import each_row
from faltung.cpu.kernels.epilogue import Epilogue, pixel_tensors
from faltung.cpu.kernels.fetching import Fetcher
from faltung.cpu.kernels.tile import Sums, each_panel, sum_type
from faltung.cpu.linkage import Region, Tensor
from faltung.schedule.records import Tile
from faltung.workload import Axis


@dataclass(frozen=True)
class Strip:
    """A tile of neighbours in a row, whose windows start `step` elements apart."""

    tile: Tile
    step: int
    ragged: bool


def narrow(
    k: Builder,
    region: Region,
    *,
    x: Tensor,
    height: Axis,
    run: Value,
    packed: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    strip: Strip,
    lines: Pointer,
) -> None:
    """`y = epilogue(x * w)`, with weights packed as `[panel][row of the kernel][run]`.

    The rows of `x` are dense, hold their padding, and can be read for whole strips.
    """
    tile, columns = strip.tile, region.columns
    width = tile.width(k.lanes(packed.element))
    strips = (columns.size + (tile.rows - 1)) // tile.rows * region.rows.size * region.images.size
    fetcher = Fetcher(
        k, lines, k.maximum(strips * ((region.channels.size + (width - 1)) // width), 1)
    )
    for panel in each_panel(k, region.channels, y.shape[3], width):
        weights = packed.base + panel.number * height.kernel * run * width
        for image, row in each_row(k, region):
            with k.loop(*columns, tile.rows) as first:
                fetcher.burst()
                sums = Sums(k, tile, tile.rows, sum_type(packed.element))
                with k.loop(0, height.kernel, never_empty=True) as i:
                    start = x.at(image, row * height.stride + i) + first * strip.step
                    rows = [start + r * strip.step for r in range(tile.rows)]
                    sums.add_products(rows, weights + i * run * width, run, None)
                # Outputs past the edge are written onto the last one inside, which then follows.
                starts = [
                    (t.at(image, row, first), t.strides[2]) for t in pixel_tensors(y, epilogue)
                ]
                for whole in k.cases(first + tile.rows <= columns.stop):
                    places = [
                        r if whole else k.minimum(columns.stop - first - 1, r)
                        for r in range(tile.rows)
                    ]
                    outputs = [[at + stride * place for at, stride in starts] for place in places]
                    sums.finish(panel, epilogue, outputs, ragged=strip.ragged)
