"""Direct convolution, of which 1x1 and the product behind im2col are cases."""

from __future__ import annotations

from collections.abc import Callable

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import Pointer, Value
from faltung.cpu.kernels.addresses import PixelTable, Source
from faltung.cpu.kernels.epilogue import Epilogue, pixel_tensors
from faltung.cpu.kernels.fetching import Fetcher
from faltung.cpu.kernels.product import Product
from faltung.cpu.kernels.sparse import convolve_sparse, mostly_zero
from faltung.cpu.kernels.tile import Lookahead, Panel, each_panel, each_tile
from faltung.cpu.linkage import Region, Span, Tensor
from faltung.schedule.records import SKIPPING_DEPTH


def convolve(
    k: Builder,
    channels: Span,
    table: PixelTable,
    product: Product,
    epilogue: Epilogue[Tensor],
    fetch: Callable[[Panel, Value, Span], Pointer],
    count: Value,
    fetcher: Fetcher | None = None,
) -> None:
    """Compute some channels of the `count` pixels in a closed table.

    `fetch(panel, tap, inputs)` gives the packed weights of the block that starts there.
    """
    tile, element = product.tile, product.partial.element
    lanes = k.lanes(element)
    width = tile.width(lanes * (1 if element.is_float else tile.fold))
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
                partial = [product.partial + pixel * (tile.vectors * lanes) for pixel in pixels]
                if product.skips:
                    with k.when((first_tap | start).ne(0)):
                        sums.load(partial)
                with k.loop(*taps, never_empty=True) as tap:
                    rows = [table.inputs(tap, pixel) + offset for pixel in pixels]
                    weights = block + (tap - first_tap) * inputs.size * width
                    sums.add_products(rows, weights, inputs.size, ahead)
                if not product.skips:
                    with k.when((first_tap | start).ne(0)):
                        sums.add_from(partial)
                for finished in k.cases(is_last):
                    if not finished:
                        sums.store(partial)
                        continue
                    outputs = [table.outputs(pixel) for pixel in pixels]
                    sums.finish(panel, epilogue, outputs, ragged=product.ragged)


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

    Channels are innermost in all tensors, and `y` overlaps nothing that is read. `lines` lists
    other memory to fetch meanwhile. To skip zeros, a word for each panel must follow the weights,
    which is zero if they are all finite.
    """
    table = PixelTable(k, product.table, product.capacity, source, pixel_tensors(y, epilogue))
    table.add_region(region)
    width = product.tile.width(k.lanes(packed.element))

    def fetch(panel: Panel, tap: Value, inputs: Span) -> Pointer:
        step = (panel.number * product.taps + tap) * product.run + inputs.start
        return packed.base + step * width

    def fetcher(channels: Span, each: int, rows: int, blocks: Value) -> Fetcher:
        passes = (channels.size + (each - 1)) // each * ((count + (rows - 1)) // rows)
        return Fetcher(k, lines, k.maximum(passes * blocks, 1))

    count, dense = table.close(product.tile.rows), Variable(region.channels.start)
    with k.when(count.eq(0)):
        k.leave()
    if product.skips:
        sweep, panel_stride = product.tile.sweep_panels * width, product.taps * product.run * width
        start, flags = region.channels.start, k.counter()
        swept = Span(start, region.channels.stop - region.channels.size % sweep)
        words = packed.base + (product.group_outputs + (width - 1)) // width * panel_stride
        with k.loop(start // width, swept.stop // width) as panel:
            flags.set(flags.get() + k.where(words[panel].eq(0.0), 0, 1))
        with k.when(flags.get().eq(0) & mostly_zero(k, table, count, product)):
            blocks = product.taps * ((product.run + (SKIPPING_DEPTH - 1)) // SKIPPING_DEPTH)
            with k.subroutine("sparse"):
                first = packed.base + start // width * panel_stride
                ahead = fetcher(swept, sweep, 1, blocks)
                convolve_sparse(k, swept, table, count, product, epilogue, first, ahead)
            dense.set(swept.stop)
    channels, blocks = Span(dense.get(), region.channels.stop), k.index(1)
    for total, each in (product.taps, product.tap_block), (product.run, product.run_block):
        blocks *= (total + each - 1) // each
    ahead = fetcher(channels, width, product.tile.rows, blocks)
    convolve(k, channels, table, product, epilogue, fetch, count, ahead)
