"""How a convolution runs on a GPU: its algorithm, and the tile of its matrix product."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from faltung.cpu.jit import cache
from faltung.decomposition import Pieces, decompose
from faltung.regions import ceil_div, round_up
from faltung.schedule import Cpu, UnservedError, cost
from faltung.schedule.candidates import winograd_schedule
from faltung.schedule.choice import ERROR_BOUND
from faltung.schedule.records import Transform
from faltung.webgpu.shader import LANES, LONGEST_LOOP
from faltung.workload import Workload

# Winograd's sums start again from zero after this many products, which bounds their error.
WINOGRAD_RUN = 1024
# Enough threads to hide a mid-range GPU's memory latency. This is an estimate.
BUSY_THREADS = 32768
# With fewer channels, or fewer tiles, the transforms' traffic outweighs the products saved.
_LEAST_WINOGRAD_CHANNELS = 32
_LEAST_WINOGRAD_TILES = 16
# Only the transforms are taken from the CPU's Winograd schedule, and no processor affects those.
_ANY_CPU = Cpu(16, 32, 1 << 15, 1 << 20)
_PLAIN = (Transform(1, 1),) * 2


class Tile(NamedTuple):
    """A workgroup of `down` by `across` threads, each with `rows` by `vectors` vectors of sums.

    It takes `depth` terms of the sum at a time through workgroup memory.
    """

    down: int
    across: int
    rows: int
    vectors: int
    depth: int = 16

    @property
    def height(self) -> int:
        """The rows of the workgroup's result."""
        return self.down * self.rows

    @property
    def width(self) -> int:
        """Its columns."""
        return self.across * self.vectors * LANES

    def groups(self, batch: int, rows: int, columns: int) -> int:
        """The workgroups that cover a batch of results."""
        return batch * ceil_div(rows, self.height) * ceil_div(columns, self.width)

    def __str__(self) -> str:
        return f"{self.height}x{self.width} by {self.rows}x{self.vectors * LANES}"


# All stay within 256 threads and 16 KiB of workgroup memory.
TILES = (
    Tile(16, 16, 8, 1),
    Tile(16, 16, 4, 1),
    Tile(16, 16, 8, 2, depth=8),
    Tile(8, 8, 8, 2, depth=8),
    Tile(8, 8, 4, 1),
    Tile(16, 4, 4, 1),
)


def tiles(batch: int, rows: int, columns: int) -> list[Tile]:
    """The tiles for a product, the likeliest first: little padding, few loads and many threads."""

    def estimate(tile: Tile) -> float:
        groups = max(tile.groups(batch, rows, columns), 1)
        loads = 1 / tile.rows + 1 / (LANES * tile.vectors) + 8 / tile.height + 8 / tile.width
        idle: float = max(BUSY_THREADS / (groups * tile.down * tile.across), 1) ** 0.25
        return groups * tile.height * tile.width * (1 + loads) * idle

    return sorted(TILES, key=estimate)


class Schedule(NamedTuple):
    """An algorithm: "depthwise", "im2col" or "winograd". The first has no tile."""

    algorithm: str
    tile: Tile | None = None
    transforms: tuple[Transform, ...] = _PLAIN
    error: float = 0.0  # of Winograd: the estimated largest error over the largest output

    def pieces(self, workload: Workload) -> list[Pieces]:
        """How the kernel is cut, down and across. For im2col each tap is a piece."""
        axes = workload.height, workload.width
        return [decompose(axis, t.r) for axis, t in zip(axes, self.transforms, strict=True)]

    def tile_counts(self, workload: Workload) -> list[int]:
        """Winograd's tiles, down and across. Those of a dilated layer interleave."""
        parts = zip(workload.output_shape[1:3], self.transforms, self.pieces(workload), strict=True)
        return [ceil_div(size, t.m * p.output_step) * p.output_step for size, t, p in parts]

    def product(self, workload: Workload) -> tuple[int, int, int, int]:
        """The number of matrix products, and their rows, columns and depth."""
        batch = workload.groups * math.prod(t.size for t in self.transforms)
        winograd = self.algorithm == "winograd"
        rows = workload.batch * math.prod(self.tile_counts(workload))
        depth = math.prod(p.total for p in self.pieces(workload))
        depth *= round_up(workload.group_inputs, LANES)
        return batch, rows if winograd else workload.pixels, workload.group_outputs, depth

    def __str__(self) -> str:
        transforms = " x ".join(map(str, dict.fromkeys(self.transforms)))
        name = f"winograd {transforms}" if self.algorithm == "winograd" else self.algorithm
        return f"{name}, {self.tile}" if self.tile else name


def _winograd(workload: Workload, m: int) -> Schedule | str:
    found = winograd_schedule(workload, m, LANES, _ANY_CPU, largest=max(6, m + 2))
    if isinstance(found, str):
        return found
    if workload.taps * workload.group_inputs > LANES * LONGEST_LOOP:
        return "its windows are too large for the outlier guard"
    schedule = Schedule("winograd", None, found.transforms)
    depth = min(schedule.product(workload)[3], WINOGRAD_RUN)
    error = cost.relative_error(dataclasses.replace(found, depth=depth), 4)
    return schedule._replace(error=error)


def _algorithms(workload: Workload, algorithm: str) -> list[Schedule]:
    """The schedules that `algorithm` allows, without their tiles and the likeliest first."""
    narrow = workload.groups > 1 and max(workload.group_inputs, workload.group_outputs) <= LANES
    narrow &= workload.taps * workload.group_inputs <= LONGEST_LOOP
    plain = Schedule("depthwise" if narrow and algorithm != "im2col" else "im2col")
    if algorithm in ("direct", "im2col"):
        return [plain]
    named = algorithm.removeprefix("winograd").isdigit()
    offers = [_winograd(workload, m) for m in ([int(algorithm[-1])] if named else [4, 2])]
    served = [s for s in offers if isinstance(s, Schedule) and (named or s.error <= ERROR_BOUND)]

    def products(schedule: Schedule) -> int:
        batch, rows, columns, depth = schedule.product(workload)
        return batch * round_up(rows, 2 * _LEAST_WINOGRAD_TILES) * columns * depth

    served.sort(key=products)
    if algorithm == "auto":
        wide = min(workload.group_inputs, workload.group_outputs) >= _LEAST_WINOGRAD_CHANNELS
        pays = wide and served and 1.5 * products(served[0]) < products(plain)
        return [*served, plain] if pays else [plain, *served]
    if not served:
        reason = offers[0] if isinstance(offers[0], str) else "its error could be too large"
        raise UnservedError(f"algorithm={algorithm!r} cannot serve this convolution: {reason}")
    return served


def candidates(workload: Workload, algorithm: str) -> list[Schedule]:
    """All the schedules that `algorithm` allows. The first is the default."""
    return [
        schedule._replace(tile=tile)
        for schedule in _algorithms(workload, algorithm)
        for tile in (
            [None] if schedule.algorithm == "depthwise" else tiles(*schedule.product(workload)[:3])
        )
    ]


def _key(adapter: Mapping[str, Any], workload: Workload, algorithm: str) -> str:
    return f"webgpu schedule {sorted(adapter.items())} {workload} {algorithm}"


def remember(
    adapter: Mapping[str, Any], workload: Workload, algorithm: str, schedule: Schedule
) -> None:
    """Store the schedule that a tuner found quickest."""
    cache.write(_key(adapter, workload, algorithm), str(schedule).encode())


def choose(adapter: Mapping[str, Any], workload: Workload, algorithm: str) -> Schedule:
    """The schedule that was tuned for this adapter, or else the default."""
    offers = candidates(workload, algorithm)
    tuned = cache.read(_key(adapter, workload, algorithm))
    return next((offer for offer in offers if str(offer).encode() == tuned), offers[0])
