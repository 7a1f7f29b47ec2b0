"""Integer convolution is exact, whatever the algorithm and the instruction set."""

import itertools

import numpy as np
import pytest
from helpers import expected_sums, random_bytes, stored_as
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import faltung as fl
from faltung.cpu.jit.target import runnable_isas

ALGORITHMS = ("direct", "im2col", "winograd2", "winograd3", "winograd4")
TYPES = st.sampled_from([np.uint8, np.int8])


def patterned(pattern, shape, dtype, seed):
    """Data of one kind. All but "random" hold only the type's extremes."""
    values, limits = random_bytes(*shape, dtype=dtype, seed=seed), np.iinfo(dtype)
    high = {
        "random": None,
        "extremes": values % 2 == 0,
        "checkerboard": np.indices(shape)[2:].sum(axis=0) % 2 == seed % 2,
        "constant": np.full(shape, seed % 2 == 0),
    }[pattern]
    return values if high is None else np.where(high, limits.max, limits.min).astype(dtype)


def zero_points(dtype):
    limits = np.iinfo(dtype)
    return st.sampled_from([0, limits.min, limits.max]) | st.integers(limits.min, limits.max)


@st.composite
def problems(draw, inputs, outputs, kernel, **options):
    """Arguments of `conv2d_int8` for one layer, which share a few kernels between them."""
    padding = [[draw(st.integers(0, 3)) for _ in range(2)] for _ in range(2)]
    span = (kernel - 1) * options.get("dilation", 1) + 1
    sizes = [max(span - sum(pair), 2) + draw(st.integers(0, 13)) for pair in padding]
    w_shape = outputs, inputs // options.get("groups", 1), kernel, kernel
    patterns = st.sampled_from(["random", "extremes", "checkerboard", "constant"])
    x, w = (
        patterned(draw(patterns), shape, draw(TYPES), draw(st.integers(0, 99)))
        for shape in ((draw(st.integers(1, 2)), inputs, *sizes), w_shape)
    )
    per_channel = st.just(random_bytes(outputs, dtype=w.dtype))
    options |= {
        "padding": padding,
        "x_zero_point": draw(zero_points(x.dtype)),
        "w_zero_point": draw(zero_points(w.dtype) | per_channel),
    }
    return stored_as(x, draw(st.sampled_from(["NCHW", "NHWC"]))), w, options


LAYERS = [
    *((algorithm, problems(35, 21, 3)) for algorithm in ALGORITHMS),
    ("direct", problems(3, 21, 5, stride=2)),
    ("direct", problems(35, 21, 1, stride=2)),
    ("direct", problems(19, 19, 3, groups=19)),
    ("direct", problems(38, 42, 3, groups=2, stride=3, dilation=2)),
    ("winograd4", problems(14, 42, 5, groups=2, stride=2, dilation=3)),
]


@pytest.mark.parametrize(("algorithm", "layer"), LAYERS, ids=itertools.count())
@pytest.mark.parametrize("name", runnable_isas())
@settings(max_examples=15)
@given(data=st.data())
def test_every_algorithm_equals_the_reference(name, algorithm, layer, data):
    x, w, options = data.draw(layer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FALTUNG_ISA", name)
        threads = data.draw(st.sampled_from([1, 3]))
        y = fl.conv2d_int8(x, w, algorithm=algorithm, threads=threads, **options)
    assert y.dtype == np.int32
    assert_array_equal(y, expected_sums(x, w, **options))


def test_products_do_not_saturate(isa):
    x, w = np.full((1, 32, 5, 5), 255, np.uint8), np.full((21, 32, 1, 1), 127, np.int8)
    assert_array_equal(fl.conv2d_int8(x, w), np.full((1, 21, 5, 5), 1_036_320))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_padding_is_the_zero_point(isa, algorithm):
    x, w = np.full((1, 35, 6, 7), 128, np.uint8), random_bytes(21, 35, 3, 3, dtype=np.int8)
    assert not fl.conv2d_int8(x, w, x_zero_point=128, padding=1, algorithm=algorithm).any()


@pytest.mark.parametrize("algorithm", ALGORITHMS[2:])
def test_winograd_equals_direct_on_deep_extremes(isa, algorithm):
    kinds = list(itertools.product(["extremes", "checkerboard", "constant"], range(2)))
    x = np.concatenate([patterned(kind, (1, 515, 8, 8), np.int8, seed) for kind, seed in kinds])
    w = np.concatenate([patterned(kind, (3, 515, 3, 3), np.int8, seed) for kind, seed in kinds])
    y = fl.conv2d_int8(x, w, padding=1, algorithm=algorithm)
    assert_array_equal(y, fl.conv2d_int8(x, w, padding=1, algorithm="direct"))
    assert y.max() == 515 * 9 * 128**2


def test_depthwise_with_a_multiplier():
    x, w = random_bytes(1, 128, 32, 100), random_bytes(256, 1, 3, 3, dtype=np.int8)
    options = {"groups": 128, "padding": 1, "x_zero_point": 9}
    assert_array_equal(fl.conv2d_int8(x, w, **options), expected_sums(x, w, **options))


def test_winograd_serves_up_to_its_proven_range_and_no_further():
    """F(4,3) is exact while 128 times the weights' absolute sum is below 2**29."""
    w = np.zeros((2, 3641, 3, 3), np.int8)
    w.reshape(2, -1)[:, : 2**15] = -128
    x = np.full((1, 3641, 6, 6), -128, np.int8)
    with pytest.raises(ValueError, match="exact range"):
        fl.conv2d_int8(x, w, algorithm="winograd4")
    assert_array_equal(fl.conv2d_int8(x, w), np.full((1, 2, 4, 4), 2**29))
    w[:, 0, 0, 0] = -127
    y = fl.conv2d_int8(x, w, algorithm="winograd4")
    assert_array_equal(y, np.full((1, 2, 4, 4), 2**29 - 128))


@pytest.mark.parametrize(("weight", "limit"), [(127, 2**31 - 1), (-128, -(2**31))])
def test_sums_reach_the_ends_of_int32_and_never_pass_them(weight, limit):
    x, w = np.full((1, 65_000, 2, 2), 255, np.uint8), np.full((2, 65_000, 1, 1), weight, np.int8)
    bias = np.full(2, limit - 65_000 * 255 * weight)
    assert_array_equal(fl.conv2d_int8(x, w, bias), np.full((1, 2, 2, 2), limit))
    bias[1] += np.sign(weight)
    with pytest.raises(ValueError, match="leave int32"):
        fl.conv2d_int8(x, w, bias)
    layer = fl.QuantizedConv2d(w, bias, w_scale=1, x_scale=1, y_scale=1)
    with pytest.raises(ValueError, match="leave int32"):
        layer(x)
    # Smaller inputs prove that these weights are safe.
    assert_array_equal(layer(x - 1), np.full((1, 2, 2, 2), 255 * (weight > 0)))
    assert fl.conv2d_int8(x - 1, w, bias)[0, 0, 0, 0] == limit - 65_000 * weight


@pytest.mark.parametrize(("layout", "weight_layout"), [("NHWC", "HWIO"), ("CHWN", "IHWO")])
@pytest.mark.parametrize("algorithm", ["direct", "winograd4"])
def test_layouts_strides_and_out(algorithm, layout, weight_layout):
    x = random_bytes(2, 70, 9, 22)[:, ::-2, ::-1, ::2]
    w = random_bytes(21, 35, 3, 3, dtype=np.int8)
    inward, w_inward = ["NCHW".index(c) for c in layout], ["OIHW".index(c) for c in weight_layout]
    wanted = expected_sums(x, w, x_zero_point=3, padding=1).transpose(inward)
    out = np.zeros((*wanted.shape, 2), np.int32)
    options = {"layout": layout, "weight_layout": weight_layout, "algorithm": algorithm}
    fl.conv2d_int8(
        x.transpose(inward), w.transpose(w_inward), x_zero_point=3, padding=1, out=out[..., 0],
        **options,
    )  # fmt: skip
    assert_array_equal(out[..., 0], wanted)
    assert not out[..., 1].any()


def test_an_empty_batch():
    y = fl.conv2d_int8(np.zeros((0, 35, 5, 5), np.uint8), np.ones((21, 35, 3, 3), np.int8))
    assert (y.shape, y.dtype) == ((0, 21, 3, 3), np.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((1, 2, 5, 5), np.float32)}, TypeError, "x must hold uint8 or int8"),
        ({"w": np.zeros((4, 2, 3, 3), np.int16)}, TypeError, "w must hold uint8 or int8"),
        ({"x_zero_point": -1}, ValueError, "x_zero_point must fit uint8"),
        ({"x_zero_point": 1.0}, TypeError, "x_zero_point must hold integers"),
        ({"x_zero_point": [1, 2]}, ValueError, "x_zero_point must be a scalar"),
        ({"w_zero_point": [0, 0, 0, 128]}, ValueError, "w_zero_point must fit int8"),
        ({"w_zero_point": [0, 0]}, ValueError, "one value per output channel"),
        ({"bias": [0.5] * 4}, TypeError, "bias must hold integers"),
        ({"bias": [2**31] * 4}, ValueError, "bias must fit int32"),
        ({"algorithm": "winograd6"}, ValueError, "16 bits"),
        ({"device": "webgpu"}, ValueError, "device must be one of cpu"),
        ({"out": np.zeros((1, 4, 3, 3), np.float32)}, TypeError, "int32"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"x": np.zeros((1, 2, 5, 5), np.uint8), "w": np.zeros((4, 2, 3, 3), np.int8)}
    with pytest.raises(error, match=message):
        fl.conv2d_int8(**good | change)
