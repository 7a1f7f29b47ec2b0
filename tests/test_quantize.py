"""`fl.quantize`: the graphs that it writes, its samples, its options and its report."""

import pickle
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal
from network_helpers import classifier, make, peer
from numpy.testing import assert_allclose, assert_array_equal

import faltung as fl
from faltung.bench.int8 import distance
from faltung.formats.onnx import to_model
from faltung.quantization.preparation import prepare

X = normal(6, 3, 12, 12)
SAME, HALVE = "<pads = [1, 1, 1, 1]>", "<kernel_shape = [2, 2], strides = [2, 2]>"
NORM = "bias, shift, shift, variance"
WEIGHTS = {
    "first": normal(16, 3, 3, 3) / 5,
    "w": normal(16, 16, 3, 3, seed=1) / 12,
    "wide": normal(16, 32, 3, 3) / 17,
    "up": normal(16, 16, 2, 2) / 4,
    "grouped": normal(16, 8, 2, 2) / 3,
    "depthwise": normal(16, 1, 3, 3) / 3,
    "matrix": normal(16, 16) / 4,
    "bias": normal(16, seed=2),
    "shift": normal(16, seed=3),
    "variance": 1 + normal(16, seed=4) ** 2,
    "column": normal(16, 1, 1, seed=5),
    "row": normal(12, seed=6),
    "twice": np.float32([1, 1, 2, 2]),
    "zero": np.float32(0),
    "two": np.float32(2),
}
BODIES = {
    "residual": f"b = Conv{SAME}(a, w); c = Add(a, b); d = Relu(c); y = Conv(d, w, bias)",
    "unet": f"b = MaxPool{HALVE}(a); c = ConvTranspose<strides = [2, 2]>(b, up, bias);"
    "d = Concat<axis = 1>(a, c); y = Conv(d, wide)",
    "resize": "b = Resize(a, , twice); y = Conv(b, w)",
    "relu6": "b = Conv<group = 16>(a, depthwise); c = Clip(b, zero, two); y = Conv(c, w)",
    "clip shares a wider grid": f"b = Conv{SAME}(a, w); c = Clip(b, zero, two);"
    "d = Concat<axis = 1>(a, c); y = Conv(d, wide)",
    "silu": "b = Conv(a, w); c = Sigmoid(b); d = Mul(b, c); y = Conv(d, w)",
    "norms": f"b = Conv(a, w); c = BatchNormalization(b, {NORM}); d = Mul(column, c);"
    "e = Add(d, column); f = ConvTranspose<group = 2>(e, grouped, bias);"
    f"y = BatchNormalization(f, {NORM})",
    "not by channel": f"b = Conv{SAME}(a, w); y = Add(b, row)",
    "read twice": f"b = Conv(a, w); c = BatchNormalization(b, {NORM}); y = Add(b, c)",
    "dense": "b = GlobalAveragePool(a); c = Flatten(b); m = Transpose(matrix);"
    f"d = Gemm(c, m, bias); e = BatchNormalization(d, {NORM}); f = Relu(e); y = MatMul(f, matrix)",
}


def model(body, opset=17, outputs="float[N, A, B, C] y", **changes):
    outputs = "float[N, 16] y" if "Gemm" in body else outputs
    stem = f"s = Conv{SAME}(x, first, bias); a = Relu(s);"
    text = f"g (float[N, 3, H, W] x) => ({outputs}) {{ {stem} {body} }}"
    return make(text.replace(";", "\n"), opset, **WEIGHTS | changes)


def operators(net):
    return Counter(node.op for node in net.graph.nodes)


def grid(net, tensor):
    (node,) = (node for node in net.graph.nodes if tensor in node.outputs)
    return tuple(net.weights[name].item() for name in node.inputs[1:])


@pytest.fixture(scope="module")
def net():
    return fl.load(classifier())


@pytest.mark.parametrize("name", BODIES)
def test_the_file_is_standard_close_to_float32_and_the_same_in_onnx_runtime(name, tmp_path):
    net = fl.load(model(BODIES[name]))
    assert_close(fl.Network(prepare(net.graph))(X), net(X), 1e-5)
    qnet = fl.quantize(net, X)
    assert len(qnet.report.layers) == 1 + sum(map(BODIES[name].count, ("Conv", "Gemm", "MatMul")))
    qnet.save(path := tmp_path / "q.onnx")
    onnx.checker.check_model(path, full_check=True)
    y = fl.load(path)(X)
    assert 0 < distance(y, net(X)) < 0.04
    assert qnet.report.error == pytest.approx(distance(y, net(X)), rel=1e-3)
    assert distance(y, peer(path, optimize=False).run(None, {"x": X})[0]) < 0.003


@pytest.mark.parametrize(
    "name", ["residual", "unet", "resize", "relu6", "clip shares a wider grid"]
)
def test_onnx_runtime_fuses_every_convolution(name, tmp_path):
    import onnxruntime

    qnet = fl.quantize(fl.load(model(BODIES[name])), X, quantize_outputs=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(to_model(qnet.graph).SerializeToString(), options)
    fused = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert fused["QLinearConv"] == operators(qnet)["Conv"]


def test_norms_and_relus_vanish_and_the_logits_stay_float(net):
    qnet = fl.quantize(net, X)
    assert not {"BatchNormalization", "Relu"} & set(operators(qnet))
    assert qnet.graph.nodes[-1].op == "Gemm"
    assert fl.quantize(net, X, quantize_outputs=True).graph.nodes[-1].op == "DequantizeLinear"
    assert max(w.size for w in qnet.weights.values() if w.dtype == np.float32) == 16
    inner = [n.run({"x": X}, "features")["features"] for n in (qnet, net)]
    assert distance(*inner) < 0.03
    assert_array_equal(pickle.loads(pickle.dumps(qnet))(X), qnet(X))


def test_pooling_and_concatenation_share_their_inputs_grid():
    qnet = fl.quantize(fl.load(model(BODIES["unet"])), X)
    assert len({grid(qnet, name) for name in "abcd"}) == 1
    assert grid(qnet, "a")[1] > 0
    assert qnet.run({"x": X}, "a")["a"].min() == 0  # The ReLU has to stay.


def test_outputs_of_different_sizes_do_not_share_a_grid():
    body = f"b = Conv{SAME}(a, w); y = Concat<axis = 1>(a, b)"
    net = fl.load(model(body, w=WEIGHTS["w"] * 1000))
    assert distance(fl.quantize(net, X)(X)[:, :16], net(X)[:, :16]) < 0.03


def test_an_old_opset_is_raised():
    net = fl.load(model("b = Clip<min = 0.0, max = 2.0>(a); y = Conv(b, w)", opset=10))
    qnet = fl.quantize(net, X)
    onnx.checker.check_model(to_model(qnet.graph), full_check=True)
    assert {node.opset for node in qnet.graph.nodes} == {13}
    assert distance(qnet(X), net(X)) < 0.03


@pytest.mark.parametrize("size", [0, 1e-12, 1e-42])
def test_a_channel_without_weights_keeps_its_bias(size):
    net = fl.load(model("y = Conv(a, w, bias)", w=WEIGHTS["w"] * np.float32(size)))
    assert_allclose(fl.quantize(net, X)(X), net(X), rtol=1e-5)


def test_the_bias_makes_up_for_the_mean_error_of_the_weights():
    w = np.full((16, 16, 3, 3), 0.003, np.float32)  # These round to 0, beside the 1.
    w[:, 0, 0, 0] = 1
    net = fl.load(model("y = Conv(a, w)", w=w))
    lost = 0.003 * 143 * net.run({"x": X}, "a")["a"].mean()
    assert abs(np.mean(fl.quantize(net, X)(X) - net(X))) < lost / 10


def test_percentiles_leave_out_an_outlier(net):
    x = X.copy()
    x[0, 0, 0, 0] = 1000
    scale, zero_point = grid(fl.quantize(net, x, method="percentile", percentile=99), "x.rounded")
    ends = np.array([-zero_point, 255 - zero_point]) * scale
    assert_allclose(ends, np.percentile(x, [1, 99]), atol=0.15)
    assert grid(fl.quantize(net, x), "x.rounded")[0] == pytest.approx(np.ptp(x) / 255)


def test_a_sensitive_layer_shows_and_can_stay_float():
    first, w = WEIGHTS["first"].copy(), WEIGHTS["w"].copy()
    first[0], w[:, 0] = first[0] * 300, 0  # One loud channel, which the next layer ignores.
    body = "b = Conv(a, w); c = Relu(b); y = Conv(c, other)"
    net = fl.load(model(body, first=first, w=w, other=WEIGHTS["w"]))
    before = fl.quantize(net, X).report
    s, b, y = before
    assert b.own_error > 0.2 > 0.03 > max(s.own_error, y.own_error)
    assert y.error > 0.2
    for keep in "b", ["b"], 1, 0.1:
        report = fl.quantize(net, X, keep_float=keep).report
        assert [layer.quantized for layer in report] == [True, False, True]
        assert report.error < 0.03
    assert "float32" in repr(report)
    assert fl.quantize(net, X, keep_float=99).report.error < 1e-5


def test_samples_may_come_in_any_form(net):
    wanted = fl.quantize(net, X, method="percentile")(X)
    for samples in (x[None] for x in X), [{"x": X}], [[x] for x in X], [(X.astype(float),), X[:0]]:
        assert distance(fl.quantize(net, samples, method="percentile")(X), wanted) < 1e-3
    assert np.isfinite(fl.quantize(net, 0 * X)(X)).all()


def test_memory_does_not_follow_the_number_of_samples(net):
    def peak(count):
        tracemalloc.start()
        fl.quantize(net, (normal(1, 3, 48, 48, seed=i) for i in range(count)), method="percentile")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(100) - peak(4) < 96 * 3 * 48 * 48 * 4 / 4


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "empty"),
        ([X[:0]], {}, "empty"),
        ([X, X * np.nan], {}, "sample 1: input 'x' is not finite"),
        ([np.full(X.shape, 1e300)], {}, "not finite"),
        ([X * 5e37], {}, "tensor 'c' is not finite"),
        ([X[:, :2]], {}, "sample 0: .* must have shape"),
        ([X.astype(np.uint8)], {}, "must be float32"),
        ([(X, X)], {}, "2 parts"),
        ([{"a": X}], {}, "not one of the inputs"),
        ({"x": X}, {}, "iterable of inputs"),
        (X, {"method": "entropy"}, "method"),
        (X, {"winograd": "fast"}, "winograd"),
        (X, {"percentile": 0.999}, "percentile"),
        (X, {"keep_float": ["dd"]}, "Did you mean 'd'"),
        (X, {"keep_float": -1}, "at least 0"),
        (X, {"keep_float": True}, "names, a count"),
    ],
)
def test_bad_arguments(net, samples, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.quantize(net, samples, **options)


def test_networks_that_cannot_be_quantized(net):
    for other, message in [
        (fl.quantize(net, X), "already quantized"),
        (fl.load(make("g (float[N] x) => (float[N] y) { y = Relu(x) }")), "no convolution"),
        (fl.load(classifier(w2=np.full((16, 16, 3, 3), np.inf, np.float32))), "'d' are not finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.quantize(other, X)
