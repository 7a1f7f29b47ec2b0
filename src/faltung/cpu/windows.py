"""Steps for pooling, its gradient and resampling, on NHWC views."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from faltung.cpu.kernels import unpooling, windows
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.linkage import Kernel, Span
from faltung.cpu.plan import Stage, Step
from faltung.cpu.pointwise import ITEM_ELEMENTS, UNIT
from faltung.cpu.staging import Staging
from faltung.cpu.views import View
from faltung.graph import adjoints
from faltung.graph.primitives import Pool, Resample
from faltung.regions import Regions, spread


def pool_stages(
    pool: Pool, regions: Regions, x: View, y: View, epilogue: Epilogue[View]
) -> list[Stage]:
    """The stages that pool some regions."""
    height, width, staging = pool.height, pool.width, Staging()
    top, bottom, left, right = pool.counted
    counted = Span._make((-top, height.size + bottom)), Span._make((-left, width.size + right))
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    padding = np.full((1, 1, 1, x.shape[3]), lowest if pool.kind == "max" else 0, x.dtype)
    if not x.channels_last:
        x = staging.read(x, regions.windows(height, width))
    stage = Stage(
        windows.pool,
        regions,
        source=Source._make((x, height, width, View.of(padding))),
        y=staging.write(y, regions),
        epilogue=staging.epilogue(epilogue, regions),
        window=windows.Unrolled.of(height.kernel, width.kernel),
        counted=None if pool.kind == "max" else counted,
    )
    return staging.around([stage])


def pool(primitive: Pool, x: View, y: View, epilogue: Epilogue[View], threads: int) -> list[Step]:
    """The step that pools `x`, which may have any layout."""
    taps = primitive.height.kernel * primitive.width.kernel
    regions = spread(y.shape, threads, max(4 * ITEM_ELEMENTS // taps, UNIT), UNIT)
    return [Step(pool_stages(primitive, regions, x, y, epilogue), channels_first=True)]


def winners(pool: Pool, x: View, y: View, threads: int) -> list[Step]:
    """The step that finds the winners of a max pooling. The channels of `y` are innermost."""
    height, width, staging = pool.height, pool.width, Staging()
    capacity = max(4 * ITEM_ELEMENTS // (height.kernel * width.kernel), UNIT)
    regions = spread(y.shape, threads, capacity, UNIT)
    x = staging.read(x, regions.windows(height, width))
    stage = Stage(
        unpooling.winners,
        regions,
        source=Source._make((x, height, width, x)),  # It reads no padding.
        y=y,
        window=windows.Unrolled.of(height.kernel, width.kernel),
    )
    return [Step(staging.around([stage]), channels_first=True)]


def unpool(
    pool: Pool, dy: View, won: View, y: View, epilogue: Epilogue[View], threads: int
) -> list[Step]:
    """The step that sends `dy` to the taps that `won`. The channels of both are innermost."""
    tables = adjoints.windows_of(pool.height, pool.width.kernel), adjoints.windows_of(pool.width, 1)
    return _gather(unpooling.unpool, tables, y, epilogue, threads, dy=dy, won=won)


def resample(
    primitive: Resample, x: View, y: View, epilogue: Epilogue[View], threads: int
) -> list[Step]:
    """The step that resamples `x`, whose channels are innermost."""
    tables = [(taps.indices, taps.weights) for taps in (primitive.height, primitive.width)]
    return _gather(windows.resample, tables, y, epilogue, threads, x=x)


def _gather(
    kernel: Kernel,
    tables: Sequence[adjoints.Table],
    y: View,
    epilogue: Epilogue[View],
    threads: int,
    **sources: View,
) -> list[Step]:
    """The step of a kernel that reads the pixels which two tables list, down and across."""
    number = np.promote_types(next(iter(sources.values())).dtype, np.float32)
    regions, staging = spread(y.shape, threads, ITEM_ELEMENTS, UNIT), Staging()
    down, across = (
        windows.TapTables._make(
            View.of(np.ascontiguousarray(table, dtype)[None, None])
            for table, dtype in zip(taps, (np.dtype(np.int64), number), strict=True)
        )
        for taps in tables
    )
    stage = Stage(
        kernel,
        regions,
        **sources,
        y=staging.write(y, regions),
        epilogue=staging.epilogue(epilogue, regions),
        window=windows.Unrolled.of(*[indices.shape[1] for indices, _ in tables]),
        down=down,
        across=across,
    )
    return [Step(staging.around([stage]), channels_first=True)]
