"""Both gradients against the reference and float64 PyTorch. Arrays are NCHW and OIHW."""

import itertools

import numpy as np
import pytest
import torch
from helpers import (
    TILES,
    assert_close,
    assert_right,
    expected_gradients,
    gradient_arrays,
    gradients,
    normal,
    small_integers,
    stored_as,
)
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from torch.nn import functional

import faltung as fl
from faltung.conv import one_shot
from faltung.cpu.plan import Plan
from faltung.schedule import ALGORITHMS
from faltung.workload import Axis


def in_pytorch(x, w, dy, padding, **options):
    x, w = (torch.from_numpy(a).double().requires_grad_() for a in (x, w))
    y = functional.conv2d(functional.pad(x, (*padding[1], *padding[0])), w, **options)
    return [g.numpy() for g in torch.autograd.grad(y, (x, w), torch.from_numpy(dy).double())]


@st.composite
def axes(draw, *, transformable):
    """An axis with a result. Winograd needs two taps in a phase."""
    stride, dilation = (draw(st.sampled_from(s)) for s in ([1, 2, 1, 3, 4], [1, 1, 2, 3]))
    kernel = draw(st.integers(2 * stride, 2 * stride + 2) if transformable else st.integers(1, 6))
    before, after = (draw(st.sampled_from([1, 0, 0, 2, 3, 9])) for _ in range(2))
    least = max((kernel - 1) * dilation + 1 - before - after, stride if transformable else 1)
    return Axis(least + draw(st.integers(0, 25)), kernel, stride, dilation, before, after)


@st.composite
def channels(draw):
    """Groups, and the inputs and outputs of each."""
    groups = draw(st.sampled_from([1, 19, 1, 2, 5, 40]))
    sizes = st.sampled_from([1, 1, 2, 3]) if groups > 5 else st.integers(1, 140 // groups)
    return groups, draw(sizes), draw(sizes)


def check_a_random_layer(data, algorithm, device="cpu"):
    types = ["f4", "f4", "f8" if device == "cpu" else "f4"]
    draw = data.draw
    both = [draw(axes(transformable=t)) for t in (algorithm.startswith("winograd"), False)]
    both = draw(st.permutations(both))
    size, kernel, stride, dilation, *padding = zip(*both, strict=True)
    groups, inputs, outputs = draw(channels())
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = tuple(zip(*padding, strict=True))
    dtype, batch = draw(st.sampled_from(types)), draw(st.integers(1, 3))
    x = small_integers(batch, groups * inputs, *size, dtype=dtype)
    w = small_integers(groups * outputs, inputs, *kernel, dtype=dtype)
    dy = small_integers(batch, len(w), *(axis.output for axis in both), seed=1, dtype=dtype)
    wanted = in_pytorch(x, w, dy, **options)
    assume(all(each.any() for each in wanted))  # The bound is relative to the largest value.
    for ours, theirs in zip(expected_gradients(x, w, dy, **options), wanted, strict=True):
        assert_array_equal(ours, theirs)

    orders = st.sampled_from(["NHWC", "NCHW", "NHWC", "NCHW", "CHWN"])
    outs = [stored_as(np.full_like(a, np.nan), draw(orders)) for a in (x, w)]
    x, w, dy = (stored_as(a, draw(orders)) for a in (x, w, dy))
    options |= {"algorithm": algorithm, "threads": draw(st.sampled_from([1, 2, 5]))}
    options["device"] = device
    fl.conv2d_grad_input(dy, w, x.shape, out=outs[0], **options)
    fl.conv2d_grad_weight(x, dy, w.shape, out=outs[1], **options)
    for out, right in zip(outs, wanted, strict=True):
        assert_right(out, right, algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=3, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(data=st.data())
def test_random_layers_match_the_reference_and_pytorch(algorithm, data):
    check_a_random_layer(data, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=30, phases=[Phase.generate])
@given(data=st.data())
def test_many_random_layers(isa, algorithm, data):
    check_a_random_layer(data, algorithm)


def check(arrays, algorithm="direct", **options):
    found = gradients(*arrays, algorithm=algorithm, **options)
    for actual, wanted in zip(found, expected_gradients(*arrays, **options), strict=True):
        assert_right(actual, wanted, algorithm)


@pytest.mark.parametrize(
    ("algorithm", "outputs", "groups"),
    [("direct", 35, 1), ("direct", 38, 19), ("winograd4", 35, 1)],
)
def test_each_kernel_on_each_instruction_set(isa, algorithm, outputs, groups):
    options = {"padding": 1, "groups": groups}
    check(gradient_arrays((2, 19, 13, 11), outputs, **options), algorithm, **options)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 6])
def test_tiny_maps_with_unread_pixels_and_windows_of_padding_alone(order, groups):
    for size, kernel, stride, pad in itertools.product((1, 2, 5), (1, 3), (1, 2), (0, 1, 4)):
        if size + pad >= kernel:
            options = {"stride": stride, "padding": ((pad, 0), (0, pad)), "groups": groups}
            arrays = gradient_arrays((2, 6, size, size + 1), 6, kernel, **options)
            check([stored_as(a, order) for a in arrays], **options)


@pytest.mark.parametrize("padding", ["same", "same_lower", "valid"])
def test_named_padding_and_layouts(padding):
    options = {"stride": 2, "padding": padding}
    arrays = gradient_arrays((2, 6, 10, 9), 6, **options)
    dx, dw = expected_gradients(*arrays, **options)
    x, dy, dx = (a.transpose(0, 2, 3, 1).copy() for a in (arrays[0], arrays[2], dx))
    w, dw = (a.transpose(2, 3, 1, 0).copy() for a in (arrays[1], dw))
    options |= {"layout": "NHWC", "weight_layout": "HWIO", "algorithm": "direct"}
    for actual, wanted in zip(gradients(x, w, dy, **options), (dx, dw), strict=True):
        assert_array_equal(actual, wanted)
        assert actual.flags.c_contiguous


VIEWS = {
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "gapped": lambda a: np.repeat(np.repeat(a, 2, 1), 2, 3)[:, ::2, :, ::2],
    "cropped": lambda a: stored_as(np.pad(a, 1), "NHWC")[1:-1, 1:-1, 1:-1, 1:-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(bytearray(b"0" + a.tobytes()), "f4", -1, 1).reshape(
        a.shape
    ),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(("kernel", "algorithm"), [(1, "direct"), (3, "winograd4")])
def test_any_strides_in_and_out(view, kernel, algorithm):
    x, w, dy = arrays = gradient_arrays((2, 32, 9, 8), 64, kernel)
    dx, dw = (view(np.full_like(a, np.nan)) for a in (x, w))
    assert fl.conv2d_grad_input(view(dy), view(w), x.shape, algorithm=algorithm, out=dx) is dx
    assert fl.conv2d_grad_weight(view(x), view(dy), w.shape, algorithm=algorithm, out=dw) is dw
    for actual, wanted in zip((dx, dw), expected_gradients(*arrays), strict=True):
        assert_right(actual, wanted, algorithm)


@pytest.mark.parametrize(("kernel", "algorithm"), [(1, "direct"), (3, "winograd4")])
def test_a_broadcast_dy_as_the_gradient_of_a_sum_is(kernel, algorithm):
    x, w, dy = gradient_arrays((2, 32, 9, 8), 64, kernel)
    for part in dy[:1, :1, :1, :1], dy[:, :, :1, :1]:
        check((x, w, np.broadcast_to(part, dy.shape)), algorithm)


@pytest.mark.parametrize(
    ("first", "second", "result"), [("f2", "f2", "f2"), ("u1", "f4", "f4"), ("f4", "f8", "f8")]
)
def test_types_promote(first, second, result):
    x, w, dy = (abs(a) for a in gradient_arrays((1, 6, 5, 6), 6))
    found = gradients(x.astype(first), w.astype(first), dy.astype(second), algorithm="direct")
    for actual, wanted in zip(found, expected_gradients(x, w, dy), strict=True):
        assert_array_equal(actual, wanted.astype(result), strict=True)


def test_out_may_be_an_input():
    x, w, dy = gradient_arrays((6, 6, 3, 3), 6, padding=1)
    dx, dw = expected_gradients(x, w, dy, padding=1)
    options, a, b = {"padding": 1, "algorithm": "direct"}, dy.copy(), dy.copy()
    assert_array_equal(fl.conv2d_grad_input(a, w, x.shape, out=a, **options), dx)
    assert_array_equal(fl.conv2d_grad_weight(x, b, w.shape, out=b, **options), dw)


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
def test_an_empty_batch_gives_no_images_and_zero_weights(algorithm):
    x, w, dy = gradient_arrays((0, 6, 8, 8), 5)
    assert fl.conv2d_grad_input(dy, w, x.shape, algorithm=algorithm).shape == x.shape
    assert not fl.conv2d_grad_weight(x, dy, w.shape, algorithm=algorithm, out=w).any()


@pytest.mark.parametrize(
    ("algorithm", "groups", "kernel", "stride"),
    [("direct", 1, 3, 2), ("auto", 1, 1, 1), ("auto", 48, 3, 1), ("winograd4", 1, 3, 1)],
)
def test_same_bits_for_any_threads_and_layout(algorithm, groups, kernel, stride):
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    arrays = gradient_arrays((5, 48, 37, 41), 48, kernel, normal, **options)
    first = gradients(*arrays, threads=1, algorithm=algorithm, **options)
    for actual, wanted in zip(first, expected_gradients(*arrays, **options), strict=True):
        assert_close(actual, wanted)
    for threads, order in itertools.product((2, 3, 8), ("NCHW", "NHWC")):
        stored = (stored_as(a, order) for a in arrays)
        again = gradients(*stored, threads=threads, algorithm=algorithm, **options)
        assert [a.tobytes() for a in again] == [a.tobytes() for a in first]


def fell_back():
    """Whether this thread's last Winograd weight gradient raised the flag in its workspace."""
    return one_shot.workspace(4)[:4].any()


def weights_alone(x, dy, algorithm, groups=1):
    """The weight gradient of a padded 3x3 layer, and the reference's."""
    w = np.empty((dy.shape[1], x.shape[1] // groups, 3, 3))
    options = {"padding": 1, "groups": groups}
    (wanted,) = expected_gradients(x, w, dy, of="w", **options)
    return fl.conv2d_grad_weight(x, dy, w.shape, algorithm=algorithm, **options), wanted


def relu(a):
    return np.maximum(a, 0)


def per_channel(a, scales):
    return a * np.resize(np.float32(scales), a.shape[1])[:, None, None]


def centred(a):
    """What a batch norm passes back."""
    return a - a.mean((0, 2, 3), keepdims=True)


ORDINARY = {
    "normal": lambda x, dy: (x, dy),
    "positive": lambda x, dy: (abs(x) + 1, abs(dy) + 1),
    "constant": lambda x, dy: (x * 0 + 0.1, dy * 0 + 0.7),
    "rectified": lambda x, dy: (relu(x), dy * (np.flip(x) > 0)),
    "sparse": lambda x, dy: (relu(x - 1.3), dy * (np.flip(x) > 1.3)),
    "normalised": lambda x, dy: (relu(x + 1), centred(dy)),
    "dead channels": lambda x, dy: (per_channel(relu(x), [1, 0, 1]), per_channel(dy, [0, 1, 1, 1])),
    "uneven channels": lambda x, dy: (per_channel(x, [1, 1e-3, 50]), per_channel(dy, [1e-4, 1])),
    "tiny": lambda x, dy: (relu(x), dy * 1e-12),
    "zero": lambda x, dy: (x, dy * 0),
}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize("algorithm", TILES)
def test_ordinary_data_stays_with_winograd(algorithm, kind):
    x, dy = ORDINARY[kind](normal(4, 32, 14, 14), normal(4, 32, 14, 14, seed=1))
    assert_close(*weights_alone(x, dy, algorithm), bound=3e-5)
    assert not fell_back()


@pytest.mark.parametrize("kind", ["normal", "positive", "constant", "normalised"])
@pytest.mark.parametrize(
    ("shape", "groups"), [((32, 64, 56, 56), 1), ((2, 16, 512, 512), 1), ((8, 16, 224, 224), 16)]
)
def test_long_sums_keep_the_bound(shape, groups, kind):
    random = np.random.default_rng(0)
    x, dy = ORDINARY[kind](*random.standard_normal((2, *shape), np.float32))
    actual, wanted = weights_alone(x, dy, "auto", groups)
    assert_close(actual, wanted)
    direct = fl.conv2d_grad_weight(
        x, dy, wanted.shape, padding=1, groups=groups, algorithm="direct"
    )
    assert_close(direct, wanted)


PLACES = {"corner": (0, 0), "last corner": (13, 13), "top": (0, 6), "right": (7, 13), "in": (6, 5)}


def assert_each_is_right(actual, wanted, without):
    """Values that hold an outlier may be as wrong as it is large, but the others may not."""
    assert not np.isfinite(actual[~np.isfinite(wanted)]).any()
    for chosen in wanted == without, abs(wanted) < 1e38:
        if chosen.any():
            assert_close(actual[chosen], wanted[chosen], 1e-3)


@pytest.mark.parametrize("value", [300, 3e3, 1e4, 1e5, 1e6, 1e12, -3e37, np.inf, np.nan])
@pytest.mark.parametrize("algorithm", ["direct", *TILES])
def test_an_outlier_spoils_only_the_taps_that_hold_it(algorithm, value):
    plain = normal(2, 32, 14, 14), normal(2, 32, 14, 14, seed=1)
    for which, (row, column), spread, hidden in itertools.product(
        (0, 1), PLACES.values(), (3, slice(None)), (False, True)
    ):
        arrays = [a.copy() for a in plain]
        if hidden:  # such as no-data pixels under a masked loss
            window = np.s_[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
            arrays[1 - which][1, :, *window] = 0
        _, without = weights_alone(*arrays, algorithm)
        arrays[which][1, spread, row, column] = value
        assert_each_is_right(*weights_alone(*arrays, algorithm), without)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [(3, {}), (5, {"padding": 2}), (3, {"stride": 2}), (3, {"dilation": 2, "groups": 2})],
)
def test_outliers_anywhere_in_sparse_data(kernel, options):
    """Zeros in the other factor hide an outlier from some taps of some channels."""
    x, w, dy = gradient_arrays((2, 32, 14, 14), 32, kernel, normal, **options)
    random, plain = np.random.default_rng(0), (relu(x), relu(dy - 0.5))
    (without,) = expected_gradients(plain[0], w, plain[1], of="w", **options)
    for number in range(120):
        x, dy = arrays = [a.copy() for a in plain]
        spoilt = arrays[number % 2]
        for _ in range(random.choice([1, 1, 3])):
            image, channel, *place = random.integers(spoilt.shape)
            channels = channel if number % 3 else slice(None)
            spoilt[image, channels, *place] = 10 ** random.uniform(2, 8)
        actual = fl.conv2d_grad_weight(x, dy, w.shape, algorithm="winograd6", **options)
        assert_each_is_right(actual, *expected_gradients(x, w, dy, of="w", **options), without)


@pytest.mark.parametrize("value", [1e5, 1e8])
@pytest.mark.parametrize("which", [0, 1])
def test_an_outlier_that_only_one_channel_of_the_other_factor_misses(which, value):
    arrays = normal(2, 32, 14, 14), normal(2, 32, 14, 14, seed=1)
    arrays[1 - which][1, 9, 5:8, 4:7] = 0
    _, without = weights_alone(*arrays, "winograd6")
    arrays[which][1, 3, 6, 5] = value
    assert_each_is_right(*weights_alone(*arrays, "winograd6"), without)


def test_the_flag_is_raised_by_nan_and_lowered_by_the_next_call():
    x, dy = normal(2, 32, 14, 14), normal(2, 32, 14, 14, seed=1)
    weights_alone(np.where(x > 3, np.nan, x), dy, "winograd4")
    assert fell_back()
    weights_alone(x, dy, "winograd4")
    assert not fell_back()


@pytest.mark.parametrize("value", [-9999, 1e12, np.nan])
def test_an_outlier_in_dy_reaches_only_its_own_window_of_dx(value):
    x, w, dy = gradient_arrays((1, 32, 14, 14), 32, make=normal, padding=1)
    (ordinary,) = expected_gradients(x, w, dy, of="x", padding=1)
    for place in PLACES.values():
        spoilt = dy.copy()
        spoilt[0, :, *place] = value
        actual = fl.conv2d_grad_input(spoilt, w, x.shape, padding=1, algorithm="winograd6")
        assert_each_is_right(actual, *expected_gradients(x, w, spoilt, of="x", padding=1), ordinary)


BAD = [
    ({"dy": normal(1, 6, 3, 4)}, ValueError, r"dy must have .* \(1, 6, 3, 3\), not \(1, 6, 3, 4\)"),
    ({"dy": normal(2, 6, 3, 3)}, ValueError, "dy must have the shape"),
    ({"dy": normal(6, 3, 3)}, ValueError, "dy must have the shape"),
    ({"dy": normal(1, 6, 3, 3, dtype="c8")}, TypeError, "dy must hold real numbers"),
    ({"shape": 5}, TypeError, "_shape must be a sequence"),
    ({"shape": (4, 5, 5)}, ValueError, "_shape must have 4 axes"),
    ({"shape": (1, 4, -1, 5)}, ValueError, "_shape must be at least 0"),
    ({"shape": (1, 4, 5.0, 5)}, TypeError, "_shape must be an integer"),
    ({"shape": (6, 4, 2**30, 2**30)}, ValueError, "_shape is too large"),
    ({"groups": 2}, ValueError, "x has 4 channels"),
    ({"algorithm": "fft"}, ValueError, "algorithm must be one of"),
    ({"stride": 3, "dy": normal(1, 6, 1, 1), "algorithm": "winograd"}, ValueError, "cannot serve"),
    ({"device": "cuda"}, ValueError, "device must be one of"),
    ({"out": normal(1, 1, 1, 1)}, ValueError, "out must have the result's shape"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_arguments_are_refused_before_native_code(monkeypatch, change, error, message):
    monkeypatch.setattr(Plan, "run", lambda *_: pytest.fail("native code ran"))
    (x, w, dy), options = gradient_arrays((1, 4, 5, 5), 6), dict(change)
    dy, shape = options.pop("dy", dy), options.pop("shape", None)
    with pytest.raises(error, match=message):
        fl.conv2d_grad_input(dy, w, shape or x.shape, **options)
    with pytest.raises(error, match=message):
        fl.conv2d_grad_weight(x, dy, shape or w.shape, **options)
