"""The kernel for few channels, whose vectors run along the width."""

import numpy as np
import pytest
from helpers import (
    expected,
    expected_transposed,
    normal,
    run_script,
    set_band_cache,
    small_integers,
    stored_as,
)
from network_helpers import assert_matches, make
from test_kernels import FENCED_SCRATCH, needs_guard_pages

import faltung as fl
from faltung.cpu.convolution.planar import Planar

# Inputs, outputs, kernel and options.
LAYERS = [
    (1, 1, (3, 3), {"padding": 1}),
    (1, 1, (11, 11), {"padding": ((0, 12), (13, 1))}),
    (3, 3, (5, 2), {"groups": 3, "padding": 2}),
    (2, 1, (3, 3), {"dilation": (2, 3), "padding": 3}),
    (1, 2, (3, 5), {"stride": (2, 1), "padding": 1}),
    (1, 1, (1, 7), {"stride": (3, 1)}),
]


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """The planar layers that are planned from now on."""
    found, stages = [], Planar.stages
    monkeypatch.setattr(Planar, "stages", lambda self, *a: found.append(self) or stages(self, *a))
    return found


@pytest.mark.parametrize(("inputs", "outputs", "kernel", "options"), LAYERS)
def test_all_layouts_with_a_residual(planned, inputs, outputs, kernel, options):
    x = small_integers(2, inputs, 23, 131)
    w = small_integers(outputs, inputs // options.get("groups", 1), *kernel)
    bias, options = small_integers(outputs), {**options, "activation": "relu"}
    residual = small_integers(*expected(x, w, **options).shape, seed=1)
    wanted = expected(x, w, bias, residual=residual, **options)
    for threads, orders in enumerate([("NCHW",) * 3, ("NHWC",) * 3, ("WHCN", "NHWC", "NCHW")], 1):
        image, extra, y = map(stored_as, (x, residual, np.empty_like(residual)), orders)
        layer = fl.Conv2d(w, bias, threads=threads, **options)
        np.testing.assert_array_equal(layer(image, residual=extra, out=y), wanted)
    assert len(planned) == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_nan_stays_in_its_window_on_every_instruction_set(isa, planned, dtype):
    x, w = small_integers(1, 1, 30, 127, dtype=dtype), small_integers(1, 1, 3, 3, dtype=dtype)
    x[0, 0, 7, -1] = x[0, 0, -1, 0] = np.nan
    np.testing.assert_array_equal(fl.Conv2d(w, padding=1)(x), expected(x, w, padding=1))
    assert planned


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_the_phases_of_a_transposed_layer(planned, stride, groups, order):
    x, w = stored_as(small_integers(2, 2, 19, 127), order), small_integers(2, 1, 5, 5)
    bias, options = small_integers(groups), {"stride": stride, "padding": 1, "groups": groups}
    residual = stored_as(small_integers(*expected_transposed(x, w, **options).shape), order)
    y = fl.conv_transpose2d(x, w, bias, residual=residual, threads=3, **options)
    np.testing.assert_array_equal(y, expected_transposed(x, w, bias, residual=residual, **options))
    assert planned


@pytest.mark.parametrize("l2", [4 << 10, 1 << 20])
@pytest.mark.parametrize(
    "rest",
    [
        "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(a)",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a)",
        "y = Conv<group = 2, strides = [2, 2], pads = [1, 1, 1, 1]>(a, depthwise)",
        "b = Conv<group = 2, strides = [2, 2]>(a, depthwise); y = Conv(b, point)",
        "b = Conv(a, point); y = Add(b, x)",
        "b = Mul(a, scale); c = Add(b, x); y = Concat<axis = 1>(c, x)",
    ],
)
def test_chains_in_a_network(planned, monkeypatch, rest, l2):
    set_band_cache(monkeypatch, l2)
    weights = {"w": normal(2, 1, 3, 3), "depthwise": normal(2, 1, 3, 3, seed=1)}
    weights |= {"point": normal(1, 2, 1, 1), "scale": normal(2, 1, 1)}
    body = f"f = Conv<pads = [1, 1, 1, 1]>(x, w); a = Relu(f); {rest}".replace(";", "")
    model = make(f"g (float[2, 1, 45, 255] x) => (float[N, C, H, W] y) {{ {body} }}", **weights)
    assert_matches(model, {"x": normal(2, 1, 45, 255)})
    assert planned


@needs_guard_pages
def test_planes_stay_inside_arrays_and_scratch():
    loop = f"""
    rng, planar = np.random.default_rng(0), 0
    for inputs, outputs, kernel, options in {LAYERS}:
        w = small_integers(outputs, inputs // options.get("groups", 1), *kernel)
        for number in range(12):
            side, axes = ("end", "start")[number % 3 == 0], ([0, 1, 2, 3], [0, 2, 3, 1])[number % 2]
            x = small_integers(2, inputs, int(rng.integers(3, 30)), int(rng.integers(60, 200)))
            wanted = expected(x, w, **options).astype(np.float32)
            x, y = (
                beside_guard_page(a.transpose(axes), side).transpose(np.argsort(axes))
                for a in (x, wanted + 1)
            )
            count = int(rng.choice([1, 3, 7]))
            fl.conv2d(x, beside_guard_page(w, side), threads=count, out=y, **options)
            np.testing.assert_array_equal(y, wanted)
            planar += "planar" in fact(fl.Conv2d(w, **options).explain(x.shape), "algorithm")
    assert planar > 60, planar
    """
    run_script(FENCED_SCRATCH + loop)
