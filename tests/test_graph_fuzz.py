"""Random graphs against ONNX Runtime. `RandomGraph(seed).model` is the model of a failing case."""

import numpy as np
import pytest
from helpers import assert_close, set_band_cache, stored_as
from network_helpers import NETWORK_BOUND, peer
from random_graphs import RandomGraph

import faltung as fl
from faltung.cpu import memory

QUICK = 40
LAYOUTS = (
    lambda x: x,
    lambda x: stored_as(x, "NHWC"),
    lambda x: np.flip(np.flip(x).repeat(2, 3))[..., ::2],
)


@pytest.fixture(autouse=True)
def _dirty_results(monkeypatch):
    """Results start as NaN, so that memory left from the last run cannot supply right values."""
    empty = memory.empty

    def dirty(shape, dtype):
        array = empty(shape, dtype)
        array.view(np.uint8)[...] = 255
        return array

    monkeypatch.setattr(memory, "empty", dirty)


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, 1200))]
)
def test_a_random_graph_matches_onnx_runtime_with_any_threads(seed, monkeypatch):
    if seed % 2:  # Small tensors then run by bands, and by many of them.
        set_band_cache(monkeypatch, 8 << 10)
    graph = RandomGraph(seed)
    wanted = peer(graph.model).run(None, graph.feeds)
    feeds = {name: LAYOUTS[seed % 3](array) for name, array in graph.feeds.items()}
    algorithm = "winograd4" if seed % 5 == 4 else "auto"
    first, *others = (
        fl.load(graph.model, threads=threads, algorithm=algorithm).run(feeds)
        for threads in (1, 2, 5)
    )
    for (name, actual), right in zip(first.items(), wanted, strict=True):
        assert_close(actual, right, NETWORK_BOUND)
        assert [other[name].tobytes() for other in others] == [actual.tobytes()] * 2, name
