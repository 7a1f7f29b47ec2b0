"""`QuantizedConv2d`: requantization, what is fused before it, and calibrated Winograd."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, expected_sums, fact, normal, random_bytes
from numpy.testing import assert_array_equal

import faltung as fl
from faltung import reference
from faltung.cpu.convolution import IntegerWeights
from faltung.cpu.convolution.calibrated import (
    CalibratedConvolution,
    Calibration,
    input_ranges,
    simulate,
)
from faltung.cpu.jit.target import host
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Plan, View
from faltung.notation import parse_workload

X, W = random_bytes(2, 35, 9, 11), random_bytes(21, 35, 3, 3, dtype=np.int8)
SUMS = {"x_zero_point": 120, "w_zero_point": random_bytes(21, dtype=np.int8) // 32, "padding": 1}
W_SCALE = np.linspace(1e-3, 2e-3, 21, dtype=np.float32)
LAYER = SUMS | {"w_scale": W_SCALE, "x_scale": 0.02, "y_scale": 0.06, "y_zero_point": 100}


@pytest.mark.parametrize("algorithm", ["direct", "winograd4"])
def test_requantization_is_one_float32_product_on_every_cpu(isa, algorithm):
    bias = np.arange(-10, 11, dtype=np.int32) * 5000
    sums = (expected_sums(X, W, **SUMS) + bias[:, None, None]).astype(np.float32)
    factor = np.float32(0.02) * W_SCALE / np.float32(0.06)
    wanted = np.clip(np.rint(sums * factor[:, None, None]) + 100, 0, 255).astype(np.uint8)
    assert {0, 255} < set(wanted.flat)
    y = fl.QuantizedConv2d(W, bias, algorithm=algorithm, **LAYER)(X)
    assert_array_equal(y, wanted, strict=True)


def test_halves_round_to_even_before_the_zero_point_is_added(isa):
    x = np.int8([-5, -3, -1, 1, 3, 5]).reshape(1, 1, 1, 6)
    w = np.ones((1, 1, 1, 1), np.int8)
    y = fl.QuantizedConv2d(w, w_scale=1, x_scale=1, y_scale=2, y_zero_point=1)(x)
    assert_array_equal(y.ravel(), np.int8([-1, -1, 1, 1, 3, 3]), strict=True)


@pytest.mark.parametrize(
    ("activation", "alpha", "clamp"),
    [
        (None, None, (-1.0, 2.5)),
        ("relu", None, None),
        ("relu6", None, (-3.0, 7.0)),
        ("prelu", np.linspace(0, 1, 21), None),
        ("hardswish", None, (-0.2, 3.0)),
    ],
)
def test_real_bias_residual_activation_and_clamp(activation, alpha, clamp):
    bias, residual = normal(21), random_bytes(2, 21, 9, 11, dtype=np.int8)
    real = expected_sums(X, W, **SUMS) * (0.02 * W_SCALE[:, None, None]) + bias[:, None, None]
    real += (residual + 7.0) * 0.03
    if activation:
        real = reference.activate(activation, real.swapaxes(1, 3), alpha).swapaxes(1, 3)
    wanted = np.clip(np.clip(real, *clamp or (-np.inf, np.inf)) / 0.06 - 20, -128, 127)
    layer = fl.QuantizedConv2d(
        W, bias, activation=activation, alpha=alpha, clamp=clamp, residual_scale=0.03,
        residual_zero_point=-7, algorithm="direct", **LAYER | {"y_zero_point": np.int8(-20)},
    )  # fmt: skip
    y = layer(X, residual)
    assert y.dtype == np.int8
    assert np.abs(y - wanted).max() < 0.501
    assert layer(X, residual, out=residual) is residual
    assert_array_equal(residual, y)


def test_a_layer_owns_its_data_and_survives_pickling_and_threads():
    w, bias = W.copy(), np.arange(21, dtype=np.int32) * 999
    wanted = fl.QuantizedConv2d(w, bias, **LAYER)(X)
    layer = fl.QuantizedConv2d(w, bias, **LAYER)
    w[:], bias[:] = 0, 0
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(layer, [X] * 4):
            assert_array_equal(y, wanted)
    assert_array_equal(pickle.loads(pickle.dumps(layer))(X), wanted)


def test_explain_and_repr():
    layer = fl.QuantizedConv2d(W, algorithm="winograd4", **LAYER)
    assert fact(layer.explain(X.shape), "algorithm") == "winograd F(4,3)"
    assert fact(layer.explain(X.shape), "kernels").startswith("int16")
    assert repr(layer).startswith("<QuantizedConv2d OIHW (21, 35, 3, 3) on NCHW")


@pytest.mark.parametrize(
    ("change", "residual", "error", "message"),
    [
        ({"x_scale": 0}, None, ValueError, "x_scale must be positive"),
        ({"y_scale": np.nan}, None, ValueError, "y_scale must be positive"),
        ({"w_scale": -W_SCALE}, None, ValueError, "w_scale must be positive"),
        ({"x_scale": 1e30, "y_scale": 1e-30}, None, ValueError, "range of float32"),
        ({"y_zero_point": -1}, None, ValueError, "y_zero_point must fit uint8"),
        ({"clamp": (1, 0)}, None, ValueError, "low <= high"),
        ({"bias": np.zeros(3)}, None, ValueError, "one value per output channel"),
        ({}, np.uint8, ValueError, "residual_scale"),
        ({"residual_scale": 1}, np.float32, TypeError, "residual must hold uint8 or int8"),
        ({"residual_scale": 1, "residual_zero_point": 200}, np.int8, ValueError, "fit int8"),
        ({"winograd": "calibrated"}, None, ValueError, "given together"),
        ({"samples": [X]}, None, ValueError, "given together"),
        ({"winograd": "calibrated", "samples": [X[:0]]}, None, ValueError, "at least one"),
        ({"winograd": "calibrated", "samples": [X / 2]}, None, TypeError, "a sample"),
        ({"winograd": "calibrated", "samples": [X], "algorithm": "direct"}, None, ValueError, "4"),
    ],
)
def test_bad_arguments(change, residual, error, message):
    with pytest.raises(error, match=message):
        fl.QuantizedConv2d(W, **LAYER | change)(X, residual and np.zeros((2, 21, 9, 11), residual))


def calibrated_sums(workload, x, weights, calibration, bias=None):
    kernels = CalibratedConvolution(workload, weights, host(), calibration)
    y, packed = np.empty(workload.output_shape, np.float32), kernels.packed(3)
    offset = kernels.offset(View.of(np.full((1, 1, 1, 1), calibration.zero_point)), bias)
    Plan(kernels.steps(View.of(x), packed, packed, View.of(y), Epilogue(offset=offset), 3), 3).run()
    return y


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(
    ("layer", "zero_point"),
    [
        ("2x35x13x10,k21,3x3,p1", np.uint8(0)),
        ("1x2051x6x6,k21,3x3", np.uint8(255)),  # summed in several blocks
        ("1x14x21x17,k42,5x5,s2,p2,g2", np.int8(-3)),
        ("1x35x15x16,k21,3x3,d2,p3", np.int8(127)),
    ],
)
def test_calibrated_kernels_match_their_simulation(isa, layer, zero_point, tile):
    workload = parse_workload(layer)
    x = random_bytes(*workload.input_shape, dtype=zero_point.dtype)
    w = random_bytes(*workload.weight_shape)
    weights, bias = IntegerWeights(w, np.array(128)), np.arange(len(w), dtype=np.int32) * 1000
    ranges = input_ranges(workload, x, zero_point, tile)
    for stretch in 1, 0.5, 0, 1e9:  # Inputs beyond the range saturate.
        calibration = Calibration(tile, ranges * stretch, zero_point)
        y = calibrated_sums(workload, x, weights, calibration, bias)
        assert_close(y, simulate(workload, x, weights, calibration) + bias, 1e-5)
    exact = reference.conv2d(workload, x - float(zero_point), w - 128.0)
    error = simulate(workload, x, weights, Calibration(tile, ranges, zero_point)) - exact
    assert np.linalg.norm(error) < {2: 0.02, 4: 0.1}[tile] * np.linalg.norm(exact)


def test_calibrated_sums_are_exact_where_the_factors_fit_bytes():
    workload, zero_point = parse_workload("2x35x13x10,k21,3x3,p1"), np.uint8(10)
    x = random_bytes(*workload.input_shape) // 8
    w = random_bytes(*workload.weight_shape, dtype=np.int8) // 10
    calibration = Calibration(2, input_ranges(workload, x, zero_point, 2), zero_point)
    y = calibrated_sums(workload, x, IntegerWeights(w, np.array(0)), calibration)
    assert_array_equal(np.rint(y), reference.conv2d(workload, x - 10.0, w))


def test_clipping_narrows_the_ranges_and_bad_ones_are_refused():
    workload, x = parse_workload("2x35x9x11,k21,3x3"), X.transpose(0, 2, 3, 1)
    full, clipped = (input_ranges(workload, x, 128, 4, clip) for clip in (0, 0.01))
    assert (np.abs(clipped) < np.abs(full)).all()
    weights = IntegerWeights(W.transpose(0, 2, 3, 1), np.array(0))
    for tile, ranges in (2, full), (4, -full), (4, full * np.nan), (3, full[1:, 1:]):
        with pytest.raises(ValueError, match="calibrated"):
            CalibratedConvolution(workload, weights, host(), Calibration(tile, ranges, np.uint8(0)))


@pytest.mark.parametrize(("algorithm", "steps"), [("auto", 1), ("winograd4", 4)])
def test_a_calibrated_layer_stays_near_the_exact_one(algorithm, steps):
    layer = fl.QuantizedConv2d(W, winograd="calibrated", samples=[X], algorithm=algorithm, **LAYER)
    assert fact(layer.explain(X.shape), "algorithm").startswith("calibrated winograd")
    assert 0 < np.abs(layer(X) - fl.QuantizedConv2d(W, **LAYER)(X).astype(int)).mean() < steps
    assert_array_equal(pickle.loads(pickle.dumps(layer))(X), layer(X))
    assert (layer(np.full_like(X, 120)) == 100).all()
