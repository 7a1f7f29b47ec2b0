"""The memory and time of a huge image through a small U-Net, from a mapped file to another."""

from __future__ import annotations

import itertools
import math
import time
import timeit
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from faltung.bench.memory import watched_memory
from faltung.bench.model import Options
from faltung.bench.networks import Shape
from faltung.bench.worker import Worker
from faltung.graph.constants import Constant
from faltung.graph.model import Graph, Node, Port
from faltung.network import Network
from faltung.tiling import plan_tiling

SHAPE = 1, 3, 16000, 16000
TILE = 512
TOLERANCE = 1e-4
_WIDTHS = 16, 32, 64, 128
# The corner that is also run whole. Its far edges are padded, so less of it can be compared.
_CORNER, _MARGIN = 1024, 128
_TIME_LIMIT = 86400


@dataclass(frozen=True)
class TiledRun:
    """The times a pixel are in seconds, and the tiled one counts every window's halo."""

    shape: Shape
    windows: int
    window: tuple[int, int]
    seconds: float
    memory_bytes: int
    """The most that the whole process had resident."""
    tiled_per_pixel: float
    untiled_per_pixel: float
    error: float
    """The largest difference from a whole pass over the corner, over its largest output."""


def small_unet(channels: int, widths: tuple[int, ...] = _WIDTHS) -> Graph:
    """Two padded 3x3 layers a level, max pooling down and transposed convolution up, to one map."""
    nodes: list[Node] = []
    weights: dict[str, Constant] = {}
    random = np.random.default_rng(0)

    def add(op: str, *inputs: str, **attributes: object) -> str:
        name = f"{op.lower()}{len(nodes)}"
        nodes.append(Node(op, name, inputs, (name,), attributes, 17))
        return name

    def weight(terms: int, *shape: int) -> str:
        values = random.standard_normal(shape, np.float32) * np.float32(math.sqrt(2 / terms))
        weights[name := f"w{len(weights)}"] = Constant.of(values)
        return name

    def double(x: str, inputs: int, width: int) -> str:
        for depth in inputs, width:
            x = add("Relu", add("Conv", x, weight(9 * depth, width, depth, 3, 3), pads=(1,) * 4))
        return x

    skips = [double("x", channels, widths[0])]
    for above, width in itertools.pairwise(widths):
        pooled = add("MaxPool", skips[-1], kernel_shape=(2, 2), strides=(2, 2))
        skips.append(double(pooled, above, width))
    x = skips.pop()
    for below, width in itertools.pairwise(reversed(widths)):
        up = add("ConvTranspose", x, weight(below, below, width, 2, 2), strides=(2, 2))
        x = double(add("Concat", skips.pop(), up, axis=1), 2 * width, width)
    y, dtype = add("Conv", x, weight(widths[0], 1, widths[0], 1, 1)), np.dtype(np.float32)
    image = Port("x", dtype, (None, channels, None, None))
    return Graph(tuple(nodes), (image,), (Port(y, dtype, None),), weights)


def measure_tiled(shape: Shape, options: Options) -> TiledRun:
    """Measure in a new process, with both files in its temporary folder."""
    if len(shape) != 4:
        raise ValueError(f"tiled takes a --shape of NxCxHxW, not {shape}")
    with Worker(_TIME_LIMIT) as worker:
        return worker.call(_measure, shape, options)


def _write_noise(path: Path, shape: Shape) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(math.prod(shape[:-1])):
            file.write(random.random(shape[-1], np.float32).data)


def _measure(shape: Shape, options: Options) -> TiledRun:
    graph = small_unet(shape[1])
    network = Network(graph, threads=options.threads, algorithm=options.algorithm)
    tiling = plan_tiling(graph, shape, (TILE, TILE), [graph.outputs[0].name])
    _write_noise(Path("image"), shape)
    image = np.memmap("image", np.float32, "r", shape=shape)
    out = np.memmap("result", np.float32, "w+", shape=tiling.outputs[0].shape)
    with watched_memory() as samples:
        network(np.array(image[tiling.window(0, 0)]))  # Compiling is not timed.
        start = time.perf_counter()
        network.run_tiled(image, TILE, out)
        seconds = time.perf_counter() - start

    corner = np.array(image[..., :_CORNER, :_CORNER])
    kept = ..., *(slice(None if size <= _CORNER else _CORNER - _MARGIN) for size in shape[2:])
    whole = network(corner)[kept]
    error = float(np.abs(out[kept] - whole).max() / np.abs(whole).max())
    untiled = float(np.median(timeit.repeat(lambda: network(corner), number=1, repeat=9)))
    times = seconds / (tiling.count * math.prod(tiling.size)), untiled / math.prod(corner.shape[2:])
    return TiledRun(shape, tiling.count, tiling.size, seconds, max(samples), *times, error)
