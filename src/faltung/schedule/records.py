"""How a convolution is computed, as frozen data that emits no code."""

from __future__ import annotations

from dataclasses import dataclass

# Zeros are skipped among this many inputs at a time, a bit for each in a word.
SKIPPING_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Cpu:
    """What schedules know of a processor."""

    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    sums_bytes: bool = False  # one instruction adds four products of bytes to a lane
    sums_words: bool = False  # or two of 16-bit numbers
    general_registers: int = 16


@dataclass(frozen=True, slots=True)
class Tile:
    """The sums that stay in registers: `rows` pixels by `vectors` vectors of output channels.

    With few output channels, each takes `fold` neighbouring lanes, which sum different inputs.
    For integers the fold is within a lane: it holds 2 or 4 factors, and the sum of their products.
    """

    rows: int
    vectors: int
    fold: int = 1

    @property
    def sweep_panels(self) -> int:
        """The panels that one pixel runs against to skip zeros: eight sums cover the latency."""
        return -(-8 // self.vectors)

    def width(self, lanes: int) -> int:
        """The number of output channels."""
        return self.vectors * lanes // self.fold


@dataclass(frozen=True, slots=True)
class Transform:
    """Winograd's F(m, r) along one axis: `m` outputs of a piece of `r` taps."""

    m: int
    r: int

    @property
    def size(self) -> int:
        """The number of inputs, and of products."""
        return self.m + self.r - 1

    def __str__(self) -> str:
        return f"F({self.m},{self.r})"


@dataclass(frozen=True, slots=True)
class Schedule:
    """An algorithm with all that decides its code, its packed weights and its rounding.

    It holds no image size, so it names a size class. `depth` is the number of products that are
    summed in registers before they join the rest. A depthwise tile is `unrolled_rows` rows high
    with the whole window unrolled, or if that is 0, one row high with a loop down the window.
    A planar tile has rows of the image by vectors of columns, with `unrolled_rows` of the kernel.
    """

    algorithm: str
    tile: Tile
    depth: int = 0
    transforms: tuple[Transform, ...] = ()
    unrolled_rows: int = 0
    skips: bool = False

    @property
    def asked_as(self) -> str:
        """The caller's name for the algorithm, which is "direct" for its special kernels too."""
        return "direct" if self.algorithm in ("depthwise", "planar") else self.algorithm

    def __str__(self) -> str:
        transforms = " x ".join(map(str, dict.fromkeys(self.transforms)))
        return f"{self.algorithm} {transforms or 'skipping zeros' * self.skips}".strip()
