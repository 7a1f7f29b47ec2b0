"""The windows of a Dask array as tasks. Only this module imports Dask."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import operator
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from faltung.graph.constants import Array
from faltung.tiling.plan import Compute, Index, Output, Tiling

_KEPT_NETWORKS = 4
_loading = threading.Lock()
_loaded: dict[str, Compute] = {}


def _network(digest: str, pickled: bytes) -> Compute:
    """Each process loads a network once, and so keeps its plan from one task to the next."""
    with _loading:
        _loaded[digest] = compute = _loaded.pop(digest, None) or pickle.loads(pickled)
        if len(_loaded) > _KEPT_NETWORKS:
            del _loaded[next(iter(_loaded))]
    return compute


def _window(
    digest: str,
    axes: Sequence[int],
    parts: Sequence[tuple[Index, np.dtype[Any]]],
    pickled: bytes,
    rows: Sequence[Sequence[Array]],
) -> list[Array]:
    window = np.concatenate([np.concatenate(row, axes[1]) for row in rows], axes[0])
    results = _network(digest, pickled)(np.ascontiguousarray(window))
    return [y[kept].astype(dtype) for y, (kept, dtype) in zip(results, parts, strict=True)]


def _key(name: str, rank: int, axes: Sequence[int], place: Sequence[int]) -> tuple[Any, ...]:
    blocks = dict(zip(axes, place, strict=True))
    return name, *(blocks.get(axis, 0) for axis in range(rank))


def _chunks(output: Output) -> tuple[tuple[int, ...], ...]:
    cut = {
        axis: tuple(cut.placed.stop - cut.placed.start for cut in cuts)
        for axis, cuts in zip(output.axes, output.cuts, strict=True)
    }
    return tuple(cut.get(axis, (size,)) for axis, size in enumerate(output.shape))


def lazy_tiled(compute: Compute, tiling: Tiling, image: Any) -> list[Any]:
    """A Dask array for each output, with a chunk for each window. The weights are those of now."""
    # Cut at both edges of every window, each piece is wholly inside a window or outside it.
    chunks: list[Any] = [-1] * image.ndim
    spans = []
    for axis, starts, size in zip(tiling.axes, tiling.starts, tiling.size, strict=True):
        edges = sorted({*starts, *(start + size for start in starts)})
        chunks[axis] = tuple(high - low for low, high in itertools.pairwise(edges))
        spans.append([range(bisect.bisect(edges, s) - 1, edges.index(s + size)) for s in starts])
    pieces = image.rechunk(tuple(chunks))

    pickled = pickle.dumps(compute)
    digest = hashlib.sha256(pickled).hexdigest()
    token = tokenize(digest, pieces.name, tiling.starts)
    network, windows = f"faltung-network-{digest}", f"faltung-window-{token}"
    names = [f"faltung-output{position}-{token}" for position in range(len(tiling.outputs))]
    tasks: dict[Any, Any] = {network: pickled}
    for row, column in tiling.places():
        parts = [(output.part(row, column)[0], output.dtype) for output in tiling.outputs]
        keys = [
            [
                _key(pieces.name, image.ndim, tiling.axes, (down, across))
                for across in spans[1][column]
            ]
            for down in spans[0][row]
        ]
        run = functools.partial(_window, digest, tiling.axes, parts)
        tasks[windows, row, column] = run, network, keys
    shared = HighLevelGraph.from_collections(windows, tasks, [pieces])

    arrays = []
    for position, (name, output) in enumerate(zip(names, tiling.outputs, strict=True)):
        pick, rank = operator.itemgetter(position), len(output.shape)
        layer = {_key(name, rank, output.axes, p): (pick, (windows, *p)) for p in tiling.places()}
        graph = HighLevelGraph(
            {**shared.layers, name: layer}, {**shared.dependencies, name: {windows}}
        )
        arrays.append(
            DaskArray(graph, name, _chunks(output), meta=np.empty((0,) * rank, output.dtype))
        )
    return arrays
