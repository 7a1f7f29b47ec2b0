"""The Winograd generator: exact identities, program lengths and the error model."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from faltung.winograd import Program, algorithm, default_points, error_growth, transforms

TILES = [(m, r) for m in range(1, 11) for r in range(1, 12 - m)] + [(10, 3), (7, 7)]
FRACTIONS = st.fractions(-4, 4, max_denominator=4)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def multiply_add(c, x, y):
    return c * x + y


def matrix_of(program):
    return np.array(program.exact(np.eye(program.inputs, dtype=object)))


def assert_correlates(AT, G, BT, m, r):
    """Both sides are bilinear, so agreeing on all unit vectors proves the identity."""
    size = m + r - 1
    assert (AT.shape, G.shape, BT.shape) == ((m, size), (size, r), (size, size))
    for tap in range(r):
        assert_array_equal((AT * G[:, tap]) @ BT, np.eye(m, size, tap, dtype=int))


def assert_tile_is_exact(m, r, points=None):
    matrices = transforms(m, r, points)
    assert all(type(x) is Fraction for matrix in matrices for x in matrix.flat)
    assert_correlates(*matrices, m, r)
    tile = algorithm(m, r, points)
    assert_correlates(*map(matrix_of, (tile.output, tile.weight, tile.input)), m, r)


@pytest.mark.parametrize(("m", "r"), TILES)
def test_default_tiles_are_exact(m, r):
    assert_tile_is_exact(m, r)


@SEEDED
@given(st.integers(1, 5), st.integers(1, 4), st.data())
def test_any_distinct_points_are_exact(m, r, data):
    count = m + r - 2
    points = data.draw(st.lists(FRACTIONS, min_size=count, max_size=count, unique=True))
    assert_tile_is_exact(m, r, points)


@SEEDED
@given(st.integers(1, 6), st.data())
def test_a_program_equals_its_matrix(columns, data):
    entry = st.sampled_from([0, 1, -1, 2, -2]).map(Fraction)
    row = st.lists(entry, min_size=columns, max_size=columns)
    matrix = data.draw(st.lists(row, min_size=1, max_size=6))
    assert matrix_of(Program.from_matrix(matrix)).tolist() == matrix


def test_points_may_be_any_kind_of_number():
    expected = algorithm(4, 3, [Fraction(n, 30) for n in (0, 30, 20, 3, -15)])
    assert algorithm(np.int64(4), 3, (0, np.int8(1), "2/3", 0.1, np.float32(-0.5))) is expected
    assert_tile_is_exact(4, 3, np.array([0, 100, -100, 127, -128], np.int8))


def test_changing_a_returned_matrix_does_no_harm():
    for matrix in transforms(2, 3):
        matrix[:] = 7
    assert_correlates(*transforms(2, 3), 2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 3), ValueError, "m must be at least 1"),
        ((2, -1), ValueError, "r must be at least 1"),
        ((2.0, 3), TypeError, "m must be an integer"),
        ((2, True), TypeError, "r must be an integer"),
        ((2, 3, [0, 1]), ValueError, "3 points"),
        ((2, 3, []), ValueError, "3 points"),
        ((2, 3, [0, 0.5, "1/2"]), ValueError, "distinct"),
        ((2, 3, [0, 1, np.inf]), ValueError, "finite"),
        ((2, 3, [0, 1, np.nan]), ValueError, "finite"),
        ((2, 3, [0, 1, "1/0"]), ValueError, "finite"),
        ((2, 3, [0, 1, "two"]), ValueError, "finite"),
        ((2, 3, [0, 1, 1j]), TypeError, "real number"),
        ((2, 3, "012"), TypeError, "sequence"),
        ((2, 3, 3), TypeError, "sequence"),
    ],
)
@pytest.mark.parametrize("function", [transforms, algorithm, error_growth])
def test_bad_arguments_are_refused(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="takes 4 values, but got 3"):
        algorithm(2, 3).input([1.0, 2.0, 3.0], multiply_add)
    with pytest.raises(ValueError, match="at least 1"):
        default_points(0)


def test_one_tap_needs_no_arithmetic():
    tile, values = algorithm(3, 1), [object(), object(), object()]
    assert tile.input(values, multiply_add) == tile.output(values, multiply_add) == values
    assert tile.weight(values[:1], multiply_add) == values[:1] * 3
    assert error_growth(3, 1) == 1.0


def test_one_output_is_a_dot_product():
    tile, values = algorithm(1, 3), ["a", "b", "c"]
    assert tile.input(values, multiply_add) == tile.weight(values, multiply_add) == values
    assert tile.output.operations == 2
    assert error_growth(1, 3) == 1.0


class Recorded:
    """A value with only the operations that programs may use, each of which it logs."""

    def __init__(self, log):
        self.log = log

    def record(self, *operands):
        assert all(isinstance(operand, Recorded) for operand in operands)
        self.log.append(operands)
        return Recorded(self.log)

    __add__ = __sub__ = __neg__ = record

    def __mul__(self, constant):
        return Recorded.multiply_add(constant, self, self)

    @staticmethod
    def multiply_add(constant, x, y):
        assert type(constant) is float
        assert abs(constant) not in (0, 1)
        return x.record(y)


@pytest.mark.parametrize(
    ("m", "r", "budgets"),
    [
        (2, 3, (4, 5, 4)),
        (3, 3, (10, 8, 8)),
        (4, 3, (12, 8, 10)),
        (5, 3, (21, 12, 18)),
        (6, 3, (24, 13, 20)),
        (3, 2, (4, 4, 4)),
        (3, 4, (12, 10, 9)),
        (4, 5, (24, 19, 16)),
    ],
)
def test_programs_are_short(m, r, budgets):
    tile = algorithm(m, r)
    for program, budget in zip((tile.input, tile.weight, tile.output), budgets, strict=True):
        log = []
        program([Recorded(log)] * program.inputs, Recorded.multiply_add)
        assert len(log) == program.operations <= budget


def along_both_axes(program, x):
    return np.stack(program(np.stack(program(x, multiply_add), axis=1), multiply_add))


def run_tiles(tile, data, kernel):
    """2-D tiles, indexed (row, column, channel, sample), with channels summed one by one."""
    products = along_both_axes(tile.input, data) * along_both_axes(tile.weight, kernel)
    return along_both_axes(tile.output, sum(np.moveaxis(products, 2, 0)))


def run_direct(data, kernel):
    r = len(kernel)
    m = len(data) - r + 1
    return sum(
        sum(np.moveaxis(data[i : i + m, j : j + m] * kernel[i, j], 2, 0))
        for i, j in np.ndindex(r, r)
    )


def random_tiles(tile, channels, samples, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, n, channels, samples), dtype) for n in (tile.size, tile.r)]


@pytest.mark.parametrize(("m", "r"), [(2, 3), (4, 3), (5, 3), (6, 3), (4, 2), (2, 7)])
def test_programs_keep_float64_precision(m, r):
    tile = algorithm(m, r)
    data, kernel = random_tiles(tile, 3, 20, np.float64)
    assert_allclose(run_tiles(tile, data, kernel), run_direct(data, kernel), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("m", "r"), [(2, 3), (3, 3), (4, 3), (5, 3), (6, 3), (3, 2), (7, 2), (3, 4), (4, 5)]
)
def test_error_growth_predicts_float32_error(m, r):
    tile = algorithm(m, r)
    data, kernel = random_tiles(tile, 128, 400, np.float32)
    exact = run_direct(data.astype(np.float64), kernel.astype(np.float64))
    worst = (run_tiles(tile, data, kernel) - exact).std(axis=-1).max()
    usual = (run_direct(data, kernel) - exact).std()
    assert worst / usual == pytest.approx(error_growth(m, r) ** 2, rel=0.2)


@pytest.mark.parametrize("m", [3, 4, 5, 7, 8])
def test_default_points_beat_the_usual_ones(m):
    usual = [0, 1, -1, 2, -2, "1/2", "-1/2", 4, -4][: m + 1]
    assert error_growth(m, 3) < 0.7 * error_growth(m, 3, usual)
