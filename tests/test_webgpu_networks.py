"""Whole networks on WebGPU, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, normal
from network_helpers import NETWORK_BOUND, assert_matches, classifier, make, peer
from random_graphs import RandomGraph
from test_graph_fuzz import LAYOUTS
from webgpu_helpers import GPU, devices

import faltung as fl
from faltung.bench import networks

QUICK = 6


def on_the_cpu(net, feeds):
    steps = net.profile(feeds)
    return [step.operation for step in steps if not step.native or "CPU" in step.algorithm]


@pytest.mark.parametrize("name", ["resnet18", "unet"])
def test_a_whole_network_is_one_submission(name, monkeypatch):
    path, feeds = networks.onnx_file(name, (1, 3, 32, 32)), {}
    net = fl.load(path, **GPU)
    feeds[net.inputs[0].name] = normal(1, 3, 32, 32)
    assert_matches(path, feeds, net)
    queue, submissions = devices.default_device().gpu.queue, []
    submit = queue.submit
    monkeypatch.setattr(queue, "submit", lambda work: submissions.append(submit(work)))
    monkeypatch.setattr("faltung.cpu.plan.Plan.run", lambda *_: pytest.fail("the CPU computed"))
    assert_matches(path, feeds, net)
    assert len(submissions) == 1


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, 300))]
)
def test_a_random_graph_matches_onnx_runtime(seed):
    graph = RandomGraph(seed)
    feeds = {name: LAYOUTS[seed % 3](array) for name, array in graph.feeds.items()}
    net = fl.load(graph.model, algorithm="winograd4" if seed % 5 == 4 else "auto", **GPU)
    results = net.run(feeds).values()
    for actual, wanted in zip(results, peer(graph.model).run(None, graph.feeds), strict=True):
        assert_close(actual, wanted, NETWORK_BOUND)


def test_the_other_kernels():
    text = """g (float[2, 6, 9, 7] x) => (float[] y, float[] z, float[] p) {
        big = Resize<mode = "linear">(x, , scales)
        pooled = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(big)
        both = Concat<axis = 1>(pooled, x)
        flat = Flatten(both)
        y = Softmax(flat)
        turned = Transpose<perm = [0, 1, 3, 2]>(x)
        z = MatMul(x, turned)
        p = Pow(x, exponents)
    }"""
    model = make(text, scales=np.float32([1, 1, 2, 2]), exponents=np.arange(7, dtype="f4"))
    net, feeds = fl.load(model, **GPU), {"x": normal(2, 6, 9, 7)}
    assert_matches(model, feeds, net)
    assert not on_the_cpu(net, feeds)


def test_nan_wins_a_maximum():
    text = """g (float[1, 1, 2, 4] x) => (float[] pooled, float[] rows) {
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        rows = ReduceMax<axes = [3]>(x)
    }"""
    x = np.float32([[[[1, np.nan, -3, -4], [5, 6, -7, -8]]]])
    pooled, rows = fl.load(make(text), **GPU)(x)
    np.testing.assert_array_equal([pooled.ravel(), rows.ravel()], [[np.nan, -3], [np.nan, 6]])


def test_more_operands_than_bindings():
    names = [f"w{i}" for i in range(10)]
    text = f"g (float[3, 4] x) => (float[] y) {{ y = Sum(x, {', '.join(names)}) }}"
    feeds = {name: normal(3, 4, seed=i) for i, name in enumerate(["x", *names])}
    net = fl.load(make(text, **{name: feeds[name] for name in names}), **GPU)
    assert_close(net.run(feeds)["y"], sum(feeds.values()))


def test_what_has_no_kernel_runs_on_the_cpu_and_the_profile_shows_it():
    text = """g (float[1, 4, 6, 6] x) => (float[] y, uint8[] q) {
        a = Conv(x, w)
        q = QuantizeLinear(a, scale, zero)
        b = DequantizeLinear(q, scale, zero)
        c = Add(a, b)
        d = Softmax(c)
        e = Det(d)
        y = Relu(e)
    }"""
    model = make(text, w=normal(4, 4, 3, 3), scale=np.float32(0.25), zero=np.uint8(128))
    net, feeds = fl.load(model, **GPU), {"x": normal(1, 4, 6, 6)}
    for actual, wanted in zip(net.run(feeds).values(), fl.load(model)(feeds["x"]), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)
    moved = " ".join(on_the_cpu(net, feeds))
    assert [op in moved for op in ("Quantize", "Det", "Conv", "Softmax")] == [1, 1, 0, 0]
    assert "on the CPU" in repr(net.profile(feeds))


def test_float64_is_refused():
    net = fl.load(make("g (double[4] x) => (double[4] y) { y = Relu(x) }"), **GPU)
    with pytest.raises(TypeError, match="no float64"):
        net(np.ones(4))


def test_threads_sizes_and_new_weights():
    net, cpu = fl.load(classifier(), **GPU), fl.load(classifier())
    images = [normal(1, 3, size, 9) for size in (8, 20, 9, 8)]
    for _ in range(2):
        with ThreadPoolExecutor(4) as threads:
            for x, y in zip(images, threads.map(net, images), strict=True):
                assert_close(y, cpu(x))
        net.weights["w2"] = cpu.weights["w2"] = -net.weights["w2"]
