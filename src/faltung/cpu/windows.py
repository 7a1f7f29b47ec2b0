"""Steps for pooling and resampling, on NHWC views."""

from __future__ import annotations

import math

import numpy as np

from faltung.cpu.kernels import windows
from faltung.cpu.kernels.addresses import Source
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.linkage import Span
from faltung.cpu.plan import Stage, Step
from faltung.cpu.pointwise import ITEM_ELEMENTS, UNIT
from faltung.cpu.staging import Staging
from faltung.cpu.views import View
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


def resample(
    primitive: Resample, x: View, y: View, epilogue: Epilogue[View], threads: int
) -> list[Step]:
    """The step that resamples `x`, whose channels are innermost."""
    regions, staging = spread(y.shape, threads, ITEM_ELEMENTS, UNIT), Staging()
    down, across = (
        windows.TapTables._make(
            View.of(np.ascontiguousarray(table, dtype)[None, None])
            for table, dtype in zip(
                taps, (np.int64, np.promote_types(x.dtype, np.float32)), strict=True
            )
        )
        for taps in (primitive.height, primitive.width)
    )
    stage = Stage(
        windows.resample,
        regions,
        x=x,
        y=staging.write(y, regions),
        epilogue=staging.epilogue(epilogue, regions),
        window=windows.Unrolled.of(
            primitive.height.indices.shape[1], primitive.width.indices.shape[1]
        ),
        down=down,
        across=across,
    )
    return [Step(staging.around([stage]), channels_first=True)]
