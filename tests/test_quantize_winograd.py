"""Calibrated Winograd in networks, and the metadata that stores it."""

import json

import numpy as np
import onnx
import pytest
from helpers import normal
from network_helpers import make, peer
from numpy.testing import assert_array_equal

import faltung as fl
from faltung.bench.int8 import distance

# Files like this one are in users' hands. Add to it, but never change it.
KEY = "faltung.calibrated_winograd.v1"
FORMAT_1 = {
    "weight_shape": [16, 16, 3, 3],
    "group": 1,
    "strides": [1, 1],
    "dilations": [1, 1],
    "input_type": "uint8",
    "input_scale": 0.5,
    "input_zero_point": 3,
}
# By tile: the reach of each row and column, whose products are the ranges, and some results.
REACH = {2: [22, 30, 22, 22], 4: [88, 101, 81, 44, 42, 90]}
RESULTS = {2: [9624.5, 31959.4, -1029.4, 16554.7], 4: [8383.4, 32265.8, -1183.7, 15313.5]}
CODES = np.uint8(np.arange(16 * 64).reshape(1, 16, 8, 8) ** 2 % 251)


def entry(tile=2, **changes):
    ranges = [[[-a * b, a * b] for b in REACH[tile]] for a in REACH[tile]]
    return json.dumps({"layers": {"y": {**FORMAT_1, "tile": tile, "ranges": ranges, **changes}}})


def stored(text=None, key=KEY):
    model = make(
        """g (uint8[1, 16, 8, 8] codes) => (float[1, 16, 8, 8] y) {
            x = DequantizeLinear(codes, scale, zero_point)
            w = DequantizeLinear(integers, scale)
            y = Conv<pads = [1, 1, 1, 1]>(x, w)
        }""",
        scale=np.float32(0.5),
        zero_point=np.uint8(3),
        integers=np.int8(np.arange(16 * 16 * 9).reshape(16, 16, 3, 3) ** 2 % 241 - 120),
    )
    if text is not None:
        onnx.helper.set_model_props(model, {key: text})
    return model


@pytest.mark.parametrize("tile", [2, 4])
def test_format_1_keeps_its_meaning(tile):
    y = fl.load(stored(entry(tile)))(CODES)
    np.testing.assert_allclose(y[0, 0].diagonal()[:4], RESULTS[tile], rtol=0, atol=1)
    assert 1e-3 < distance(y, fl.load(stored())(CODES)) < 0.05


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (entry()[:-9], "damaged"),
        ("[]", "damaged"),
        ('{"layers": 3}', "damaged"),
        ("[" * 100_000, "damaged"),
        ('{"layers": {"y": 3}}', "not an object"),
        (entry().replace('"y"', '"gone"'), "no such node"),
        (entry().replace('"y"', '"x"'), "not a quantized convolution"),
        (entry().replace('"tile": 2', '"tile": 6'), "tile"),
        (entry().replace('"tile": 2', '"tile": 4'), "6x6 finite pairs"),
        (entry().replace("484", "Infinity"), "finite pairs"),
        (entry().replace("-484", "500"), "finite pairs"),
        (entry().replace("484", "9" * 400), "too large"),
        (entry(ranges=[[1], {}]), "of 'y'"),
        (entry(ranges=None), "finite pairs"),
        (entry(input_scale=0.25), "input_scale"),
        (entry(input_zero_point=0), "input_zero_point"),
        (entry(dilations=[2, 2]), "dilations"),
    ],
    ids=lambda value: value[:20],
)
def test_data_that_is_damaged_or_does_not_fit_is_ignored(text, reason):
    with pytest.warns(UserWarning, match=reason):
        net = fl.load(stored(text))
    assert_array_equal(net(CODES), fl.load(stored())(CODES))


def test_a_later_format_or_a_named_algorithm_gives_the_exact_result():
    exact = fl.load(stored())(CODES)
    with pytest.warns(UserWarning, match="later release"):
        assert_array_equal(fl.load(stored(entry(), KEY.replace("v1", "v2")))(CODES), exact)
    assert_array_equal(fl.load(stored(entry()), algorithm="direct")(CODES), exact)


def test_tiles_keep_the_error_in_bounds_and_survive_saving(tmp_path):
    text = """g (float[N, 16, H, W] x) => (float[N, 16, H, W] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, quiet)
        d = Conv<pads = [2, 2, 2, 2]>(b, large)
        e = Add(c, d)
        y = Conv<pads = [1, 1, 1, 1]>(e, w)
    }"""
    w = normal(16, 16, 3, 3) / 12
    net = fl.load(make(text, w=w, quiet=w / 100, large=normal(16, 16, 5, 5) / 20))
    samples, x = normal(8, 16, 16, 16), normal(2, 16, 13, 18, seed=1)
    exact, lossy = (fl.quantize(net, samples, winograd=way) for way in ("exact", "calibrated"))
    report, right = lossy.report, net(x)
    tiles = {layer.name: layer.tile for layer in report}
    assert tiles["c"] == 4  # Its errors hardly reach the output.
    assert set(tiles.values()) != {4}
    assert report.exact_error == pytest.approx(exact.report.error)
    assert report.exact_error < report.error <= 2 * report.exact_error
    assert distance(lossy(x), right) <= 2 * distance(exact(x), right)
    assert all(layer.seconds > 0 and layer.exact_seconds > 0 for layer in report)
    assert "calibrated F(4)" in repr(report)

    lossy.save(path := tmp_path / "q.onnx")
    loaded = fl.load(path)
    assert_array_equal(loaded(x), lossy(x))
    used = sum(step.algorithm.count("calibrated") for step in loaded.profile(x))
    assert used == len(list(filter(None, tiles.values())))
    assert KEY not in exact.graph.metadata
    assert distance(peer(path, optimize=False).run(None, {"x": x})[0], exact(x)) < 0.003
