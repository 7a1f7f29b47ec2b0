"""Steps for batches of matrix products."""

from __future__ import annotations

from faltung.cpu.convolution.base import describe_cpu, zeros
from faltung.cpu.convolution.direct import product
from faltung.cpu.jit.target import Target
from faltung.cpu.kernels import matmul as kernel
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Stage, Step
from faltung.cpu.staging import Staging
from faltung.cpu.views import Scratch, View
from faltung.regions import Regions, ceil_div, split
from faltung.schedule.candidates import register_tile
from faltung.schedule.partition import Costs, partition
from faltung.workload import Axis

_DEPTH = 128
# Rows that share one packing of the right factor, which costs as much as about 24 of them.
_MOST_ROWS = 512


def matmul(
    a: View, b: View, y: View, epilogue: Epilogue[View], threads: int, target: Target
) -> list[Step]:
    """`y[i, j] = epilogue(a[i, j] @ b[i, j])`, for views of four axes with equal first two."""
    *sizes, outputs = y.shape
    depth, lanes, staging = a.shape[3], target.lanes(a.dtype), Staging()
    tile = register_tile(outputs, lanes, describe_cpu(target))
    width = tile.vectors * lanes
    costs = Costs(4, depth * width * 0.75 / (sizes[0] * sizes[1]), depth * tile.vectors / 2)
    parts, panel_parts = partition(
        tuple(sizes), _MOST_ROWS, ceil_div(outputs, width), costs, threads
    )
    regions = Regions._make([*map(split, sizes, parts), split(outputs, panel_parts, width)])
    a = staging.read(a, regions.with_channels(lambda *_: (0, depth)))
    epilogue = staging.epilogue(epilogue, regions)
    rows, block = regions.extent[2], min(depth, _DEPTH)
    stage = Stage(
        kernel.matmul,
        regions,
        source=Source._make((a, Axis(sizes[1]), Axis(sizes[2]), zeros(0, a.dtype))),
        b=b,
        y=staging.write(y, regions),
        epilogue=epilogue,
        product=product(tile, lanes, outputs, (1, depth), block, rows, a.dtype, epilogue),
        block=Scratch(2 * block * width, a.dtype),
    )
    return [Step(staging.around([stage]))]
