"""Any sliding window as a sum of small ones with stride 1 and no dilation.

With `g = gcd(stride, dilation)`, outputs that lie `dilation / g` apart read inputs that lie
`lcm(stride, dilation)` apart, and so do taps that lie `stride / g` apart. A run of such taps, a
*piece*, is therefore a plain convolution between one *phase* of the input and one of the output.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeVar

from faltung.workload import Axis

# An int, or a back end's run-time integer: kernels use these formulas too.
Number = TypeVar("Number", bound=Any)


class Pieces(NamedTuple):
    """How the taps of one axis fall into pieces of `taps` each.

    Piece `p` holds the kernel's taps `first_tap(p) + i * tap_step` for `i < taps`; those past the
    end of the kernel are zero.
    """

    total: int
    taps: int
    tap_step: int
    output_step: int
    input_step: int

    def first_tap(self, piece: Number) -> Number:
        """The first kernel tap of a piece."""
        first: Number = piece // self.tap_step * self.tap_step * self.taps + piece % self.tap_step
        return first

    def full(self, kernel: int) -> int:
        """How many pieces, which are the first ones, need no zeros to fill them."""
        last = (self.taps - 1) * self.tap_step
        return sum(self.first_tap(piece) + last < kernel for piece in range(self.total))

    @property
    def kernel(self) -> int:
        """The length of the kernel with the zeros that fill its pieces."""
        return self.first_tap(self.total - 1) + (self.taps - 1) * self.tap_step + 1


def longest_piece(axis: Axis) -> int:
    """The most taps that one piece of this axis could hold."""
    return -(-axis.kernel // (axis.stride // math.gcd(axis.stride, axis.dilation)))


def decompose(axis: Axis, taps: int) -> Pieces:
    """Cut the kernel of an axis into pieces of `taps` each."""
    common = math.gcd(axis.stride, axis.dilation)
    tap_step, output_step = axis.stride // common, axis.dilation // common
    rounds, rest = divmod(axis.kernel, taps * tap_step)
    count = rounds * tap_step + min(rest, tap_step)
    return Pieces(count, taps, tap_step, output_step, axis.stride * output_step)


class Phase(NamedTuple):
    """The outputs `first + j * stride` of a transposed window, as a plain window over its input.

    That one's taps are the original's `last_tap - i * tap_step`.
    """

    first: int
    outputs: int
    axis: Axis
    last_tap: int
    tap_step: int


def transpose(axis: Axis) -> list[Phase]:
    """The phases that carry values from a window's outputs back to its inputs.

    Those that no tap reaches are left out.
    """
    common = math.gcd(axis.stride, axis.dilation)
    tap_step, dilation = axis.stride // common, axis.dilation // common
    last_taps = {
        (tap * axis.dilation - axis.before) % axis.stride: tap
        for tap in range(max(axis.kernel - tap_step, 0), axis.kernel)
    }
    phases = []
    for first in sorted(first for first in last_taps if first < axis.size):
        outputs, last = len(range(first, axis.size, axis.stride)), last_taps[first]
        taps = last // tap_step + 1
        before = (last * axis.dilation - axis.before - first) // axis.stride
        after = outputs + (taps - 1) * dilation - axis.output - before
        window = Axis(axis.output, taps, 1, dilation, before, after)
        phases.append(Phase(first, outputs, window, last, tap_step))
    return phases
