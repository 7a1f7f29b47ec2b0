"""Direct layers skip inputs that are zero, and give the bits of the dense sum."""

import numpy as np
import pytest
from helpers import assert_close, expected, fact, normal, run_script, small_integers
from test_kernels import FENCED_SCRATCH, needs_guard_pages

import faltung as fl
from faltung.cpu import memory
from faltung.cpu.convolution import Convolution
from faltung.cpu.jit.target import host
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Plan, View
from faltung.notation import parse_workload

# Several sweeps on every instruction set. What is left over after them is always dense.
OUTPUTS = 768


class Layer:
    """A direct layer on NHWC arrays whose packed weights are open to change."""

    def __init__(self, text, dtype=np.float32):
        self.workload, dtype = parse_workload(text), np.dtype(dtype)
        self.kernels = Convolution(self.workload, dtype, host(), "direct")
        assert self.kernels.choice.schedule.skips
        self.w = normal(*self.workload.weight_shape, dtype=dtype)
        self.packed = memory.empty((1, 1, 1, self.kernels.packed_bytes // dtype.itemsize), dtype)
        Plan(self.kernels.pack(View.of(self.w), View.of(self.packed), 2), 2).run()
        self.panels, self.flags = np.split(self.packed[0, 0, 0], [-self.kernels.algorithm.panels])

    def __call__(self, x, threads):
        y = np.empty(self.workload.output_shape, x.dtype)
        views = map(View.of, (x, self.w, self.packed, y))
        Plan(self.kernels.steps(*views, Epilogue(), threads), threads).run()
        return y


def bits(array):
    return np.where(np.isnan(array), np.nan, array).view(f"u{array.itemsize}")


def patchy(shape, dtype):
    """Rows from all zeros to none, with zeros of both signs."""
    x = normal(*shape, dtype=dtype)
    shares = np.linspace(-0.2, 1.2, shape[1])[:, None, None]
    return x * (np.random.default_rng(0).random(shape) < shares)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_under_zeros_are_read_only_in_dense_regions(isa, dtype):
    layer = Layer(f"2x70x20x20,k{OUTPUTS},1x1", dtype)
    x = normal(2, 20, 20, 70, dtype=dtype)
    x[0], x[..., 66] = np.maximum(x[0], 0) * (x[0] > 0.5), -0.0
    wanted = layer(x, 2)
    layer.panels.reshape(len(layer.flags), 70, -1)[:, 66] = np.nan
    sparse, dense = layer(x, 1)
    np.testing.assert_array_equal(sparse[..., :512], wanted[0, ..., :512])
    assert np.isnan(dense).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_skipping_changes_no_bit(isa, dtype):
    for text in "1x64x30x9,k{},1x1", "2x70x19x7,k{},3x3,p1", "1x191x23x5,k{},2x3,s2,p3,d2":
        layer = Layer(text.format(OUTPUTS), dtype)
        x = patchy(layer.workload.input_shape, dtype)
        x[0, 3, 1, 5], x[0, 5, 3, -1], x[0, -3, 3, 0] = np.nan, np.inf, -np.inf
        results = [layer(x, threads) for threads in (1, 2, 3, 7, 64)]
        layer.flags[:] = np.nan  # which forbids skipping
        dense = layer(x, 1)
        assert 0 < np.isfinite(dense).mean() < 1
        for y in results:
            np.testing.assert_array_equal(bits(y), bits(dense))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_spoils_its_outputs_even_under_zeros(value):
    x, w = np.zeros((1, 70, 5, 5), np.float32), normal(OUTPUTS, 70, 1, 1)
    for output, channel in (0, 0), (300, 69), (OUTPUTS - 1, 64):
        spoilt = w.copy()
        spoilt[output, channel] = value
        for threads in 1, 7:
            y = fl.conv2d(x, spoilt, algorithm="direct", threads=threads)
            assert (np.isnan(y[0]) == (np.arange(OUTPUTS) == output)[:, None, None]).all()


def test_the_epilogue_and_a_ragged_rest_match_the_reference(isa):
    x, w = np.maximum(normal(2, 100, 9, 8) - 0.3, 0), normal(OUTPUTS + 23, 100, 3, 3)
    bias, residual = normal(len(w)), normal(2, len(w), 9, 8)
    options = {"padding": 1, "activation": "relu"}
    layer = fl.Conv2d(w, bias, algorithm="direct", threads=3, **options)
    assert "skipping zeros" in fact(layer.explain(x.shape), "algorithm")
    assert_close(layer(x, residual=residual), expected(x, w, bias, residual=residual, **options))


def test_a_transposed_layer_skips_zeros_too():
    x, w = np.maximum(small_integers(1, 70, 6, 5), 0), small_integers(70, OUTPUTS, 1, 1)
    y = fl.conv_transpose2d(x, w, algorithm="direct")
    np.testing.assert_array_equal(y, expected(x, w.transpose(1, 0, 2, 3)))


@needs_guard_pages
def test_skipping_stays_inside_arrays_and_scratch():
    loop = """
    from faltung.conv import one_shot

    one_shot.workspace = lambda size: beside_guard_page(np.full(size, 255, np.uint8), side)
    rng = np.random.default_rng(0)
    for number in range(24):
        side, inputs = ("end", "start")[number % 3 == 0], int(rng.choice([64, 65, 127, 130]))
        x = np.maximum(small_integers(1, *rng.integers(3, 9, 2).tolist(), inputs) - 1, 0)
        w = small_integers(256 + 7 * (number % 2), inputs, *rng.integers(1, 4, 2).tolist())
        padding, count = int(rng.integers(3)), int(rng.choice([1, 3, 7]))
        wanted = expected(x.transpose(0, 3, 1, 2), w, padding=padding).astype(np.float32)
        x, y = (
            beside_guard_page(a, side).transpose(0, 3, 1, 2)
            for a in (x, wanted.transpose(0, 2, 3, 1) + 1)
        )
        fl.conv2d(x, w, padding=padding, algorithm="direct", threads=count, out=y)
        np.testing.assert_array_equal(y, wanted)
    """
    run_script(FENCED_SCRATCH + loop)
