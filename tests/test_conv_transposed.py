import itertools
import sys

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_right,
    expected_transposed,
    normal,
    run_script,
    small_integers,
    stored_as,
)
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from torch.nn import functional

import faltung as fl
from faltung.cpu.plan import Plan
from faltung.schedule import ALGORITHMS


@st.composite
def axes(draw, *, transformable):
    """An axis with a result. Winograd needs two taps in a phase."""
    stride, dilation = (
        draw(st.sampled_from([2, 2, 1, 3, 4, 5])),
        draw(st.sampled_from([1, 1, 2, 3])),
    )
    kernel = draw(st.integers(2 * stride, 2 * stride + 2) if transformable else st.integers(1, 6))
    size, extra = draw(st.integers(1, 14)), draw(st.integers(0, max(stride, dilation) - 1))
    spare = (size - 1) * stride + (kernel - 1) * dilation + extra
    before = draw(st.integers(0, min(spare, 5)))
    return (
        size,
        kernel,
        stride,
        dilation,
        extra,
        (before, draw(st.integers(0, min(spare - before, 5)))),
    )


def in_pytorch(x, w, bias, padding, **options):
    """PyTorch has only even padding, so this crops its whole result."""
    y = functional.conv_transpose2d(
        *(torch.from_numpy(a).double() for a in (x, w, bias)), **options
    )
    (top, bottom), (left, right) = padding
    return y.numpy()[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]


def check_a_random_layer(data, algorithm, device="cpu"):
    types = ["f4", "f4", "f8" if device == "cpu" else "f4"]
    draw = data.draw
    both = (
        draw(axes(transformable=algorithm.startswith("winograd"))),
        draw(axes(transformable=False)),
    )
    size, kernel, stride, dilation, extra, padding = zip(*both, strict=True)
    options = {"stride": stride, "dilation": dilation, "output_padding": extra, "padding": padding}
    groups = options["groups"] = draw(st.sampled_from([1, 1, 2, 5, 40]))
    inputs, outputs = (draw(st.integers(1, 70 // groups)) for _ in range(2))
    dtype, order = (
        draw(st.sampled_from(types)),
        draw(st.sampled_from(["NCHW", "NHWC"])),
    )
    x = small_integers(draw(st.integers(1, 2)), groups * inputs, *size, dtype=dtype)
    w, bias = small_integers(groups * inputs, outputs, *kernel), small_integers(groups * outputs)
    wanted = in_pytorch(x, w, bias, **options)
    if draw(st.booleans()):
        options["residual"] = stored_as(small_integers(*wanted.shape, seed=1), order)
        wanted = wanted + options["residual"]
    assume(wanted.any())  # The bound is relative to the largest output.
    assert_array_equal(expected_transposed(x, w, bias, **options), wanted)

    y = stored_as(np.full(wanted.shape, np.nan, dtype), order)
    options |= {"algorithm": algorithm, "threads": draw(st.sampled_from([1, 2, 5]))}
    options["device"] = device
    try:
        fl.conv_transpose2d(stored_as(x, order), w, bias, out=y, **options)
    except ValueError as error:
        # The padding may cut off every phase that has taps to transform.
        assume(not ("cannot serve" in str(error) and wanted.shape[2] < stride[0]))
        raise
    assert_right(y, wanted, algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(data=st.data())
def test_random_layers_match_the_reference_and_pytorch(algorithm, data):
    check_a_random_layer(data, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=100, phases=[Phase.generate])
@given(data=st.data())
def test_many_random_layers(algorithm, data):
    check_a_random_layer(data, algorithm)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 6])
def test_tiny_maps_where_phases_are_empty_or_unreached(order, groups):
    for size, kernel, stride, cut in itertools.product((1, 2), (1, 2, 3), range(1, 6), (0, 1, 2)):
        if (size - 1) * stride + kernel > cut:
            x, bias = small_integers(2, 6, size, 3), small_integers(6)
            w = small_integers(6, 6 // groups, kernel, kernel)
            options = {"stride": stride, "padding": ((cut, 0), (0, cut)), "groups": groups}
            y = fl.conv_transpose2d(stored_as(x, order), w, bias, algorithm="direct", **options)
            assert_array_equal(y, in_pytorch(x, w, bias, **options))


@pytest.mark.parametrize("padding", ["same", "same_lower", "valid", 1, (0, 1), ((0, 2), (1, 0))])
@pytest.mark.parametrize("kernel", [(3, 4), (1, 2)])
def test_it_is_the_transpose_of_conv2d_for_every_form_of_padding(padding, kernel):
    x, w = small_integers(1, 6, 5, 4), small_integers(6, 6, *kernel)
    options = {"stride": (2, 3), "padding": padding, "algorithm": "direct"}
    y = fl.conv_transpose2d(x, w, **options)
    if padding in ("same", "same_lower"):
        assert y.shape == (1, 6, 10, 12)
    probe = small_integers(*y.shape, seed=1)
    assert (y * probe).sum() == (x * fl.conv2d(probe, w, **options)).sum()


@pytest.mark.parametrize("kernel", [1, 3])
def test_layouts_and_the_whole_epilogue(kernel):
    x, w, bias = normal(2, 6, 5, 4), normal(6, 5, kernel, kernel), normal(10)
    options = {"stride": 2, "padding": "same", "groups": 2, "activation": "prelu", "alpha": -bias}
    residual = normal(2, 10, 10, 8)
    wanted = expected_transposed(x, w, bias, residual=residual, **options)
    x, residual, wanted = (a.transpose(0, 2, 3, 1).copy() for a in (x, residual, wanted))
    options |= {"layout": "NHWC", "weight_layout": "HWOI", "residual": residual, "out": residual}
    assert fl.conv_transpose2d(x, w.transpose(2, 3, 1, 0).copy(), bias, **options) is residual
    assert_close(residual, wanted)


def test_an_empty_batch_gives_an_empty_result():
    assert fl.conv_transpose2d(normal(0, 4, 3, 3), normal(4, 5, 2, 2), stride=2).shape == (
        0,
        5,
        6,
        6,
    )


@pytest.mark.parametrize(
    ("algorithm", "groups", "kernel"),
    [
        ("auto", 1, 2),
        ("auto", 1, 3),
        ("auto", 48, 4),
        ("im2col", 1, 3),
        ("winograd4", 1, 3),
        ("winograd4", 1, 4),
    ],
)
def test_same_bits_for_any_threads_and_layout(algorithm, groups, kernel):
    x, w = normal(2, 48, 37, 41), normal(48, 48 // groups, kernel, kernel)
    options = {"stride": 2, "padding": 1, "groups": groups}
    first = fl.conv_transpose2d(x, w, threads=1, algorithm=algorithm, **options)
    assert_close(first, in_pytorch(x, w, np.zeros(48), ((1, 1), (1, 1)), stride=2, groups=groups))
    for threads, order in itertools.product((2, 3, 8), ("NCHW", "NHWC")):
        y = stored_as(np.full_like(first, np.nan), order)
        fl.conv_transpose2d(
            stored_as(x, order), w, threads=threads, algorithm=algorithm, out=y, **options
        )
        assert y.tobytes() == first.tobytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_access_beyond_either_end_of_any_array():
    run_script("""
        import itertools

        layers = [(1, 3, "direct"), (1, 1, "direct"), (9, 3, "direct"), (1, 4, "winograd4")]
        for layer, order, side in itertools.product(layers, ["NCHW", "NHWC"], ["start", "end"]):
            print(layer, order, side, flush=True)
            groups, kernel, algorithm = layer
            x, w = small_integers(1, 9, 5, 7), small_integers(9, 9 // groups, kernel, kernel)
            x[0, :, -1, -1] = 9999  # So that Winograd's guard reads the raw arrays too.
            bias, residual = small_integers(9), small_integers(1, 9, 10, 14)
            options = {"stride": 2, "padding": "same", "groups": groups}
            wanted = expected_transposed(x, w, bias, residual=residual, **options)
            axes = ["NCHW".index(letter) for letter in order]
            x, residual, out = (
                beside_guard_page(a.transpose(axes), side) for a in (x, residual, residual)
            )
            w, bias = beside_guard_page(w, side), beside_guard_page(bias, side)
            options |= {"layout": order, "algorithm": algorithm}
            fl.conv_transpose2d(x, w, bias, residual=residual, out=out, **options)
            assert_right(out, wanted.transpose(axes), algorithm)
    """)


BAD = [
    ({"x": normal(1, 6, 3, 3)}, ValueError, "x has 6 channels.* needs 4"),
    ({"x": normal(1, 4, 0, 3)}, ValueError, "height: the size"),
    ({"bias": normal(4)}, ValueError, r"bias must have shape \(6,\)"),
    ({"groups": 2, "bias": normal(6)}, ValueError, r"bias must have shape \(12,\)"),
    ({"groups": 3}, ValueError, "4 input channels into 3"),
    ({"padding": (0, 3)}, ValueError, "width: the padding would leave"),
    ({"output_padding": -1}, ValueError, "output_padding must be at least 0"),
    ({"output_padding": 0.5}, TypeError, "output_padding must be an integer"),
    ({"output_padding": 2, "stride": 2}, ValueError, "output_padding must be below"),
    ({"output_padding": 1, "stride": 2, "padding": "same"}, ValueError, "fixes the size"),
    ({"stride": 2**30}, ValueError, "the result is too large"),
    ({"stride": 3, "algorithm": "winograd"}, ValueError, "cannot serve"),
    ({"residual": normal(1, 6, 3, 3)}, ValueError, "residual must have the result's shape"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_arguments_are_refused_before_native_code(monkeypatch, change, error, message):
    monkeypatch.setattr(Plan, "run", lambda *_: pytest.fail("native code ran"))
    with pytest.raises(error, match=message):
        fl.conv_transpose2d(**{"x": normal(1, 4, 3, 3), "w": normal(4, 6, 3, 3), **change})


@pytest.mark.parametrize(("groups", "outputs"), [(3, 1), (70, 1), (9, 2)])
def test_winograd_phases_beside_a_depthwise_one(isa, groups, outputs):
    """Their panels may be equally wide, but only the depthwise ones span groups."""
    x, w = small_integers(1, groups, 8, 16), small_integers(groups, outputs, 3, 3)
    options = {"stride": 2, "groups": groups}
    for threads in 1, 5:
        y = fl.conv_transpose2d(x, w, algorithm="winograd4", threads=threads, **options)
        assert_close(y, expected_transposed(x, w, **options))
