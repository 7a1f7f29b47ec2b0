"""A kernel that notices changes in memory, at about the speed of reading it."""

from __future__ import annotations

from faltung.cpu.jit.builder import Builder, Variable
from faltung.cpu.jit.values import Value
from faltung.cpu.linkage import Region, Tensor

# Independent 32-bit states: enough vectors of them to hide the latency of a multiplication.
STATES = 64
# Odd, so that a step can be undone and no change of a single word is lost. 2**32 / golden ratio.
_MULTIPLIER = 0x9E3779B1


def checksum(k: Builder, region: Region, *, blocks: Tensor, y: Tensor) -> None:
    """For each of the region's columns, fold a block of 32-bit words into `STATES` words of `y`.

    A column of `blocks` holds the block's address and its number of words.
    """
    lanes = k.lanes(y.element)

    def fold(state: Variable[Value], words: Value) -> None:
        # A product only carries differences upwards, where two changes of sign would cancel.
        mixed = (state.get() ^ words) * _MULTIPLIER
        state.set(mixed ^ (mixed >> 15))

    with k.loop(*region.columns) as column:
        entry = blocks.at(0, 0, column)
        start, count = entry.load_pointer(y.element), entry[1]
        zero = k.constant(0, y.element.times(lanes))
        states = {offset: Variable(zero) for offset in range(0, STATES, lanes)}
        whole = count & -STATES
        with k.loop(0, whole, STATES) as at:
            for offset, state in states.items():
                fold(state, (start + at + offset).load(lanes))
        for offset, state in states.items():
            mask = k.first_lanes(count - whole - offset, lanes)
            fold(state, (start + whole + offset).load(lanes, mask))
            (y.at(0, 0, column) + offset).store(state.get())
