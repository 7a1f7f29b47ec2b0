"""Layers from a CSV file of shapes, cut to fit a benchmark, and the families that they form."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass, replace
from pathlib import Path

from faltung.notation import format_workload
from faltung.schedule.candidates import MOST_NARROW_CHANNELS
from faltung.workload import Axis, Workload

# A batch is cut to stay within both, unless one image exceeds them.
MOST_FLOPS = 1.5e9
MOST_BYTES = 32e6
FAMILIES = (
    "1x1",
    "3x3",
    "3x3 small map, batch 1",
    "3x3 small map, batch 16+",
    "3x3 stride 2",
    "5x5 and larger",
    "dilated",
    "1xN and Nx1",
    "grouped",
    "depthwise",
    "first layers",
    "other",
)
_SMALL_MAPS = range(7, 17)
_LAYER = "n", "c", "k", "groups"
_HEIGHT = "h", "r", "stride_h", "dil_h", "pad_top", "pad_bottom"
_WIDTH = "w", "s", "stride_w", "dil_w", "pad_left", "pad_right"


@dataclass(frozen=True)
class Shape:
    """A layer, with the numbers (from 0) and the names of the rows that hold it."""

    workload: Workload
    rows: tuple[int, ...] = ()
    names: tuple[str, ...] = ()


def image_bytes(workload: Workload) -> int:
    """The size of the input and the output in float32."""
    return 4 * (math.prod(workload.input_shape) + math.prod(workload.output_shape))


def family(workload: Workload) -> str:
    """The one of `FAMILIES` that a layer counts in."""
    height, width = workload.height, workload.width
    shorter, longer = sorted((height.kernel, width.kernel))
    square = shorter == longer == 3
    small = square and max(height.size, width.size) in _SMALL_MAPS
    tests = {
        "depthwise": workload.groups > 1 and workload.group_inputs == 1,
        "grouped": workload.groups > 1,
        "first layers": workload.in_channels <= MOST_NARROW_CHANNELS,
        "1x1": longer == 1,
        "dilated": max(height.dilation, width.dilation) > 1,
        "1xN and Nx1": shorter == 1,
        "5x5 and larger": shorter >= 5,
        "3x3 stride 2": square and max(height.stride, width.stride) > 1,
        "3x3 small map, batch 1": small and workload.batch == 1,
        "3x3 small map, batch 16+": small and workload.batch >= 16,
        "3x3": square,
    }
    return next((name for name, holds in tests.items() if holds), "other")


def read_shapes(path: Path, every: int = 1, match: str = "") -> list[Shape]:
    """Each distinct layer among every so many of the rows that `match`.

    The text may be in a row's source, name, notation or family. Raises ValueError for a bad row.
    """
    found = []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        try:
            rows = list(csv.DictReader(file, restval=""))
        except csv.Error as error:
            raise ValueError(f"{path} is not a CSV file: {error}") from None
    for number, row in enumerate(rows):
        try:
            workload = _workload(row)
        except KeyError as error:
            raise ValueError(f"{path} has no column {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number + 2}: {error}") from None
        name = f"{row.get('source', '')} {row.get('name', '')}".strip()
        if any(match in text for text in (name, format_workload(workload), family(workload))):
            found.append((workload, number, name))
    if not found:
        raise ValueError(f"{path} has no layer" + (f" that matches {match!r}" if match else ""))
    shapes: dict[Workload, Shape] = {}
    for workload, number, name in found[::every]:
        known = shapes.get(workload, Shape(workload))
        shapes[workload] = Shape(workload, (*known.rows, number), (*known.names, name))
    return list(shapes.values())


def _workload(row: dict[str, str]) -> Workload:
    batch, inputs, outputs, groups = (int(row[column]) for column in _LAYER)
    height, width = (Axis._make(int(row[column]) for column in axis) for axis in (_HEIGHT, _WIDTH))
    if batch < 1 or min(*height, *width) < 0:
        raise ValueError("the batch must be at least 1, and no number can be negative")
    one = Workload(1, inputs, outputs, groups, height, width)
    fitting = int(min(MOST_FLOPS / one.flops, MOST_BYTES / image_bytes(one)))
    return replace(one, batch=max(min(batch, fitting), 1))
