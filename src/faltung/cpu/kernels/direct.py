"""Direct convolution, of which 1x1 and the product behind im2col are cases."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import Pointer, Value
from faltung.cpu.kernels.addresses import PixelTable, Source
from faltung.cpu.kernels.epilogue import Epilogue, Finisher, channel_mask, pixel_tensors
from faltung.cpu.kernels.fetching import Fetcher
from faltung.cpu.kernels.tile import Lookahead, Panel, each_panel, each_tile
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.schedule.records import Tile


class Product(NamedTuple):
    """The sum over `taps` runs of `run` inputs, cut into blocks whose weights stay in cache.

    A block is `tap_block` whole runs, or `run_block` inputs of one run. `table` and `partial` are
    scratch for the addresses and the unfinished sums of `capacity` pixels. A run is whole
    folds, so it may be longer than the `group_inputs`, with zeros for the weights beyond them.
    """

    tile: Tile
    ragged: bool
    group_inputs: Value
    group_outputs: Value
    taps: Value
    run: Value
    tap_block: Value
    run_block: Value
    capacity: Value
    table: Pointer
    partial: Pointer


def convolve(
    k: Builder,
    channels: Span,
    table: PixelTable,
    product: Product,
    epilogue: Epilogue[Tensor],
    fetch: Callable[[Panel, Value, Span], Pointer],
    lines: Pointer | None = None,
) -> None:
    """Compute some channels of the pixels in a table.

    `fetch(panel, tap, inputs)` gives the packed weights of the block that starts there, and
    `lines` lists other memory to fetch meanwhile.
    """
    tile, element = product.tile, product.partial.element
    lanes, count = k.lanes(element), table.close(tile.rows)
    width = tile.width(lanes * (1 if element.is_float else tile.fold))
    blocks = (channels.size + (width - 1)) // width * ((count + (tile.rows - 1)) // tile.rows)
    for total, each in (product.taps, product.tap_block), (product.run, product.run_block):
        blocks *= (total + each - 1) // each
    fetcher = None if lines is None else Fetcher(k, lines, blocks)
    for panel in each_panel(k, channels, product.group_outputs, width):
        with (
            k.loop(0, product.taps, product.tap_block, never_empty=True) as first_tap,
            k.loop(0, product.run, product.run_block, never_empty=True) as start,
        ):
            taps = Span(first_tap, k.minimum(first_tap + product.tap_block, product.taps))
            inputs = Span(start, k.minimum(start + product.run_block, product.run))
            is_last = taps.stop.eq(product.taps) & inputs.stop.eq(product.run)
            block = fetch(panel, first_tap, inputs)
            ahead = Lookahead.of_block(k, tile, count, block + taps.size * inputs.size * width)
            offset = panel.group * product.group_inputs + start
            for first, sums in each_tile(k, tile, count, element):
                if fetcher is not None:
                    fetcher.burst()
                pixels = [first + r for r in range(sums.rows)]
                with k.loop(*taps, never_empty=True) as tap:
                    rows = [table.inputs(tap, pixel) + offset for pixel in pixels]
                    weights = block + (tap - first_tap) * inputs.size * width
                    sums.add_products(rows, weights, inputs.size, ahead)
                partial = [product.partial + pixel * (tile.vectors * lanes) for pixel in pixels]
                with k.when((first_tap | start).ne(0)):
                    sums.add_from(partial)
                for finished in k.cases(is_last):
                    if not finished:
                        sums.store(partial)
                        continue
                    outputs = [table.outputs(pixel) for pixel in pixels]
                    totals = zip(*map(sums.channels, range(sums.rows)), strict=True)
                    for v, column in enumerate(totals):
                        left = panel.channels - v * lanes
                        mask = channel_mask(k, left, lanes, ragged=product.ragged)
                        finisher = Finisher(k, epilogue, panel.channel + v * lanes, mask)
                        for total, output in zip(column, outputs, strict=True):
                            finisher.store(total, output)


def direct(
    k: Builder,
    region: Region,
    *,
    source: Source,
    packed: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    product: Product,
    lines: Pointer,
) -> None:
    """`y = epilogue(x * w)`, with weights packed as `[panel][tap][input]`.

    Channels are innermost in all tensors, and `y` overlaps nothing that is read.
    """
    table = PixelTable(k, product.table, product.capacity, source, pixel_tensors(y, epilogue))
    table.add_region(region)
    width = product.tile.width(k.lanes(packed.element))

    def fetch(panel: Panel, tap: Value, inputs: Span) -> Pointer:
        step = (panel.number * product.taps + tap) * product.run + inputs.start
        return packed.base + step * width

    with k.when((region.rows.size * region.columns.size) > 0):
        convolve(k, region.channels, table, product, epilogue, fetch, lines)
