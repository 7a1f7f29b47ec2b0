import numpy as np
import pytest
from helpers import EXACT, TILES, assert_close, expected, normal, stored_as

import faltung as fl

OUTLIERS = [np.nan, np.inf, -np.inf, 1000, -9999, 65535, 1e30, -3.4e38]
# Where the outliers go in a 26 x 26 map, as (channels, rows, columns).
PLACES = {
    "one channel": np.s_[5, 11, 13],
    "one pixel": np.s_[:, 11, 13],
    "a corner": np.s_[:, 0, 25],
    "a column": np.s_[:, :, 6],
    "scattered": np.s_[:, 2::7, 1::5],
    "a region": np.s_[:, 3:, :17],
    "all but a corner": np.s_[:, np.add.outer(np.arange(26), np.arange(26)) > 5],
}


def check_outlier(conv, x, w, place, value, **options):
    """Outputs that do not see the outlier are unharmed, and those that see a NaN are NaN."""
    dirty, marks = x.copy(), np.zeros_like(x)
    dirty[0][place], marks[0][place] = value, 1
    seen = expected(marks, np.ones_like(w), **options) > 0
    y = conv(dirty)
    assert_close(y[~seen], expected(x, w, **options)[~seen], 1e-3)
    if not np.isfinite(value):
        np.testing.assert_array_equal(y[seen], expected(dirty, w, **options)[seen])
    elif abs(value) < 1e35:
        assert_close(y, expected(dirty, w, **options), 1e-3)


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
@pytest.mark.parametrize(
    ("channels", "size", "kernel", "stride"),
    [
        (3, 64, 7, 2),
        (64, 56, 3, 1),
        (512, 24, 3, 1),
        (2048, 18, 3, 1),
        (64, 40, 5, 1),
        (96, 48, 3, 2),
    ],
)
def test_default_error_on_ordinary_data(algorithm, channels, size, kernel, stride):
    x, w = normal(1, channels, size, size), normal(64, channels, kernel, kernel)
    conv = fl.Conv2d(w, stride=stride, padding="same", algorithm=algorithm)
    for image in x, np.maximum(x, 0), x * 50 + 128:
        assert_close(conv(image), expected(image, w, stride=stride, padding="same"))


@pytest.mark.parametrize("algorithm", ["auto", *EXACT, *TILES])
@pytest.mark.parametrize("place", PLACES)
def test_outliers_stay_inside_their_windows(algorithm, place):
    x, w = normal(1, 128, 26, 26), normal(16, 128, 3, 3) / 34
    conv = fl.Conv2d(w, padding=1, algorithm=algorithm)
    for value in OUTLIERS:
        check_outlier(conv, x, w, PLACES[place], value, padding=1)


@pytest.mark.parametrize("algorithm", TILES)
@pytest.mark.parametrize("background", [np.s_[..., :12], np.s_[..., 1::2, :], np.s_[:, 8:]])
def test_outliers_beside_zero_backgrounds(algorithm, background):
    x, w = normal(1, 128, 26, 26), normal(16, 128, 3, 3) / 34
    x[background] = 0
    conv = fl.Conv2d(w, padding=1, algorithm=algorithm)
    for value in OUTLIERS:
        for place in "one channel", "one pixel", "a region":
            check_outlier(conv, x, w, PLACES[place], value, padding=1)


@pytest.mark.parametrize(
    ("inputs", "kernel", "algorithm", "options"),
    [
        (3, 3, "direct", {}),
        (3, 7, "auto", {"stride": 2}),
        (16, 3, "auto", {"groups": 16}),
        (16, 3, "auto", {"groups": 4}),
        (18, 3, "winograd4", {"groups": 2}),
        (16, 5, "winograd4", {}),
        (16, 3, "winograd4", {"stride": 2}),
        (16, 3, "winograd6", {"dilation": 2}),
    ],
)
def test_outliers_in_odd_layers(inputs, kernel, algorithm, options):
    x, w = normal(1, inputs, 26, 26), normal(16, inputs // options.get("groups", 1), kernel, kernel)
    conv = fl.Conv2d(w, padding=2, algorithm=algorithm, **options)
    for value in OUTLIERS:
        for place in np.s_[-1, 11, 13], PLACES["one pixel"], PLACES["a region"]:
            check_outlier(conv, x, w, place, value, padding=2, **options)


@pytest.mark.parametrize("algorithm", ["direct", "winograd4"])
def test_outliers_in_residual_or_bias_touch_only_their_own_outputs(algorithm):
    x, w = normal(1, 16, 13, 13), normal(16, 16, 3, 3)
    bias, residual = normal(16), normal(1, 16, 11, 11)
    bias[3], residual[0, 5, 4, 4], x[0, 0, 12, 12] = np.inf, np.nan, -1e9
    y = fl.conv2d(x, w, bias, residual=residual, algorithm=algorithm)
    np.testing.assert_allclose(y, expected(x, w, bias, residual=residual), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("algorithm", ["auto", "winograd6"])
def test_27_residual_layers_on_pixel_values(algorithm):
    y = np.random.default_rng(0).uniform(0, 255, (1, 64, 30, 30)).astype(np.float32)
    wanted = y
    for layer in range(27):
        w, options = normal(64, 64, 3, 3, seed=layer) / 48, {"padding": 1, "activation": "relu"}
        y = fl.conv2d(y, w, residual=y, algorithm=algorithm, **options)
        wanted = expected(wanted, w, residual=wanted, **options)
    assert_close(y, wanted, 2e-4)


@pytest.mark.parametrize("algorithm", ["direct", "winograd4"])
@pytest.mark.parametrize("threads", [1, 2])
def test_denormals_are_flushed_only_inside_kernels(algorithm, threads):
    x, w = normal(1, 16, 26, 26), normal(16, 16, 3, 3)
    assert not fl.conv2d(x * 1e-21, w * 1e-21, algorithm=algorithm, threads=threads).any()
    w[:, ::2] *= 1e-40
    assert_close(fl.conv2d(x, w, algorithm=algorithm, threads=threads), expected(x, w))
    assert (np.full(1, 1e-40, np.float32) * np.float32(1)).view(np.int32)[0] != 0


@pytest.mark.parametrize(
    ("algorithm", "groups"), [*((a, 1) for a in ("auto", *EXACT, *TILES)), ("auto", 80)]
)
@pytest.mark.parametrize("size", [7, 45])
def test_same_bits_for_any_threads_layout_and_call(algorithm, groups, size):
    x, w = normal(2, 80, size, size), normal(80, 80 // groups, 3, 3)
    x[0, :, 3, 3], x[1, 7, -1, 2] = -9999, np.nan
    options = {"padding": 1, "groups": groups, "algorithm": algorithm}
    first = fl.conv2d(x, w, threads=1, **options).tobytes()
    for threads in 1, 2, 3, 8:
        conv = fl.Conv2d(w, threads=threads, **options)
        conv(normal(1, 80, 30, 9))
        assert conv(x).tobytes() == first
        assert conv(stored_as(x, "NHWC")).tobytes() == first
        assert fl.conv2d(x, w, threads=threads, **options).tobytes() == first


@pytest.mark.parametrize("scale", [1e-30, 1e-24, 1e-19, 1e17, 1e22])
def test_an_outlier_is_contained_where_squares_leave_float32(scale):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((1, 40, 20, 20)) * scale).astype(np.float32)
    w = rng.standard_normal((16, 40, 3, 3)).astype(np.float32)
    x[0, :, 9, 9] = 1e5 * scale
    y = fl.conv2d(x, w, padding=1, algorithm="winograd6")
    expected = fl.conv2d(x.astype(np.float64), w, padding=1, algorithm="direct")
    y[..., 8:11, 8:11] = expected[..., 8:11, 8:11] = 0
    assert np.abs(y - expected).max() <= 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(16, 16, 8), (10, 16, 6), (16, 32, 6)])
def test_narrow_groups_are_transformed_together_and_stay_apart(inputs, outputs, groups):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, inputs * groups, 15, 17)).astype(np.float32)
    w = rng.standard_normal((outputs * groups, inputs, 3, 3)).astype(np.float32)
    x[0, inputs, 7, 7] = x[0, 0, 5, 5] = np.nan
    options = {"padding": 1, "groups": groups}
    expected = fl.conv2d(x.astype(np.float64), w, algorithm="direct", **options)
    y, alone = (fl.conv2d(x, w, algorithm="winograd4", threads=n, **options) for n in (5, 1))
    np.testing.assert_array_equal(y, alone)
    np.testing.assert_allclose(y, expected, rtol=0, atol=3e-5 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 2), (1, (3, 12)), (2, 3), (2, 4)])
def test_dilated_depthwise_patches_interleave_exactly(stride, dilation, layout):
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 5, (2, 40, 47, 65)).astype(np.float32)
    w = rng.integers(-4, 5, (40, 1, 3, 3)).astype(np.float32)
    options = {"stride": stride, "dilation": dilation, "padding": 3, "groups": 40}
    expected = fl.conv2d(x, w, algorithm="im2col", **options)
    order = [0, 1, 2, 3] if layout == "NCHW" else [0, 2, 3, 1]
    for threads in 1, 5:
        y = fl.conv2d(x.transpose(order).copy(), w, layout=layout, threads=threads, **options)
        np.testing.assert_array_equal(y, expected.transpose(order))
