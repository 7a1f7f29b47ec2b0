"""Takes the windows of an array through a network, one after another."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faltung.tiling.plan import Compute, Output, Tiling
from faltung.workload import ShapeError

Progress = Callable[[int, int], object]


def _memmap(array: Any) -> np.memmap[Any, Any] | None:
    """The mapped file that an array is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _release(array: Any) -> None:
    """Hand a mapped file's pages back to the system, which keeps what was written to them."""
    mapped = _memmap(array)
    # The changes to a copy-on-write mapping exist nowhere else.
    if sys.platform != "win32" and mapped is not None and mapped.mode != "c":
        assert isinstance(mapped.base, mmap.mmap)
        mapped.base.madvise(mmap.MADV_DONTNEED)


def _overlap(a: Any, b: Any) -> bool:
    first, second = _memmap(a), _memmap(b)
    if first is not None and second is not None and first is not second and first.filename:
        (start, stop), (low, high) = ((m.offset, m.offset + m.nbytes) for m in (first, second))
        return first.filename == second.filename and start < high and low < stop
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return bool(np.shares_memory(a, b))
    return a is b or (hasattr(a, "store_path") and a.store_path == getattr(b, "store_path", None))


def _destinations(out: Any, outputs: Sequence[Output], image: Any) -> list[Any]:
    if out is None:
        return [np.empty(output.shape, output.dtype) for output in outputs]
    targets = list(out) if isinstance(out, tuple | list) else [out]
    if not all(hasattr(t, "shape") and hasattr(t, "__setitem__") for t in targets):
        raise TypeError("out must be an array, or a tuple with one for each output")
    if len(targets) != len(outputs):
        raise ValueError(f"out must have an array for each of {len(outputs)} outputs")
    for position, (target, output) in enumerate(zip(targets, outputs, strict=True)):
        if tuple(target.shape) != output.shape:
            raise ShapeError(f"out must have shape {output.shape}, not {tuple(target.shape)}")
        if not np.can_cast(output.dtype, target.dtype, "same_kind"):
            raise TypeError(f"out of type {target.dtype} cannot hold {output.dtype}")
        if any(_overlap(target, other) for other in (image, *targets[:position])):
            raise ValueError("out must not overlap the image or another output")
    return targets


def run_tiled(
    compute: Compute, tiling: Tiling, image: Any, out: Any, progress: Progress | None
) -> list[Any]:
    """Fill an array for each output. `image` and `out` need only a shape, a type and slicing."""
    if hasattr(image, "__dask_graph__"):
        if out is not None or progress is not None:
            raise ValueError("a Dask array gives a lazy result, so it takes no out or progress")
        from faltung.tiling.lazy import lazy_tiled

        return lazy_tiled(compute, tiling, image)
    targets = _destinations(out, tiling.outputs, image)
    for done, place in enumerate(tiling.places(), 1):
        # A copy has the same strides for every window, which a plan depends on.
        window = np.array(image[tiling.window(*place)], order="C")
        _release(image)
        for output, target, y in zip(tiling.outputs, targets, compute(window), strict=True):
            kept, placed = output.part(*place)
            target[placed] = y[kept]
            _release(target)
        if progress:
            progress(done, tiling.count)
    for target in targets:
        if isinstance(target, np.memmap):
            target.flush()
    return targets
