"""Each gradient rule against PyTorch's autograd and finite differences, and graphs of them."""

import autograd
import numpy as np
import pytest
from helpers import assert_close, normal
from network_helpers import make
from random_graphs import RandomGraph

import faltung as fl
from faltung.elementwise import FUNCTIONS, GRADIENTS, gradient_function, operand_names
from faltung.graph.numpy_math import NumpyMath


def doubles(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float64)


X = doubles(2, 5, 7, 6)
VECTORS = {name: 1 + doubles(5, seed=i) ** 2 for i, name in enumerate("abcd")}
LABELS = np.arange(84).reshape(2, 7, 6) % 5
ACTIVATIONS = "Relu LeakyRelu Elu Selu Sigmoid Tanh Gelu HardSwish HardSigmoid Softplus Mish Erf"


def case(body, x=X, **weights):
    return pytest.param(body, x, weights, id=" ".join(body.split())[:70])


def pool(op, kernel, stride, more=""):
    return case(f"y = {op}<kernel_shape = {kernel}, strides = {stride}{more}>(x)")


CASES = [
    case("y = Conv<pads = [1, 1, 1, 1]>(x, w, b)", w=doubles(4, 5, 3, 3), b=doubles(4)),
    case(
        "y = Conv<strides = [2, 3], dilations = [2, 1], pads = [0, 2, 1, 0], group = 5>(x, w)",
        w=doubles(10, 1, 2, 3),
    ),
    case(
        "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 0], output_padding = [0, 1]>(x,w,b)",
        w=doubles(5, 3, 3, 2),
        b=doubles(3),
    ),
    case(
        "f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5>(f, w, b)", w=doubles(3, 210), b=doubles(3)
    ),
    case("y = MatMul(x, w)", w=doubles(6, 3)),
    case("y = MatMul(w, x)", w=doubles(5, 2, 7)),
    pool("MaxPool", [2, 2], [2, 2]),
    pool("MaxPool", [3, 3], [2, 2], ", ceil_mode = 1"),
    pool("MaxPool", [5, 5], [1, 1], ", pads = [2, 2, 2, 1]"),
    pool("MaxPool", [2, 2], [3, 1], ", dilations = [1, 2]"),
    pool("AveragePool", [2, 2], [2, 2]),
    pool("AveragePool", [3, 3], [2, 2], ", pads = [1, 1, 0, 1]"),
    pool("AveragePool", [3, 3], [2, 2], ", pads = [1, 1, 1, 1], count_include_pad = 1"),
    pool("AveragePool", [3, 3], [2, 2], ", ceil_mode = 1"),
    case("a = GlobalAveragePool(x) b = GlobalMaxPool(x) y = Mul(a, b)"),
    *(case(f"y = {op}(x)", 3 * X) for op in ACTIVATIONS.split()),
    case("y = Softplus(x)", np.zeros((1, 3))),
    case("y = PRelu(x, a)", a=doubles(5, 1, 1)),
    case("y = Clip(x, a, b)", a=np.float64(-0.5), b=np.float64(1)),
    case("y = LRN<size = 3, alpha = 0.5>(x)"),
    case("y = BatchNormalization(x, a, b, c, d)", **VECTORS),
    case("y, m, v = BatchNormalization<training_mode = 1>(x, a, b, c, d)", **VECTORS),
    case("y = InstanceNormalization(x, a, b)", a=VECTORS["a"], b=VECTORS["b"]),
    case("y = LayerNormalization(x, a, b)", a=doubles(6), b=doubles(6, seed=1)),
    case("a, b = Split<axis = 1>(x, s) y = Concat<axis = 1>(b, x, a, b)", s=np.int64([2, 3])),
    case(
        "y = Slice(x, a, b, c, d)",
        **dict(zip("abcd", np.int64([[1, 6], [5, 0], [1, 2], [3, -2]]), strict=True)),
    ),
    case("a = Mul(x, x) b = Div(w, a) c = Max(a, w) y = Sub(b, c)", X * X + 1, w=doubles(7, 1) + 2),
    case("y = Pad(x, p, v)", p=np.int64([0, 1, 2, 0, 0, 0, -1, 3]), v=np.float64(0.5)),
    case('y = Pad<mode = "reflect">(x, p)', p=np.int64([0, 0, 2, 0, 0, 0, 1, 3])),
    case('y = Resize<mode = "nearest">(x, , s)', s=np.float32([1, 1, 2, 3])),
    case('y = Resize<mode = "linear">(x, , , s)', s=np.int64([2, 5, 2, 11])),
    case('y = Resize<mode = "cubic">(x, , , s)', s=np.int64([2, 5, 9, 4])),
    case("y = Softmax<axis = 1>(x)"),
    case("y = LogSoftmax(x)"),
    case("y = SoftmaxCrossEntropyLoss<ignore_index = 2>(x, t)", t=LABELS),
    case('y = SoftmaxCrossEntropyLoss<reduction = "none">(x, t)', t=LABELS.astype(np.int32)),
    case('y = NegativeLogLikelihoodLoss<reduction = "sum">(x, t)', t=LABELS),
]


@pytest.mark.parametrize(("body", "x", "weights"), CASES)
def test_an_operator_matches_autograd_and_finite_differences(body, x, weights):
    sizes = ", ".join(map(str, x.shape))
    model = make(f"g (double[{sizes}] x) => (double[] y) {{ {body} }}", 20, **weights)
    net = fl.load(model, algorithm="direct")
    tensors = autograd.forward(net.graph, {"x": x})
    dy = {"y": np.asarray(doubles(*tensors["y"].shape, seed=9))}
    grads = net.gradients({"x": x}, dy)
    assert set(grads) == {"x", *(name for name, w in weights.items() if w.dtype.kind == "f")}
    for name, wanted in autograd.gradients(tensors, dy, list(grads)).items():
        assert_close(grads[name], wanted, 1e-6)  # Attributes such as epsilon are float32.

    start = {name: w for name, w in {"x": x, **weights}.items() if w.dtype == np.float64}
    steps = {name: 1e-7 * doubles(*w.shape, seed=5) for name, w in start.items()}
    ahead, behind = (
        net.run({name: np.asarray(w + sign * steps[name]) for name, w in start.items()})["y"]
        for sign in (1, -1)
    )
    predicted = sum((grads[name] * step).sum() for name, step in steps.items())
    assert ((ahead - behind) * dy["y"]).sum() / 2 == pytest.approx(predicted, rel=1e-5, abs=0)


@pytest.mark.parametrize("name", [name for name in GRADIENTS if name != "if_equal"])
def test_a_formula_matches_its_finite_differences(name):
    m, values = NumpyMath(), {}
    for i, operand in enumerate(operand_names(name)):
        values[operand] = 4 * doubles(200, seed=i)
    if name in ("sqrt", "log", "power"):
        values["x"] = abs(values["x"]) + 0.5
    known = values | {"dy": doubles(200, seed=7), "y": FUNCTIONS[name](m, *values.values())}
    for i, (operand, formula) in enumerate(zip(values, GRADIENTS[name], strict=True)):
        ahead, behind = (
            FUNCTIONS[name](m, *(values | {operand: values[operand] + step}).values())
            for step in (1e-6, -1e-6)
        )
        reads = operand_names(gradient_function(name, i)) if formula else ()
        found = formula(m, *map(known.get, reads)) if formula else known["dy"]
        np.testing.assert_allclose(found, known["dy"] * (ahead - behind) / 2e-6, 1e-5, 1e-6)


def test_saturated_activations_have_finite_gradients():
    body = (
        "a = Sigmoid(x) b = Tanh(x) c = Gelu(x) d = Elu(x) e = Softplus(x) y = Sum(a, b, c, d, e)"
    )
    net, x = fl.load(make(f"g (float[2] x) => (float[2] y) {{ {body} }}", 20)), [-1e4, 1e4]
    assert net.gradients({"x": x}, {"y": [1, 1]})["x"].tolist() == [0, 3]


@pytest.mark.parametrize("stride", [1, 2])
def test_the_first_maximum_or_a_nan_takes_a_pooling_s_gradient(stride):
    x = np.round(normal(1, 11, 8, 8))
    x[0, 0], x[0, 1, 3, 3] = -np.inf, np.nan
    pooling = f"MaxPool<kernel_shape = [2, 2], strides = [{stride}, {stride}]>"
    net = fl.load(make(f"g (float[1, 11, 8, 8] x) => (float[] y) {{ y = {pooling}(x) }}"))
    tensors = autograd.forward(net.graph, {"x": x})
    dy = {"y": np.round(4 * normal(*tensors["y"].shape))}
    wanted = autograd.gradients(tensors, dy, ["x"])["x"]
    np.testing.assert_array_equal(net.gradients({"x": x}, dy)["x"], wanted)


def test_class_weights_scale_a_loss():
    text = """g (float[4, 3] x, int64[4] t) => (float y) {
        y = SoftmaxCrossEntropyLoss<ignore_index = -1>(x, t, w)
    }"""
    net = fl.load(make(text, w=np.float32([1, 2, 5])))
    feeds = {"x": normal(4, 3), "t": np.int64([2, -1, 0, 1])}
    feeds["x"][0, 0] = -np.inf
    grads, tensors = net.gradients(feeds, wrt="x"), autograd.forward(net.graph, feeds)
    assert grads.loss == pytest.approx(tensors["y"].item())
    assert_close(grads["x"], autograd.gradients(tensors, {"y": 1.0}, ["x"])["x"])


def check_random_graph(seed):
    """Rounding that crosses a ReLU's corner changes a gradient entirely, so this is in float64."""
    graph = RandomGraph(seed)
    model = autograd.in_float64(graph.model)
    net, feeds = fl.load(model), {name: x.astype(np.float64) for name, x in graph.feeds.items()}
    tensors = autograd.forward(net.graph, feeds)
    dy = {port.name: doubles(*tensors[port.name].shape, seed=9) for port in net.outputs}
    floats = [name for name, x in tensors.items() if x is not None and x.requires_grad]
    grads = net.gradients(feeds, dy, floats[::3] if seed % 2 else None)
    for name, wanted in autograd.gradients(tensors, dy, list(grads)).items():
        np.testing.assert_allclose(
            grads[name], wanted, 0, 1e-7 * (1 + abs(wanted).max()), err_msg=name
        )


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_matches_autograd(seed):
    check_random_graph(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 200))
def test_more_random_graphs_match_autograd(seed):
    check_random_graph(seed)
