import itertools

import numpy as np
import pytest
import torch
from helpers import EXACT, TILES, assert_close, assert_right, expected, small_integers, stored_as
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import faltung as fl
from faltung.cpu.jit.target import host
from faltung.schedule import ALGORITHMS
from faltung.workload import Axis


@st.composite
def axes(draw, *, transformable):
    """An axis with an output. Winograd needs enough taps that meet the same inputs."""
    stride, dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (3, 2)]))
    kernel = draw(st.integers(max(2, 2 * stride - 1) if transformable else 1, 7))
    before, after = draw(st.integers(0, 4)), draw(st.integers(0, 4))
    least = max(1, (kernel - 1) * dilation + 1 - before - after)
    return Axis(least + draw(st.integers(0, 20)), kernel, stride, dilation, before, after)


def check_a_random_layer(data, algorithm, device="cpu"):
    draw = data.draw
    height = draw(axes(transformable=algorithm.startswith("winograd")))
    width = draw(axes(transformable=False))
    batch, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 1, 2, 5, 24]))
    inputs, outputs = (draw(st.integers(1, 70 // groups)) for _ in range(2))
    dtype = draw(st.sampled_from([np.float32, np.float32, np.float64][: 2 + (device == "cpu")]))
    order = draw(st.sampled_from(["NHWC", "NCHW"]))
    x = small_integers(batch, groups * inputs, height.size, width.size, dtype=dtype)
    w = small_integers(groups * outputs, inputs, height.kernel, width.kernel, dtype=dtype)
    bias = small_integers(groups * outputs, dtype=dtype)
    padding = (height.before, height.after), (width.before, width.after)
    options = {
        "stride": (height.stride, width.stride),
        "dilation": (height.dilation, width.dilation),
        "groups": groups,
    }

    wanted = expected(x, w, bias, padding=padding, **options)
    assume(wanted.any())  # The bound is relative to the largest output.
    image, *parameters = (torch.from_numpy(array).double() for array in (x, w, bias))
    padded = functional.pad(image, (*padding[1], *padding[0]))
    np.testing.assert_array_equal(wanted, functional.conv2d(padded, *parameters, **options))

    y = stored_as(np.full(wanted.shape, np.nan, dtype), order)
    options |= {"padding": padding, "algorithm": algorithm, "device": device}
    fl.conv2d(stored_as(x, order), w, bias, out=y, **options)
    assert_right(y, wanted, algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(data=st.data())
def test_random_layers_match_the_reference_and_pytorch(isa, algorithm, data):
    check_a_random_layer(data, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=150)
@given(data=st.data())
def test_many_random_layers(isa, algorithm, data):
    check_a_random_layer(data, algorithm)


@pytest.mark.parametrize("algorithm", ["auto", *EXACT, "winograd4"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "dilation", "padding", "size"),
    [
        ((1, 3, 7, 9), (4, 3, 3, 3), 2, 1, ((0, 2), (1, 3)), (4, 6)),
        ((1, 64, 8, 8), (128, 64, 3, 3), 1, 1, ((6, 0), (6, 0)), (12, 12)),
        ((1, 64, 8, 8), (128, 64, 3, 3), 1, 2, ((6, 0), (6, 0)), (10, 10)),
        ((2, 8, 5, 5), (16, 8, 3, 3), 1, 1, ((4, 4), (4, 4)), (11, 11)),
    ],
)
def test_padding_equals_padding_by_hand(
    algorithm, x_shape, w_shape, stride, dilation, padding, size
):
    x, w = small_integers(*x_shape), small_integers(*w_shape)
    y = fl.conv2d(x, w, stride=stride, dilation=dilation, padding=padding, algorithm=algorithm)
    assert y.shape[2:] == size
    by_hand = np.pad(x, ((0, 0), (0, 0), *padding))
    assert_right(y, expected(by_hand, w, stride=stride, dilation=dilation), algorithm)


@pytest.mark.parametrize(
    ("kernel", "dilation", "padding", "sides"),
    [
        ((3, 3), 2, "same", ((2, 2), (2, 2))),
        ((1, 4), 1, "same", ((0, 0), (1, 2))),
        ((1, 4), 1, "same_lower", ((0, 0), (2, 1))),
        ((3, 3), 1, "valid", ((0, 0), (0, 0))),
        ((3, 3), 1, np.int64(2), ((2, 2), (2, 2))),
        ((3, 3), 1, [1, 2], ((1, 1), (2, 2))),
        ((3, 3), 1, np.array([[0, 1], [2, 3]]), ((0, 1), (2, 3))),
    ],
)
def test_padding_forms(kernel, dilation, padding, sides):
    x, w = small_integers(1, 8, 16, 16), small_integers(16, 8, *kernel)
    y = fl.conv2d(x, w, dilation=dilation, padding=padding, algorithm="direct")
    by_hand = np.pad(x, ((0, 0), (0, 0), *sides))
    np.testing.assert_array_equal(y, expected(by_hand, w, dilation=dilation))


def test_same_padding_never_crops():
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    y = fl.conv2d(x, np.ones((1, 1, 1, 1), np.float32), stride=2, padding="same")
    assert y.tolist() == [[[[1, 3], [9, 11]]]]


@pytest.mark.parametrize("algorithm", TILES)
def test_every_small_map_after_scratch_held_nan(algorithm):
    w = small_integers(5, 7, 3, 3)
    conv = fl.Conv2d(w, padding=1, algorithm=algorithm, threads=1)
    poison = np.full((1, 7, 30, 30), np.nan, np.float32)
    for size in itertools.product(range(1, 27), repeat=2):
        assert np.isnan(conv(poison)).all()
        x = small_integers(1, 7, *size)
        assert_close(conv(x), expected(x, w, padding=1))


@pytest.mark.parametrize("algorithm", [*EXACT, "winograd4"])
@pytest.mark.parametrize(("vectors", "extra"), [(0, 1), (1, -1), (1, 0), (1, 1), (3, 0), (9, 1)])
def test_channel_counts_at_vector_edges(algorithm, vectors, extra):
    channels = vectors * host().lanes(np.float32) + extra
    x, w = small_integers(2, channels, 7, 7), small_integers(channels, channels, 3, 3)
    assert_right(fl.conv2d(x, w, algorithm=algorithm), expected(x, w), algorithm)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "kernel", "stride"),
    [
        *[(inputs, 24, 1, 7, 2) for inputs in (1, 2, 3, 4)],
        *[(35, 35 * multiplier, 35, 3, 1) for multiplier in (1, 2, 3)],
        (40, 40, 40, 5, 2),
        (32, 32, 8, 3, 1),
        (48, 72, 2, 3, 1),
        (700, 40, 1, 1, 1),
        (40, 72, 1, 1, 2),
    ],
)
def test_first_depthwise_grouped_and_pointwise_layers(inputs, outputs, groups, kernel, stride):
    x = small_integers(2, inputs, 19, 23)
    w, bias = small_integers(outputs, inputs // groups, kernel, kernel), small_integers(outputs)
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    conv = fl.Conv2d(w, bias, algorithm="direct", **options)
    for order in "NCHW", "NHWC":
        np.testing.assert_array_equal(conv(stored_as(x, order)), expected(x, w, bias, **options))


@pytest.mark.parametrize("algorithm", ["auto", *EXACT])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2**31 - 1},
        {"stride": 10**8, "padding": 3 * 10**8},
        {"dilation": 10**9, "padding": 10**9},
    ],
)
def test_the_largest_strides_and_dilations(algorithm, groups, options):
    x, w = small_integers(1, 4, 5, 5), small_integers(4, 4 // groups, 3, 3)
    y = fl.conv2d(x, w, groups=groups, algorithm=algorithm, **options)
    assert_right(y, expected(x, w, groups=groups, **options), algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_empty_batch_gives_an_empty_result(algorithm):
    x, w = small_integers(0, 8, 6, 6), small_integers(16, 8, 3, 3)
    for y in fl.conv2d(x, w, algorithm=algorithm), fl.Conv2d(w, algorithm=algorithm)(x):
        assert (y.shape, y.dtype) == ((0, 16, 4, 4), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["direct", "winograd4"])
def test_more_than_2_to_the_31_elements(algorithm):
    # Pages of zeros that are only read take no memory.
    x, w = np.zeros((1, 8200, 4096, 64), np.float32), small_integers(1, 64, 3, 3)
    x[:, -3:] = small_integers(1, 3, 4096, 64)
    y = fl.conv2d(x, w, layout="NHWC", algorithm=algorithm).transpose(0, 3, 1, 2)
    assert_right(y[:, :, -3:], expected(x[:, -5:].transpose(0, 3, 1, 2), w), algorithm)
    assert not y[:, :, :-12].any()
