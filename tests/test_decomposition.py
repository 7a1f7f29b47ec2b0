import itertools

import numpy as np
import pytest
from helpers import small_integers
from hypothesis import given
from hypothesis import strategies as st

from faltung.decomposition import Pieces, decompose, longest_piece
from faltung.workload import Axis


def test_each_tap_is_in_one_piece_and_no_piece_is_empty():
    for kernel, stride, dilation, taps in itertools.product(range(1, 14), *[range(1, 7)] * 3):
        pieces = decompose(Axis(99, kernel, stride, dilation), taps)
        firsts = [pieces.first_tap(piece) for piece in range(pieces.total)]
        held = sorted(first + i * pieces.tap_step for first in firsts for i in range(taps))
        assert held[:kernel] == list(range(kernel))
        assert len(set(held)) == len(held)
        assert max(firsts) < kernel
        assert pieces.kernel == held[-1] + 1


@given(st.integers(1, 11), *[st.integers(1, 6)] * 3)
def test_plain_convolutions_of_the_phases_add_up_to_the_whole(kernel, stride, dilation, taps):
    axis = Axis(120, kernel, stride, dilation)
    x, w = small_integers(axis.size), small_integers(kernel, seed=1)
    wanted = [x[o * stride :: dilation][:kernel] @ w for o in range(axis.output)]

    pieces = decompose(axis, taps)
    x, w = np.pad(x, (0, pieces.kernel * dilation)), np.pad(w, (0, pieces.kernel - kernel))
    y = np.zeros(axis.output)
    for phase, piece in itertools.product(range(pieces.output_step), range(pieces.total)):
        first, outputs = pieces.first_tap(piece), y[phase :: pieces.output_step]
        inputs = x[phase * stride + first * dilation :: pieces.input_step]
        outputs += np.correlate(inputs, w[first :: pieces.tap_step][:taps])[: len(outputs)]
    np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "longest", "pieces"),
    [
        (3, 1, 1, 3, Pieces(1, 3, 1, 1, 1)),
        (3, 1, 12, 3, Pieces(1, 3, 1, 12, 12)),
        (7, 2, 1, 4, Pieces(2, 4, 2, 1, 2)),
        (3, 2, 2, 3, Pieces(1, 3, 1, 1, 2)),
        (2, 4, 1, 1, Pieces(2, 1, 4, 1, 4)),
    ],
)
def test_the_longest_pieces_of_common_layers(kernel, stride, dilation, longest, pieces):
    axis = Axis(99, kernel, stride, dilation)
    assert longest_piece(axis) == longest
    assert decompose(axis, longest) == pieces
