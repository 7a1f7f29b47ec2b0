import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from faltung.regions import Regions, cut, split, spread
from faltung.workload import Axis

shapes = st.tuples(*[st.integers(0, 12)] * 4)


@given(st.integers(0, 200), st.integers(1, 70), st.integers(1, 17))
def test_split_covers_a_range_with_even_runs_of_whole_units(size, parts, unit):
    ranges = split(size, parts, unit)
    assert [i for span in ranges for i in range(*span)] == list(range(size))
    assert len(ranges) == min(parts, math.ceil(size / unit))
    assert all(start % unit == 0 and start < stop for start, stop in ranges)
    units = [math.ceil((stop - start) / unit) for start, stop in ranges]
    assert max(units, default=0) - min(units, default=0) <= 1


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(0, 5000))
def test_cut_keeps_boxes_within_the_capacity(sizes, capacity):
    box = [math.ceil(size / parts) for size, parts in zip(sizes, cut(sizes, capacity), strict=True)]
    assert math.prod(box) <= max(capacity, 1)


def test_cut_keeps_the_last_axes_whole():
    assert cut((2, 10, 10), 200) == [1, 1, 1]
    assert cut((2, 10, 10), 50) == [2, 2, 1]
    assert cut((2, 10, 10), 5) == [2, 10, 2]


@given(shapes, st.sampled_from([1, 2, 7, 64]), st.integers(1, 3000), st.sampled_from([1, 4, 64]))
def test_spread_covers_a_tensor_once(shape, threads, capacity, unit):
    regions = spread(shape, threads, capacity, unit)
    visits = np.zeros(shape, int)
    for box in itertools.product(*regions):
        visits[tuple(slice(*span) for span in box)] += 1
    assert (visits == 1).all()
    assert math.prod(regions.extent) <= max(capacity, unit)
    assert all(start % unit == 0 for start, _ in regions.channels)


@pytest.mark.parametrize("threads", [2, 7, 64])
def test_spread_gives_each_thread_as_many_boxes(threads):
    assert spread((1, 448, 10, 10), threads, 15000, 1).items % threads == 0


def test_sizes_of_a_grid():
    regions = Regions([(0, 1), (1, 3)], [(0, 4), (4, 7), (7, 8)], [(0, 5)], [(0, 16), (16, 19)])
    assert (regions.items, regions.extent, regions.pixels) == (12, (2, 4, 5, 16), 40)
    assert regions.with_channels(lambda a, b: (2 * a, 2 * b)).channels == [(0, 32), (32, 38)]
    empty = regions._replace(images=[])
    assert (empty.items, empty.pixels) == (0, 0)


@given(
    st.builds(Axis, st.integers(1, 20), *[st.integers(1, 4)] * 3, *[st.integers(-2, 9)] * 2),
    st.integers(1, 9),
)
def test_windows_hold_what_their_outputs_read(axis, parts):
    assume(axis.output > 0)
    outputs = split(axis.output, parts)
    regions = Regions([(0, 1)], outputs, [(0, 3)], [(0, 1)])
    whole, clipped = (regions.windows(axis, Axis(3), clip=clip) for clip in (False, True))
    for span, window, inside in zip(outputs, whole.rows, clipped.rows, strict=True):
        taps = itertools.product(range(*span), range(axis.kernel))
        read = [o * axis.stride + tap * axis.dilation - axis.before for o, tap in taps]
        assert window == (min(read), max(read) + 1)
        assert list(range(*inside)) == [i for i in range(*window) if 0 <= i < axis.size]
        assert 0 <= inside[0] <= inside[1] <= axis.size
