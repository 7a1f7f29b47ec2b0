"""The arguments that describe a direct sum, dense or sparse."""

from __future__ import annotations

from typing import NamedTuple

from faltung.cpu.jit.values import Pointer, Value
from faltung.schedule.records import Tile


class Product(NamedTuple):
    """The sum over `taps` runs of `run` inputs, cut into blocks whose weights stay in cache.

    A block is `tap_block` whole runs, or `run_block` inputs of one run. `table` and `partial` are
    scratch for the addresses and the unfinished sums of `capacity` pixels. A run is whole
    folds, so it may be longer than the `group_inputs`, with zeros for the weights beyond them.
    A product that `skips` zeros carries each sum on from block to block, where others add up the
    blocks' sums, which rounds better.
    """

    tile: Tile
    ragged: bool
    skips: bool
    group_inputs: Value
    group_outputs: Value
    taps: Value
    run: Value
    tap_block: Value
    run_block: Value
    capacity: Value
    table: Pointer
    partial: Pointer
