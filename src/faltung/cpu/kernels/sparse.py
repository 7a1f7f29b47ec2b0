"""Direct convolution that skips the inputs that are zero, as half of them are after a ReLU.

One pixel at a time runs against several panels, whose weights for 64 inputs stay in the first
cache, and visits the set bits of a mask of its non-zero inputs. A skipped product would add zero
to a sum that is formed in the same order as the dense kernel's, so the two give the same bits as
long as the weights are finite, and each work item may choose by looking at a few of its pixels.
"""

from __future__ import annotations

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import BYTE, INDEX, Pointer, Type, Value
from faltung.cpu.kernels.addresses import PixelTable
from faltung.cpu.kernels.epilogue import Epilogue, Finisher
from faltung.cpu.kernels.fetching import Fetcher
from faltung.cpu.kernels.product import Product
from faltung.cpu.linkage import Span, Tensor
from faltung.cpu.views import CACHE_LINE_BYTES
from faltung.schedule.records import SKIPPING_DEPTH

_SAMPLES = 8
# Skipping wins from about a third of zeros (Zen 5).
_MOST_NONZERO = 0.64


def _nonzero(inputs: Pointer) -> Value:
    """A bit for each of the next 64 inputs that is not zero."""
    return inputs.load(SKIPPING_DEPTH).ne(0.0).bitcast(Type("u", SKIPPING_DEPTH)).to(INDEX)


def mostly_zero(k: Builder, table: PixelTable, count: Value, product: Product) -> Value:
    """Whether a sample of the inputs has enough zeros."""
    found = k.counter()
    with k.loop(0, _SAMPLES) as sample:
        pixel = count * (2 * sample + 1) // (2 * _SAMPLES)
        start = (product.run - SKIPPING_DEPTH) * sample // (_SAMPLES - 1)
        inputs = table.inputs(sample * 5 % product.taps, pixel) + start
        found.set(found.get() + _nonzero(inputs).count_ones())
    return found.get() <= int(_MOST_NONZERO * _SAMPLES * SKIPPING_DEPTH)


def convolve_sparse(
    k: Builder,
    channels: Span,
    table: PixelTable,
    count: Value,
    product: Product,
    epilogue: Epilogue[Tensor],
    packed: Pointer,
    fetcher: Fetcher,
) -> None:
    """Compute whole sweeps of a layer without groups, whose first panel is at `packed`."""
    tile, element = product.tile, packed.element
    lanes, width, panels = k.lanes(element), tile.width(k.lanes(element)), tile.sweep_panels
    panel_stride, sweep = product.taps * product.run * width, panels * width
    cells = [(p, v * lanes) for p in range(panels) for v in range(tile.vectors)]
    block_lines = SKIPPING_DEPTH * width * element.bits // 8 // CACHE_LINE_BYTES
    burst = (count + (block_lines - 1)) // count

    with (
        k.loop(*channels, sweep) as channel,
        k.loop(0, product.taps, never_empty=True) as tap,
        k.loop(0, product.run, SKIPPING_DEPTH, never_empty=True) as wanted,
    ):
        # The last block moves back to end with the run, and masks the inputs that are done.
        start = k.minimum(wanted, product.run - SKIPPING_DEPTH)
        fresh = k.index(-1) << (wanted - start)
        is_first = (tap | start).eq(0)
        is_last = (tap + 1).eq(product.taps) & (start + SKIPPING_DEPTH).eq(product.run)
        block = packed + (channel - channels.start) // width * panel_stride
        block += (tap * product.run + start) * width
        following = block + SKIPPING_DEPTH * width
        following += k.where(is_last, (panels - 1) * panel_stride, 0)

        def inputs_of(pixel: Value) -> Pointer:
            return table.inputs(tap, pixel) + start

        # Each mask is made a pixel early, so that its latency does not delay the loop it ends.
        next_mask = Variable(_nonzero(inputs_of(k.index(0))))
        with k.loop(0, count, never_empty=True) as pixel:
            inputs, mask = inputs_of(pixel), Variable(next_mask.get() & fresh)
            next_mask.set(_nonzero(inputs_of(k.minimum(pixel + 1, count - 1))))
            fetcher.burst()
            with k.loop(pixel * burst, k.minimum((pixel + 1) * burst, block_lines)) as line:
                for p in range(panels):
                    ((following + p * panel_stride).cast(BYTE) + line * CACHE_LINE_BYTES).prefetch(
                        level=2
                    )

            partial = product.partial + pixel * sweep
            sums = [Variable(k.constant(0, element.times(lanes))) for _ in cells]
            with k.when(~is_first):
                for total, (p, lane) in zip(sums, cells, strict=True):
                    total.set((partial + (p * width + lane)).load(lanes))
            with k.when(mask.get().ne(0)), k.repeat() as stop_if:
                d = mask.get().trailing_zeros()
                mask.set(mask.get() & (mask.get() - 1))
                x, step = inputs[d].splat(lanes), block + d * width
                for total, (p, lane) in zip(sums, cells, strict=True):
                    w = (step + p * panel_stride + lane).load(lanes)
                    total.set(k.multiply_add(x, w, total.get()))
                stop_if(mask.get().eq(0))

            for finished in k.cases(is_last):
                outputs = table.outputs(pixel) if finished else []
                for total, (p, lane) in zip(sums, cells, strict=True):
                    if finished:
                        Finisher(k, epilogue, channel + (p * width + lane), None).store(
                            total.get(), outputs
                        )
                    else:
                        (partial + (p * width + lane)).store(total.get())
