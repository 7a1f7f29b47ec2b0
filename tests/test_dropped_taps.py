"""Taps that cost nothing: those that see only padding, and zeros that fill Winograd pieces."""

import itertools

import numpy as np
import pytest
from helpers import (
    assert_close,
    expected,
    expected_gradients,
    expected_transposed,
    gradient_arrays,
    gradients,
    normal,
    run_script,
    small_integers,
)
from network_helpers import assert_matches, make
from test_kernels import FENCED_SCRATCH, needs_guard_pages

import faltung as fl
from faltung.cpu import memory
from faltung.cpu.convolution import Convolution
from faltung.cpu.jit.target import host
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Plan, View
from faltung.decomposition import decompose, transpose
from faltung.notation import parse_workload
from faltung.workload import Axis

# Among these, different taps are left in kernels of the same shape.
SIZES = [(1, 1), (2, 2), (1, 9), (9, 1), (2, 1), (1, 2), (3, 3), (4, 4), (9, 9), (1, 1)]
OPTIONS = [
    {"padding": 2},
    {"padding": 2, "stride": 2},
    {"padding": 6, "dilation": 3},
    {"padding": ((4, 0), (0, 4)), "stride": 3},
    {"padding": "same", "stride": 4},
]
# Kernels whose last piece is filled up, along one axis or both.
FILLED = [((3, 3), 2), ((7, 7), 2), ((5, 3), (2, 1)), ((3, 7), 1), ((5, 5), 3)]


def test_exactly_the_outer_taps_that_read_nothing_are_trimmed():
    for fields in itertools.product((1, 2, 5), (1, 3, 4), (1, 2, 3), (1, 3), *[range(-1, 8)] * 2):
        axis = Axis(*fields)
        if axis.output < 1:
            continue
        trimmed, first = axis.trimmed()
        reads, kept = (
            np.arange(a.kernel)[:, None] * a.dilation + np.arange(a.output) * a.stride - a.before
            for a in (axis, trimmed)
        )
        np.testing.assert_array_equal(kept, reads[first : first + trimmed.kernel])
        inside = (reads >= 0) & (reads < axis.size)
        assert inside[first : first + trimmed.kernel].sum() == inside.sum()
        if axis.stride == 1 and inside.any():
            assert inside[[first, first + trimmed.kernel - 1]].any(1).all()


@pytest.mark.parametrize("groups", [1, 19])
@pytest.mark.parametrize("options", OPTIONS)
def test_one_layer_keeps_the_weights_of_each_size_apart(options, groups):
    w = small_integers(19, 19 // groups, 5, 5)
    layer = fl.Conv2d(w, groups=groups, **options)
    for size in SIZES:
        x = small_integers(2, 19, *size)
        assert_close(layer(x), expected(x, w, groups=groups, **options))


@pytest.mark.parametrize("stride", [1, 2])
def test_each_phase_of_a_transposed_layer_drops_its_own_taps(stride):
    w, options = small_integers(19, 19, 7, 7), {"stride": stride, "padding": 3}
    for size in SIZES:
        x = small_integers(2, 19, *size)
        assert_close(fl.conv_transpose2d(x, w, **options), expected_transposed(x, w, **options))


def test_a_network_keeps_the_weights_of_each_size_apart():
    body = """a = Conv<auto_pad = "SAME_UPPER", strides = [4, 4]>(x, w)
        y = ConvTranspose<pads = [2, 2, 2, 2]>(a, w)"""
    text = f"g (float[1, 19, H, W] x) => (float[1, 19, R, C] y) {{ {body} }}"
    model = make(text, w=normal(19, 19, 5, 5))
    net = fl.load(model)
    for size in SIZES:
        assert_matches(model, {"x": normal(1, 19, *size)}, net)


@pytest.mark.parametrize("options", OPTIONS)
def test_dropped_taps_have_a_gradient_of_zero(options):
    for size in SIZES[:6]:
        arrays = gradient_arrays((2, 19, *size), 19, 5, **options)
        wanted = expected_gradients(*arrays, **options)
        for actual, reference in zip(gradients(*arrays, **options), wanted, strict=True):
            assert_close(actual, reference)


def test_a_huge_stride_makes_only_the_phases_that_taps_reach():
    assert [phase.first for phase in transpose(Axis(10**12, 3, 10**11, before=1))] == [
        0,
        1,
        10**11 - 1,
    ]


@pytest.mark.parametrize(("kernel", "stride"), FILLED)
def test_filled_pieces_match_the_reference(kernel, stride):
    """With 700 channels, a row of pieces is several blocks of the sum."""
    for inputs in 5, 700:
        x, w = normal(1, inputs, 13, 14), normal(19, inputs, *kernel)
        y = fl.conv2d(x, w, stride=stride, padding=1, algorithm="winograd4")
        assert_close(y, expected(x, w, stride=stride, padding=1))


def test_the_weights_of_filling_are_never_read():
    workload, dtype = parse_workload("1x16x13x13,k64,3x3,s2"), np.dtype(np.float32)
    kernels = Convolution(workload, dtype, host(), "winograd4")
    assert decompose(workload.height, kernels.choice.schedule.transforms[0].r).kernel == 4
    x, w = normal(*workload.input_shape), normal(*workload.weight_shape)
    packed, y = (
        memory.pages(kernels.packed_bytes).view(dtype),
        np.empty(workload.output_shape, dtype),
    )
    views = [View.of(a) for a in (x, w, packed.reshape(1, 1, 1, -1), y)]
    packed[:] = 1
    Plan(kernels.pack(*views[1:3], 1), 1).run()
    positions = packed.reshape(5, 5, -1)
    for last in positions[-1], positions[:, -1]:
        assert (last == 0).mean() > 0.3
        last[last == 0] = np.nan
    Plan(kernels.steps(*views, Epilogue(), 1), 1).run()
    x, w, y = (a.transpose(0, 3, 1, 2) for a in (x, w, y))
    assert_close(y, expected(x, w, stride=2))


@needs_guard_pages
def test_fewer_taps_stay_inside_arrays_and_scratch():
    loop = f"""
    for side, count in ("start", 1), ("end", 3):
        for kernel, stride in {FILLED[:3]}:
            check((2, 19, 13, 14), (19, 19, *kernel), "winograd4", count, stride=stride, padding=1)
        for options in {OPTIONS}:
            for size in {SIZES[:4]}:
                arrays = gradient_arrays((2, 19, *size), 19, 5, **options)
                x, w, dy, dw = (beside_guard_page(a, side) for a in (*arrays, arrays[1]))
                assert_close(fl.conv2d(x, w, threads=count, **options), expected(x, w, **options))
                fl.conv2d_grad_weight(x, dy, w.shape, threads=count, out=dw, **options)
                assert_close(dw, *expected_gradients(*arrays, of="w", **options))
    """
    run_script(FENCED_SCRATCH + loop)
