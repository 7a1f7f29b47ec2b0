import itertools

import pytest

from faltung.workload import Axis, ShapeError, Workload


def test_sizes_agree_with_sliding_the_window_by_hand():
    for fields in itertools.product((1, 5, 8), (1, 2, 3), (1, 2, 3), (1, 2), (0, 2), (0, 1)):
        size, kernel, stride, dilation, before, after = fields
        starts = range(-before, size + after, stride)
        windows = [[start + tap * dilation for tap in range(kernel)] for start in starts]
        windows = [taps for taps in windows if taps[-1] < size + after]
        axis = Axis(*fields)
        assert max(axis.output, 0) == len(windows)
        if windows:
            assert axis.window(0, len(windows)) == (windows[0][0], windows[-1][-1] + 1)
            assert axis.padded == any(not 0 <= at < size for taps in windows for at in taps)


@pytest.mark.parametrize(
    ("axis", "before", "after"),
    [
        (Axis(16, 3, dilation=2), 2, 2),
        (Axis(16, 4), 1, 2),
        (Axis(4, 1, stride=2), 0, 0),
        (Axis(224, 7, stride=2), 2, 3),
        (Axis(7, 3, stride=2), 1, 1),
    ],
)
def test_same_padding_puts_the_odd_pixel_last_or_first(axis, before, after):
    assert axis.same() == axis._replace(before=before, after=after)
    assert axis.same(lower=True) == axis._replace(before=after, after=before)


def test_shapes_and_counts():
    workload = Workload(2, 6, 4, 2, Axis(7, 3, 2, 1, 0, 2), Axis(9, 2, 2, 1, 1, 3))
    assert workload.input_shape == (2, 7, 9, 6)
    assert workload.weight_shape == (4, 3, 2, 3)
    assert workload.output_shape == (2, 4, 6, 4)
    assert workload.flops == 2 * (2 * 4 * 6 * 4) * (3 * 2 * 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((1, 4, 4, 0, Axis(3), Axis(3)), "groups"),
        ((-1, 4, 4, 1, Axis(3), Axis(3)), "batch"),
        ((1, 0, 4, 1, Axis(3), Axis(3)), "one input channel"),
        ((1, 4, 3, 2, Axis(3), Axis(3)), "3 output channels into 2"),
        ((1, 4, 4, 1, Axis(3, stride=0), Axis(3)), "height: the stride"),
        ((1, 4, 4, 1, Axis(3), Axis(4, 3, dilation=2)), "width: the kernel spans 5"),
    ],
)
def test_impossible_workloads_are_refused(fields, message):
    with pytest.raises(ShapeError, match=message):
        Workload(*fields)
