"""Random layers for the special kernels, in every direction, against the reference."""

import random

import numpy as np
import pytest
from helpers import (
    assert_right,
    expected,
    expected_gradients,
    expected_sums,
    gradients,
    random_bytes,
    small_integers,
    stored_as,
)
from numpy.testing import assert_array_equal
from wide_graphs import FAMILIES, seeds

import faltung as fl
from faltung.cpu.jit.target import runnable_isas


@pytest.mark.parametrize("seed", seeds(3, 1500))
def test_narrow_sparse_and_widely_padded_layers(seed, monkeypatch):
    rng, family = random.Random(seed), list(FAMILIES)[seed % 3]
    monkeypatch.setenv("FALTUNG_ISA", rng.choice(runnable_isas()))
    channels, least, most = FAMILIES[family]
    groups, dtype = rng.choice([1, 1, 1, 2, 3]), rng.choice([np.float32] * 3 + [np.float64])
    inputs, outputs = (max(1, rng.choice(channels) // groups) for _ in range(2))
    outputs *= rng.choice([1, 1, 8]) if family == "narrow" else 1
    kernel = [rng.choice([1, 1, 3] if family == "sparse" else [1, 2, 3, 3, 5, 7]) for _ in "hw"]
    stride, dilation = ([rng.choice([1, 1, 1, 2, far]) for _ in "hw"] for far in (4, 9))
    sizes, padding = [rng.randint(least, most) for _ in "hw"], []
    for size, taps, step in zip(sizes, kernel, dilation, strict=True):
        span = (taps - 1) * step + 1
        before = rng.choice([0, span // 2, rng.randint(0, span)])
        padding.append((before, max(rng.choice([0, span // 2]), span - size - before)))
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    algorithm = rng.choice(["auto", "direct"])
    how = {"threads": rng.choice([1, 3, 7]), "algorithm": algorithm}

    def in_any_order(array):
        return stored_as(array, rng.choice(["NCHW", "NHWC", "NCHW", "NHWC", "CHWN", "NCWH"]))

    x = small_integers(rng.randint(1, 2), groups * inputs, *sizes, dtype=dtype)
    x = np.maximum(x - rng.randint(0, 3), 0) if family == "sparse" else x
    w, bias = small_integers(groups * outputs, inputs, *kernel), small_integers(groups * outputs)
    dy = small_integers(*expected(x, w, **options).shape, dtype=dtype)
    epilogue = {"residual": in_any_order(dy), "activation": "relu"} if seed % 2 else {}
    wanted = expected(x, w, bias, **options, **epilogue)
    y = in_any_order(np.full_like(dy, np.nan))
    fl.conv2d(in_any_order(x), w, bias, out=y, **options, **epilogue, **how)
    assert_right(y, wanted, algorithm)

    if seed % 4 == 0:
        x, w = random_bytes(*x.shape), random_bytes(*w.shape, dtype=np.int8)
        sums = fl.conv2d_int8(in_any_order(x), w, x_zero_point=7, **options, **how)
        assert_array_equal(sums, expected_sums(x, w, x_zero_point=7, **options))
    else:
        found = gradients(in_any_order(x), w, in_any_order(dy), **options, **how)
        for actual, right in zip(found, expected_gradients(x, w, dy, **options), strict=True):
            assert_right(actual, right, algorithm)
