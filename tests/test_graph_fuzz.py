"""Random graphs against ONNX Runtime. `RandomGraph(seed).model` is the model of a failing case."""

import numpy as np
import pytest
from helpers import assert_close, set_band_cache, stored_as
from network_helpers import NETWORK_BOUND, peer
from random_graphs import RandomGraph
from wide_graphs import WideGraph, seeds

import faltung as fl
from faltung.cpu import memory
from faltung.cpu.jit.target import runnable_isas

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


@pytest.mark.parametrize("seed", seeds(40, 1200))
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


def run_with_any_threads(model, x, seed, monkeypatch):
    """The outputs, under an instruction set and a size of cache that follow from the seed."""
    isas = runnable_isas()
    monkeypatch.setenv("FALTUNG_ISA", isas[seed // 3 % len(isas)])
    if seed % 2:
        set_band_cache(monkeypatch, 64 << 10)
    feeds = {"x": LAYOUTS[seed // 7 % 3](x)}
    nets = [fl.load(model, threads=threads) for threads in (1, 3, 7)]
    first, *others = (net.run(feeds) for net in nets)
    for name, y in first.items():
        assert [other[name].tobytes() for other in others] == [y.tobytes()] * 2, name
    if seed % 4 == 0:
        empty = nets[1].run({"x": x[:0]})
        assert [y.shape for y in empty.values()] == [y[:0].shape for y in first.values()]
    return list(first.values())


@pytest.mark.parametrize("seed", seeds(3, 1200))
def test_narrow_and_sparse_graphs_match_onnx_runtime(seed, monkeypatch):
    graph, dtype = WideGraph(seed), np.float64 if seed % 5 == 3 else np.float32
    wanted = peer(graph.model, optimize=False).run(None, graph.feeds)
    results = run_with_any_threads(graph.in_type(dtype), graph.feeds["x"], seed, monkeypatch)
    for actual, right in zip(results, wanted, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, right, NETWORK_BOUND)


@pytest.mark.parametrize("seed", seeds(1, 300))
def test_quantized_graphs_match_onnx_runtime(seed, monkeypatch, tmp_path):
    graph = WideGraph(seed)
    fl.quantize(fl.load(graph.model), [graph.feeds]).save(path := tmp_path / "q.onnx")
    wanted = peer(path, optimize=False).run(None, graph.feeds)
    results = run_with_any_threads(path, graph.feeds["x"], seed, monkeypatch)
    for actual, right in zip(results, wanted, strict=True):
        # A sum that lies halfway between two codes may round either way, and later layers see that.
        assert np.linalg.norm(actual - right) <= 0.02 * np.linalg.norm(right)
