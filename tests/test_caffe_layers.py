"""Each Caffe layer against a NumPy statement of its meaning, here and in ONNX Runtime.

Every network runs at another size than the one that it declares.
"""

import itertools
import math

import numpy as np
import onnx
import pytest
from helpers import assert_close, expected, expected_transposed, normal
from network_helpers import peer

import faltung as fl
from faltung.formats.onnx import to_model

X, OTHER = normal(2, 4, 7, 10), normal(2, 4, 7, 10, seed=1)
RANDOM = 'filler { type: "gaussian" }'
LEARNED = f"weight_{RANDOM} bias_{RANDOM}"


@pytest.fixture
def layer(tmp_path):
    """Loads one layer named L. Its bottoms are inputs with the declared shapes."""

    def load(kind, options="", declared=((1, 4, 9, 9),), tops="y", **arguments):
        names = "abc"[: len(declared)]
        text = "".join(
            f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n'
            for name, shape in zip(names, declared, strict=True)
        )
        text += f'layer {{ name: "L" type: "{kind}" bottom: {list(names)} top: {list(tops)}'
        (path := tmp_path / "net.prototxt").write_text(f"{text} {options} }}")
        return fl.load(path, seed=0, **arguments)

    return load


def check(net, inputs, *wanted):
    feeds = {port.name: x for port, x in zip(net.inputs, inputs, strict=True)}
    onnx.checker.check_model(model := to_model(net.graph), full_check=True)
    floats = {name: x.astype(np.float32) for name, x in feeds.items()}
    for results in net.run(feeds).values(), peer(model).run(None, floats):
        for actual, right in zip(results, wanted, strict=True):
            assert actual.dtype == np.float32
            assert_close(actual, np.asarray(right), 2e-5)


def softmax(x, axis):
    powers = np.exp(x.astype(float))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("options", "kernel", "geometry"),
    [
        ("kernel_size: 3 kernel_size: 5", (3, 5), {}),
        ("kernel_h: 1 kernel_w: 3 pad_w: 2", (1, 3), {"padding": (0, 2)}),
        ("kernel_size: 3 stride_h: 2 stride_w: 1 pad: 1", (3, 3), {"stride": (2, 1), "padding": 1}),
        ("kernel_size: 2 dilation: 2 group: 2", (2, 2), {"dilation": 2, "groups": 2}),
    ],
)
@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
def test_convolutions(layer, kind, options, kernel, geometry):
    net = layer(kind, f"convolution_param {{ num_output: 6 {options} {LEARNED} }}")
    w, bias = net.weights.values()
    rows, columns, meaning = (6, 4, expected) if kind[0] == "C" else (4, 6, expected_transposed)
    assert w.shape == (rows, columns // geometry.get("groups", 1), *kernel)
    check(net, [X], meaning(X, w, bias, **geometry))


def pooled(x, method, kernel, stride, pad, rounding=math.ceil):
    def windows(size):
        count = rounding((size + 2 * pad - kernel) / stride) + 1
        count -= pad > 0 and (count - 1) * stride >= size + pad
        starts = [i * stride - pad for i in range(count)]
        return [(start, min(start + kernel, size + pad)) for start in starts]

    rows, columns = map(windows, x.shape[2:])
    y = np.empty((*x.shape[:2], len(rows), len(columns)))
    for (i, (top, bottom)), (j, (left, right)) in itertools.product(
        enumerate(rows), enumerate(columns)
    ):
        patch = x[:, :, max(top, 0) : bottom, max(left, 0) : right]
        area = (bottom - top) * (right - left)
        y[:, :, i, j] = patch.max((2, 3)) if method == "MAX" else patch.sum((2, 3)) / area
    return y


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 2, 0), (3, 2, 1), (2, 2, 1), (5, 3, 2)])
def test_pooling(layer, method, kernel, stride, pad):
    options = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"
    net = layer("Pooling", f"pooling_param {{ {options} }}")
    check(net, [X], pooled(X, method, kernel, stride, pad))


@pytest.mark.parametrize(
    ("option", "size"), [("", 33), ("round_mode: FLOOR", 32), ("ceil_mode: false", 32)]
)
def test_pooling_rounds_up_unless_asked(layer, option, size):
    net = layer("Pooling", f"pooling_param {{ kernel_size: 3 stride: 2 pad: 1 {option} }}")
    x = normal(1, 4, 64, 64)
    assert net(x).shape == (1, 4, size, size)
    check(net, [x], pooled(x, "MAX", 3, 2, 1, math.floor if option else math.ceil))


ACROSS = sum(np.pad(X**2, ((0, 0), (1, 1), (0, 0), (0, 0)))[:, i : i + 4] for i in range(3)) / 3
LRN = "local_size: 3 alpha: 0.5 beta: 0.6 k: 2"
IMAGE = (0, 2, 3)


@pytest.mark.parametrize(
    ("kind", "options", "wanted"),
    [
        ("ReLU", "", np.maximum(X, 0)),
        ("ReLU", "relu_param { negative_slope: 0.1 }", np.where(X > 0, X, 0.1 * X)),
        ("PReLU", "", np.where(X > 0, X, X / 4)),
        ("ELU", "elu_param { alpha: 2 }", np.where(X > 0, X, 2 * np.expm1(X))),
        ("Sigmoid", "", 1 / (1 + np.exp(-X))),
        ("TanH", "", np.tanh(X)),
        ("AbsVal", "", abs(X)),
        ("Power", "power_param { power: 2 scale: 3 shift: 1 }", (1 + 3 * X) ** 2),
        ("Dropout", "", X),
        ("Scale", "", X),
        ("Softmax", "", softmax(X, 1)),
        ("Softmax", "softmax_param { axis: -2 }", softmax(X, 2)),
        ("Pooling", "pooling_param { global_pooling: true }", X.max((2, 3), keepdims=True)),
        (
            "Pooling",
            "pooling_param { global_pooling: true pool: AVE }",
            X.mean((2, 3), keepdims=True),
        ),
        ("LRN", f"lrn_param {{ {LRN} }}", X / (2 + 0.5 * ACROSS) ** 0.6),
        (
            "LRN",
            f"lrn_param {{ {LRN} norm_region: WITHIN_CHANNEL }}",
            X / (1 + 0.5 * pooled(X**2, "AVE", 3, 1, 1)) ** 0.6,
        ),
        (
            "BatchNorm",
            "phase: TRAIN batch_norm_param { eps: 0.1 }",
            (X - X.mean(IMAGE, keepdims=True)) / np.sqrt(X.var(IMAGE, keepdims=True) + 0.1),
        ),
        ("BatchNorm", "phase: TRAIN batch_norm_param { use_global_stats: true eps: 4 }", X / 2),
        ("Flatten", "", X.reshape(2, -1)),
        ("Flatten", "flatten_param { axis: 2 }", X.reshape(2, 4, 70)),
        ("Flatten", "flatten_param { end_axis: -2 }", X.reshape(2, 28, 10)),
        ("Reshape", "reshape_param { shape { dim: [0, 2, -1] } }", X.reshape(2, 2, 140)),
        (
            "Reshape",
            "reshape_param { shape { dim: [2, -1] } axis: 1 num_axes: 1 }",
            X.reshape(2, 2, 2, 7, 10),
        ),
        ("Reshape", "reshape_param { shape { dim: 1 } axis: -1 }", X[..., None]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_of_one_bottom(layer, kind, options, wanted):
    check(layer(kind, options), [X], wanted)


@pytest.mark.parametrize(
    ("kind", "options", "wanted"),
    [
        ("Eltwise", "", X + OTHER),
        ("Eltwise", "eltwise_param { coeff: 1 coeff: -2 }", X - 2 * OTHER),
        ("Eltwise", "eltwise_param { operation: PROD }", X * OTHER),
        ("Eltwise", "eltwise_param { operation: MAX }", np.maximum(X, OTHER)),
        ("Concat", "", np.concatenate([X, OTHER], 1)),
        ("Concat", "concat_param { axis: -1 }", np.concatenate([X, OTHER], 3)),
        ("Concat", "concat_param { concat_dim: 0 }", np.concatenate([X, OTHER])),
        ("EuclideanLoss", "", ((X - OTHER) ** 2).sum() / 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_of_two_bottoms(layer, kind, options, wanted):
    check(layer(kind, options, [(1, 4, 9, 9)] * 2), [X, OTHER], wanted)


@pytest.mark.parametrize(
    ("kind", "options", "wanted"),
    [
        ("Split", "", (X, X)),
        ("Slice", "", (X[:, :2], X[:, 2:])),
        ("Slice", "slice_param { slice_dim: 2 slice_point: 3 }", (X[:, :, :3], X[:, :, 3:])),
    ],
)
def test_layers_of_two_tops(layer, kind, options, wanted):
    check(layer(kind, options, tops="yz"), [X], *wanted)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [("offset: 2", X[:, :, 2:5, 2:7]), ("axis: 1 offset: [1, 0, 3]", X[:, 1:3, :3, 3:8])],
)
def test_crop_follows_its_second_bottom(layer, options, wanted):
    net = layer("Crop", f"crop_param {{ {options} }}", [(1, 4, 9, 9), (1, 2, 4, 4)])
    check(net, [X, normal(2, 2, 3, 5)], wanted)


@pytest.mark.parametrize(("axis", "transpose"), [(1, False), (1, True), (2, False), (-1, True)])
def test_inner_product(layer, axis, transpose):
    options = f"num_output: 5 axis: {axis} transpose: {transpose} {LEARNED}"
    net = layer("InnerProduct", f"inner_product_param {{ {options} }}", [(1, 4, 7, 10)])
    w, bias = net.weights["L.weight"], net.weights["L.bias"]
    check(net, [X], X.reshape(*X.shape[:axis], -1) @ (w if transpose else w.T) + bias)


@pytest.mark.parametrize(("shared", "shape"), [(False, (4,)), (True, ())])
def test_prelu(layer, shared, shape):
    net = layer("PReLU", f"prelu_param {{ {RANDOM} channel_shared: {shared} }}")
    slope = net.weights["L.weight"]
    assert slope.shape == shape
    check(net, [X], np.where(X > 0, X, X * slope.reshape(-1, 1, 1)))


@pytest.mark.parametrize(
    ("options", "shape"),
    [("", (4, 1, 1)), ("axis: 2 num_axes: -1", (7, 10)), ("num_axes: 0", ()), ("axis: 2", (7, 1))],
)
def test_scale_and_bias(layer, options, shape):
    both = f"scale_param {{ {options} {RANDOM} bias_term: true bias_{RANDOM} }}"
    net = layer("Scale", both, [(1, 4, 7, 10)])
    scale, bias = (w.reshape(shape) for w in net.weights.values())
    check(net, [X], X * scale + bias)
    net = layer("Bias", f"bias_param {{ {options} {RANDOM} }}", [(1, 4, 7, 10)])
    check(net, [X], X + net.weights["L.bias"].reshape(shape))


def test_scale_by_a_second_bottom(layer):
    net, gates = layer("Scale", "scale_param { axis: 0 }", [(1, 4, 9, 9), (1, 4)]), normal(2, 4)
    check(net, [X, gates], X * gates[:, :, None, None])


def test_dropout_in_training_keeps_the_mean(layer):
    net = layer("Dropout", "dropout_param { dropout_ratio: 0.75 }", phase="train")
    y = net(np.ones((4, 4, 50, 50), np.float32))
    assert set(np.unique(y)) == {0, 4}
    assert abs(y.mean() - 1) < 0.1


LABELS = np.random.default_rng(0).integers(0, 4, (2, 1, 7, 10))
DENSE = (1, 4, 9, 9), (1, 1, 9, 9)


@pytest.mark.parametrize("ignored", [None, 255, -1])
@pytest.mark.parametrize(
    ("option", "divisor"),
    [
        ("", None),
        ("normalization: FULL", 140),
        ("normalization: BATCH_SIZE", 2),
        ("normalize: false", 2),
        ("normalization: NONE", 1),
    ],
)
def test_softmax_with_loss(layer, option, divisor, ignored):
    counted = (LABELS != 3) | (ignored is None)
    option += f" ignore_label: {ignored}" if ignored else ""
    net = layer("SoftmaxWithLoss", f"loss_param {{ {option} }}", DENSE)
    total = -np.log(np.take_along_axis(softmax(X, 1), LABELS, 1))[counted].sum()
    check(net, [X, np.where(counted, LABELS, ignored or 0)], total / (divisor or counted.sum()))


def test_a_loss_on_another_axis_with_its_probabilities(layer):
    net = layer("SoftmaxWithLoss", "softmax_param { axis: -1 }", [(1, 4, 9, 9), (36,)], "yz")
    labels, chances = np.arange(56) % 10, softmax(X, 3)
    check(net, [X, labels], -np.log(chances.reshape(56, 10)[range(56), labels]).mean(), chances)
    assert net.graph.losses == {"y": 1}


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "Accuracy"])
def test_with_every_label_ignored_the_result_is_zero(layer, kind):
    options = "loss_param { ignore_label: 9 } accuracy_param { ignore_label: 9 }"
    assert layer(kind, options, DENSE)(X, np.full_like(LABELS, 9)) == 0


@pytest.mark.parametrize("legacy", [False, True])
def test_contrastive_loss(layer, legacy):
    options = f"contrastive_loss_param {{ margin: 2 legacy_version: {legacy} }}"
    net = layer("ContrastiveLoss", options, [(1, 2), (1, 2), (1,)])
    a, b, similar = normal(16, 2), normal(16, 2, seed=1), np.arange(16) % 3 == 0
    a[:2] = b[:2]
    distance = np.linalg.norm(a - b, axis=1)
    apart = np.maximum(2 - distance**2, 0) if legacy else np.maximum(2 - distance, 0) ** 2
    check(net, [a, b, similar], np.where(similar, distance**2, apart).sum() / 32)


@pytest.mark.parametrize("top_k", [1, 5])
def test_accuracy(layer, top_k):
    options = f"accuracy_param {{ top_k: {top_k} ignore_label: 255 }}"
    net, scores = layer("Accuracy", options, [(1, 100), (1,)]), normal(12, 100)
    labels = np.argsort(-scores)[range(12), range(12)]  # Item i has the class in place i.
    labels[-2:] = 255
    check(net, [scores, labels], top_k / 10)


@pytest.mark.parametrize("score", [0, np.nan])
def test_ties_and_nan_are_not_accurate(layer, score):
    net = layer("Accuracy", "", [(1, 3), (1,)])
    assert net(np.full((2, 3), score, np.float32), [0, 2]) == 0


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "constant" value: 3', 3, 0),
        ('type: "uniform" min: 1 max: 4', 2.5, 0.75**0.5),
        ('type: "gaussian" mean: 2 std: 0.5', 2, 0.5),
        ('type: "gaussian" sparse: 100', 0, 0.5),
        ('type: "xavier"', 0, (1 / 100) ** 0.5),
        ('type: "xavier" variance_norm: FAN_OUT', 0, (1 / 10000) ** 0.5),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 5050) ** 0.5),
        ('type: "positive_unitball"', 0.01, 0.01 / 3**0.5),
    ],
)
def test_fillers(layer, filler, mean, deviation):
    options = f"num_output: 400 kernel_size: 5 weight_filler {{ {filler} }}"
    w = layer("Convolution", f"convolution_param {{ {options} }}").weights["L.weight"]
    assert abs(w.mean() - mean) <= deviation / 30
    assert w.std() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize("tent", [(0.25, 0.75, 0.75, 0.25), (0.5, 1, 0.5)])
def test_the_bilinear_filler(layer, tent):
    options = (
        f'num_output: 4 group: 4 kernel_size: {len(tent)} weight_filler {{ type: "bilinear" }}'
    )
    w = layer("Deconvolution", f"convolution_param {{ {options} }}").weights["L.weight"]
    assert (w == np.outer(tent, tent)).all()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Convolution", "convolution_param { num_output: 4 }", "kernel_size is missing"),
        ("Convolution", "convolution_param { kernel_size: 3 }", "num_output is missing"),
        ("Convolution", "convolution_param { kernel_h: 3 }", "positive on every axis"),
        ("Convolution", "convolution_param { kernel_size: 3 group: 3 }", "into 3 groups"),
        ("Pooling", "pooling_param { kernel_size: 12 }", "does not fit"),
        ("Pooling", "pooling_param { kernel_size: 2 pool: STOCHASTIC }", "stochastic"),
        ("Slice", "slice_param { slice_point: 4 }", "slice points"),
        ("Softmax", "softmax_param { axis: 4 }", "no axis 4"),
        ("Reshape", "reshape_param { axis: 2147483647 }", "axes do not fit"),
        ("Eltwise", "", "1 bottoms"),
        ("ReLU", 'top: "z"', "names 2"),
        ("Concat", 'bottom: "nothing"', "bottom 'nothing'"),
        ("PReLU", 'prelu_param { filler { type: "zeros" } }', "filler 'zeros'"),
    ],
)
def test_a_wrong_layer_is_named(layer, kind, options, message):
    with pytest.raises(ValueError, match=f"{kind} layer 'L': .*{message}"):
        layer(kind, options)
