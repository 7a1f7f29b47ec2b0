"""Finds the neighbouring units that the CPU runs in one step (see `cpu.bands`)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from faltung.cpu import bands
from faltung.cpu.convolution import Convolution
from faltung.graph.fusion import Unit
from faltung.graph.primitives import Pool
from faltung.graph.trace import Tensor


class Chain(NamedTuple):
    """Units of which each reads the one before.

    They run by bands, or else the second takes each item of the first. Only then can the first
    one's output be `shared` with other readers.
    """

    units: list[Unit]
    by_bands: bool = False
    shared: bool = False


def find_chains(
    units: Sequence[Unit],
    convolutions: Mapping[Unit, Convolution],
    stored: Container[Tensor],
    threads: int,
) -> list[Chain]:
    """All units in chains, in an order in which they can run. `stored` tensors must be written."""
    readers: defaultdict[Tensor, list[Unit]] = defaultdict(list)
    for unit in units:
        for tensor in unit.inputs + unit.operands:
            readers[tensor].append(unit)

    def follower(unit: Unit) -> Unit | None:
        """The only reader of a convolution's output, if that is its image."""
        reader, *others = readers[unit.output] or [unit]
        private = unit in convolutions and not others and unit.output not in stored
        return reader if private and reader.inputs[:1] == (unit.output,) else None

    def tiled_pooling(unit: Unit) -> Unit | None:
        for reader in readers[unit.output]:
            pool = reader.primitive
            if isinstance(pool, Pool) and bands.tiles_exactly(pool.height, pool.width):
                return reader if all(tensor.constant for tensor in reader.operands) else None
        return None

    def extends(chain: list[Unit], reader: Unit) -> bool:
        producer, consumer = convolutions[chain[-1]], convolutions.get(reader)
        if isinstance(reader.primitive, Pool):
            return len(chain) == 1 and bands.pays(producer, reader.primitive.height, threads)
        if consumer is None or consumer.algorithm.period != (1, 1) or len(chain) == 3:
            return False
        # Only beside a depthwise layer is there so little arithmetic that traffic matters. And
        # only the second layer may have a window, or the rows that are made twice would multiply.
        kinds = {kernels.choice.schedule.algorithm for kernels in (producer, consumer)}
        fits = "depthwise" in kinds and (len(chain) == 1 or consumer.workload.taps == 1)
        return fits and bands.pays(producer, consumer.workload.height, threads)

    # A chain takes the turn of its last unit, by when all that it reads is there. A pooling reads
    # nothing else, so it can move up to its producer, whose other readers may come before it.
    turns = {unit: Chain([unit]) for unit in units}
    for unit in filter(convolutions.__contains__, units):
        if unit not in turns or turns[unit].units != [unit] or 0 in unit.output.shape:
            continue
        if pool := tiled_pooling(unit):
            del turns[pool]
            turns[unit] = Chain([unit, pool], shared=follower(unit) is None)
            continue
        chain = [unit]
        while (reader := follower(chain[-1])) and extends(chain, reader):
            chain.append(reader)
        by_bands = len(chain) > 1
        if not by_bands and reader in convolutions:
            assert reader is not None
            if bands.can_follow(convolutions[unit], convolutions[reader], threads):
                chain.append(reader)
        for member in chain[:-1]:
            del turns[member]
        turns[chain[-1]] = Chain(chain, by_bands)
    return list(turns.values())
