"""Counts that guard speed: steps launched, copies made and arena bytes."""

import itertools
import math

import numpy as np
import pytest
from helpers import normal, set_band_cache
from hypothesis import given
from hypothesis import strategies as st
from network_helpers import assert_matches, make

import faltung as fl
from faltung.bench.tiled import small_unet
from faltung.cpu.views import View
from faltung.runtime import engine
from faltung.runtime.arena import assign_offsets

IMAGE = 1, 16, 12, 12
WEIGHTS = {
    "w": normal(16, 16, 1, 1) / 4,
    "v": normal(16, 16, 1, 1, seed=1) / 4,
    "depthwise": normal(16, 1, 3, 3),
    "c": 1 + normal(16) ** 2,
    "half": np.float32(0.5),
    "pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1]),
}


@pytest.fixture
def lower(monkeypatch):
    """Check a graph of `x` against ONNX Runtime, and return its lowering."""
    made, lowering = [], engine.Lowering
    monkeypatch.setattr(engine, "Lowering", lambda *a: made.append(lowering(*a)) or made[-1])

    def run(body, outputs="y"):
        ports = ", ".join(f"float[?, ?, ?, ?] {name}" for name in outputs)
        text = f"g (float{list(IMAGE)} x) => ({ports}) {{ {body.replace(';', ' ')} }}"
        assert_matches(make(text, **WEIGHTS), {"x": normal(*IMAGE)})
        return made[-1]

    return run


def steps(lowering):
    return sum(len(piece.steps) for piece in lowering.pieces)


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w, c); b = BatchNormalization(a, c, c, c, c); d = Add(b, x); y = Relu(d)",
        "a = Pad(x, pads); b = Conv(a, w); y = Mul(b, half)",
        "a = Conv(x, w); b = Sigmoid(a); y = Mul(a, b)",
        "a = Conv(x, w); b = Relu(a); y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)",
        "a = Mul(x, half); b = Tanh(a); y = Add(b, x)",
        "a = Conv(x, w); y = Transpose<perm = [0, 2, 3, 1]>(a)",
    ],
)
def test_fused_nodes_are_one_step_with_nothing_stored_between(lower, body):
    lowering = lower(body)
    assert (steps(lowering), lowering.arena_bytes) == (1, 0)


def test_a_tensor_that_is_also_an_output_is_not_fused_away(lower):
    assert steps(lower("a = Conv(x, w); b = Mul(a, half); y = Relu(b)", outputs="ay")) == 2


def test_producers_write_into_nested_concatenations(lower):
    body = "a = Conv(x, w); b = Conv(x, v); d = Concat<axis = 1>(a, b); e = Conv(a, v);"
    lowering = lower(body + "f = Concat<axis = 1>(e, d); y = Relu(f)")
    assert (steps(lowering), lowering.arena_bytes) == (4, 3 * 4 * math.prod(IMAGE))


def test_a_tensor_that_is_concatenated_twice_is_copied_once(lower):
    assert steps(lower("a = Conv(x, w); y = Concat<axis = 1>(a, a)")) == 2


def test_a_chain_of_layers_takes_the_room_of_two_tensors(lower):
    body = ";".join(f"{b} = Conv({a}, w)" for a, b in itertools.pairwise("xabdefgy"))
    assert lower(body).arena_bytes == 2 * 4 * math.prod(IMAGE)


@pytest.mark.parametrize(("l2", "count"), [(4 << 10, 1), (1 << 20, 3)])
def test_a_bottleneck_runs_by_bands_only_if_it_overflows_the_cache(lower, monkeypatch, l2, count):
    set_band_cache(monkeypatch, l2)
    monkeypatch.setenv("FALTUNG_NUM_THREADS", "2")
    body = "a = Conv(x, w); b = Conv<group = 16, pads = [1, 1, 1, 1]>(a, depthwise); y = Conv(b, v)"
    assert steps(lower(body)) == count


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 9), st.integers(0, 4)), max_size=30))
def test_blocks_that_live_at_once_never_overlap(blocks):
    lifetimes = {i: (size, first, first + span) for i, (size, first, span) in enumerate(blocks)}
    offsets, total = assign_offsets(lifetimes, 64)
    assert all(offset % 64 == 0 for offset in offsets.values())
    for time in range(14):
        owners = np.zeros(total, int)
        for key, (size, first, last) in lifetimes.items():
            assert offsets[key] + size <= total
            owners[offsets[key] :][:size] += first <= time <= last
        assert (owners <= 1).all()


@given(st.data())
def test_a_view_reshapes_exactly_when_numpy_needs_no_copy(data):
    sizes = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
    array = np.arange(math.prod(sizes)).reshape(sizes)
    array = array[tuple(np.s_[:: data.draw(st.sampled_from([1, 1, 1, 2, -1]))] for _ in sizes)]
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    for a, b in itertools.product(range(1, 13), repeat=2):
        if array.size % (a * b) == 0:
            shape = a, array.size // (a * b), b
            view, wanted = View.of(array).reshaped(shape), array.reshape(shape)
            assert (view is not None) == np.shares_memory(wanted, array)
            if view is not None:
                strides = [stride * array.itemsize for stride in view.strides]
                assert (np.lib.stride_tricks.as_strided(array, view.shape, strides) == wanted).all()


@pytest.mark.parametrize("size", [(184, 184), (88, 696)])
def test_a_planar_layer_shares_its_step_with_a_pooling(size):
    graph = small_unet(4, (4, 4, 4, 4))
    x = np.random.default_rng(0).standard_normal((1, 4, *size), np.float32)
    net = fl.Network(graph)
    assert any("planar" in row.algorithm and "Pool" in row.operation for row in net.profile(x))
    expected = fl.Network(graph, algorithm="im2col")(x)
    np.testing.assert_allclose(net(x), expected, atol=2e-5 * np.abs(expected).max())
