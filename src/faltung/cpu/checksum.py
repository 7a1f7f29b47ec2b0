"""Checksums of many buffers in one native call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from faltung.cpu import memory
from faltung.cpu.kernels.checksum import STATES, checksum
from faltung.cpu.plan import Plan, Stage, Step, View
from faltung.regions import Regions, split

_WORD = np.dtype(np.uint32)
# Some ten microseconds of reading, for 256 bytes of checksum.
_BLOCK_WORDS = 2**16
_ITEMS_PER_THREAD = 16


class Checksum:
    """For buffers of these sizes, which are multiples of four bytes.

    A change of one word always changes the result. Other changes that were not made to deceive it
    go unnoticed at most about once in 2**32.
    """

    def __init__(self, sizes_bytes: Sequence[int], threads: int) -> None:
        blocks = [
            (buffer, start * _WORD.itemsize, min(_BLOCK_WORDS, size // _WORD.itemsize - start))
            for buffer, size in enumerate(sizes_bytes)
            for start in range(0, size // _WORD.itemsize, _BLOCK_WORDS)
        ]
        table = np.array(blocks, np.int64).reshape(1, 1, -1, 3)
        self._buffers, self._blocks = table[0, 0, :, 0], table[..., 1:].copy()
        self._shape = 1, 1, len(blocks), STATES
        one = [(0, 1)]
        regions = Regions(one, one, split(len(blocks), _ITEMS_PER_THREAD * threads), one)
        y = View.of(np.empty(self._shape, _WORD), 1)
        stage = Stage(checksum, regions, blocks=View.of(self._blocks, 0), y=y)
        self._plan = Plan([Step([stage])], threads)

    def __call__(self, addresses: Sequence[int]) -> bytes:
        """The checksum of the buffers at these addresses."""
        blocks, states = self._blocks.copy(), np.empty(self._shape, _WORD)
        blocks[..., 0] += np.array(addresses, np.int64)[self._buffers]
        self._plan.run(memory.address(blocks), memory.address(states))
        return states.tobytes()
