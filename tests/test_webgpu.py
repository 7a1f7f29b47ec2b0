"""Convolution on WebGPU, held to the CPU's own checks."""

import functools
import pickle

import numpy as np
import pytest
import test_conv_activations as activations
import test_conv_gradients as gradients
import test_conv_sizes as sizes
import test_conv_transposed as transposed
import test_conv_values as values
from helpers import assert_close, assert_right, expected, fact, normal, small_integers, stored_as
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from webgpu_helpers import GPU, devices

import faltung as fl
from faltung.activations import ACTIVATIONS
from faltung.conv.geometry import Geometry
from faltung.webgpu import schedules


@pytest.fixture
def on_gpu(monkeypatch):
    """Make WebGPU the default device, so that a test of the CPU can be called as it is."""
    for name in "conv2d", "Conv2d", "conv_transpose2d", "conv2d_grad_input", "conv2d_grad_weight":
        monkeypatch.setattr(fl, name, functools.partial(getattr(fl, name), **GPU))


RANDOM_LAYERS = [
    *[(sizes, algorithm) for algorithm in ("direct", "im2col", "winograd2", "winograd4")],
    *[(transposed, algorithm) for algorithm in ("direct", "winograd4")],
    (gradients, "direct"),
]


@pytest.mark.parametrize(("tests", "algorithm"), RANDOM_LAYERS)
@settings(max_examples=4, phases=[Phase.generate])
@given(data=st.data())
def test_random_layers(tests, algorithm, data):
    tests.check_a_random_layer(data, algorithm, **GPU)


@pytest.mark.slow
@pytest.mark.parametrize(("tests", "algorithm"), [*RANDOM_LAYERS, (sizes, "winograd6")])
@settings(max_examples=40, phases=[Phase.generate])
@given(data=st.data())
def test_many_random_layers(tests, algorithm, data):
    tests.check_a_random_layer(data, algorithm, **GPU)


SHARED = [
    (values.test_default_error_on_ordinary_data, "winograd", 2048, 8, 3, 1),
    (values.test_default_error_on_ordinary_data, "auto", 64, 24, 3, 1),
    (values.test_outliers_stay_inside_their_windows, "winograd4", "one channel"),
    (values.test_outliers_stay_inside_their_windows, "winograd4", "a region"),
    (values.test_outliers_stay_inside_their_windows, "winograd2", "scattered"),
    (values.test_outliers_in_odd_layers, 3, 3, "direct", {}),
    (values.test_outliers_in_odd_layers, 16, 3, "auto", {"groups": 16}),
    (values.test_outliers_in_odd_layers, 16, 3, "winograd4", {"dilation": 2}),
    (values.test_outliers_in_odd_layers, 16, 5, "winograd4", {}),
    (values.test_outliers_in_residual_or_bias_touch_only_their_own_outputs, "winograd4"),
    (activations.test_alpha_is_a_scalar_or_per_channel, "direct", 19, normal(19)),
    (sizes.test_the_largest_strides_and_dilations, "auto", 1, {"stride": 2**31 - 1}),
    (
        sizes.test_the_largest_strides_and_dilations,
        "auto",
        4,
        {"dilation": 10**9, "padding": 10**9},
    ),
    (sizes.test_an_empty_batch_gives_an_empty_result, "auto"),
    (transposed.test_layouts_and_the_whole_epilogue, 1),
    (gradients.test_an_empty_batch_gives_no_images_and_zero_weights, "auto"),
    (gradients.test_any_strides_in_and_out, gradients.VIEWS["reversed"], 1, "direct"),
    (gradients.test_out_may_be_an_input,),
    (gradients.test_long_sums_keep_the_bound, (1, 4, 300, 300), 1, "constant"),
]


@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("case", SHARED, ids=[case[0].__name__[5:] for case in SHARED])
def test_as_on_the_cpu(case):
    case[0](*case[1:])


def test_outliers_beside_zeros():
    x, w = normal(1, 128, 26, 26), normal(16, 128, 3, 3) / 34
    x[..., :12] = 0
    conv = fl.Conv2d(w, padding=1, algorithm="winograd4", **GPU)
    for value in np.nan, -9999:
        values.check_outlier(conv, x, w, values.PLACES["one pixel"], value, padding=1)
    assert not conv(x)[..., :11].any()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_agree_with_pytorch_from_zero_to_infinity(name):
    x = np.concatenate([activations.SPECIAL, activations.POINTS]).astype("f4").reshape(1, 1, -1, 4)
    options = {"groups": 4, "layout": "NHWC", "activation": name}
    y = fl.conv2d(x, np.ones((4, 1, 1, 1), "f4"), **options, **GPU)
    slack = 16 * np.finfo(np.float32).eps
    np.testing.assert_allclose(y, activations.in_pytorch(name, x), rtol=slack, atol=slack)


@pytest.mark.parametrize("tile", schedules.TILES, ids=str)
def test_each_tile_once_it_is_tuned_with_sums_shared_as_on_hardware(tile, monkeypatch, tmp_path):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    adapter = devices.default_device().info
    monkeypatch.setitem(adapter, "software", tile.depth == 8)
    x, w = small_integers(1, 60, 13, 11), small_integers(tile.width + 4, 60, 3, 3)
    workload = Geometry.parse(1, 1, 1, 1, "NCHW", "OIHW").workload(x.shape, w.shape)
    schedules.remember(adapter, workload, "im2col", schedules.Schedule("im2col", tile))
    conv = fl.Conv2d(w, padding=1, algorithm="im2col", **GPU)
    assert fact(conv.explain(x.shape), "algorithm") == f"im2col, {tile}"
    assert fact(conv.explain(x.shape), "dispatches") == ("1" if tile.depth == 8 else "2")
    x = stored_as(x, "NHWC" if tile.rows == 8 else "NCHW")
    assert_right(conv(x), expected(x, w, padding=1), "im2col")


def test_a_layer_keeps_its_weights_and_pickles():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    conv, wanted = fl.Conv2d(w, padding=1, **GPU), expected(x, w, padding=1)
    w[...] = 0
    assert "winograd F(4,3)" in conv.explain(x.shape)
    assert_close(pickle.loads(pickle.dumps(conv))(x), wanted)


def test_float16_is_computed_in_float32():
    x, w = small_integers(1, 4, 5, 5, dtype="f2"), small_integers(4, 4, 3, 3, dtype="f2")
    np.testing.assert_array_equal(fl.conv2d(x, w, **GPU), expected(x, w).astype("f2"), strict=True)


def test_what_it_cannot_do_is_refused():
    x, w = normal(1, 4, 5, 5), normal(4, 4, 1, 1)
    with pytest.raises(TypeError, match="no float64"):
        fl.conv2d(x.astype(np.float64), w, **GPU)
    with pytest.raises(ValueError, match="cannot serve"):
        fl.conv2d(x, w, algorithm="winograd", **GPU)
    with pytest.raises(ValueError, match="cannot serve a weight gradient"):
        fl.conv2d_grad_weight(x, x, (4, 4, 3, 3), padding=1, algorithm="winograd", **GPU)
    with pytest.raises(ValueError, match="device must be one of cpu,"):
        fl.conv2d_int8(x.astype(np.int8), w.astype(np.int8), **GPU)
