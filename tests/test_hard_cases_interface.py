"""The public interface's fixed names and signatures, each called as users write it."""

import inspect
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import assert_close, expected, expected_sums, normal, random_bytes
from network_helpers import make
from test_caffe_files import TRAINING

import faltung as fl
import faltung.onnx_backend
import faltung.torch
from faltung.schedule import tuned

X, W = normal(1, 8, 9, 9), normal(8, 8, 3, 3)
DEFAULTS = {
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
    "layout": "NCHW",
    "weight_layout": "OIHW",
    "activation": None,
    "alpha": None,
    "residual": None,
    "algorithm": "auto",
    "threads": None,
    "device": "cpu",
    "out": None,
}


def test_convolutions():
    _, _, *parameters = inspect.signature(fl.conv2d).parameters.values()
    assert {p.name: p.default for p in parameters} == DEFAULTS
    y = fl.conv2d(X, W, **DEFAULTS)
    assert_close(y, expected(X, W))
    options = {k: v for k, v in DEFAULTS.items() if k not in ("residual", "out")}
    conv = pickle.loads(pickle.dumps(fl.Conv2d(W, **options)))
    assert_close(conv(X, residual=None, out=None), y)
    assert "scratch" in conv.explain(X.shape)

    geometry = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    dx = fl.conv2d_grad_input(dy=y, w=W, input_shape=X.shape, **geometry)
    assert_close(fl.conv_transpose2d(x=y, w=W, output_padding=0, **geometry), dx)
    dw = fl.conv2d_grad_weight(x=X, dy=y, weight_shape=W.shape, **geometry)
    assert np.vdot(dw, W) == pytest.approx(np.vdot(dx, X), rel=1e-4)
    assert all(
        type(v) is Fraction
        for m in fl.winograd.transforms(m=2, r=3, points=None)
        for v in np.ravel(m)
    )


def test_integers():
    x, w = random_bytes(*X.shape), random_bytes(*W.shape, dtype=np.int8)
    sums = fl.conv2d_int8(x, w, x_zero_point=0, w_zero_point=0)
    assert sums.dtype == np.int32
    assert np.array_equal(sums, expected_sums(x, w))
    scales = {"w_scale": 1 / 64, "x_scale": 1 / 64, "y_scale": 1}
    y = fl.QuantizedConv2d(w, bias=None, x_zero_point=0, y_zero_point=128, **scales)(x)
    assert np.array_equal(y, np.clip(np.rint(sums / 4096) + 128, 0, 255))
    with pytest.raises(TypeError, match="conv2d_int8"):
        fl.conv2d(x, w)


def test_a_network_in_training(tmp_path):
    (path := tmp_path / "train_test.prototxt").write_text(TRAINING)
    net = fl.load(path, phase="train", seed=0, input_shape=(4, 2, 8, 8))
    feeds = {"data": normal(4, 2, 8, 8), "label": np.arange(4)}
    grads = net.gradients(feeds)
    for name in net.weights:
        net.weights[name] = net.weights[name] - 0.01 * grads[name]
    assert net.gradients(feeds).loss < grads.loss
    assert list(net.gradients(feeds, wrt=["conv"])) == ["conv"]
    assert net.run({"data": feeds["data"]}, outputs=["pool"])["pool"].shape == (4, 3, 3, 3)

    info = net.analyze((1, 2, 8, 8))["pool"]
    field = info.receptive_field
    assert (info.shape, field.size, field.stride) == ((1, 3, 3, 3), (4, 4), (2, 2))
    assert field.padding == (0, 0)
    assert info.flops >= 0
    assert net.input_size_for((6, 6), output="pool") == (14, 14)


def test_a_network_from_a_file_to_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "folder", lambda: tmp_path)
    model = make("g (float[N, 8, H, W] x) => (float[N, 8, ?, ?] y) { y = Conv(x, w) }", w=W)
    net = fl.load(model.SerializeToString(), threads=None, device="cpu", algorithm="auto")
    y = net(X)
    assert "peak" in str(net.profile(X))
    assert_close(net.run_tiled(X, tile=512, out=None), y)
    dx = net.gradients({"x": X}, output_grads={"y": y})["x"]
    assert_close(dx, fl.conv2d_grad_input(y, W, X.shape))
    for winograd in "exact", "calibrated":
        assert_close(fl.quantize(net, iter([X]), winograd=winograd)(X), y, 0.05)
    fl.tune(net, input_shape=X.shape, seconds=0.01)

    net.save(path := str(tmp_path / "model.onnx"))
    session = fl.InferenceSession(path)
    names = [port.name for port in (*session.get_inputs(), *session.get_outputs())]
    assert (names, session.get_modelmeta().graph_name) == (["x", "y"], "g")
    assert_close(session.run(None, {"x": X})[0], y)
    assert faltung.onnx_backend.supports_device("CPU")
    assert_close(faltung.onnx_backend.prepare(model).run([X])[0], y)
    assert_close(faltung.onnx_backend.run_model(model, [X])[0], y)


def test_pytorch_s_own_keywords():
    x, w = map(torch.from_numpy, (X, W))
    options = {"bias": None, "stride": 1, "padding": "same", "dilation": 1, "groups": 1}
    y = faltung.torch.conv2d(input=x, weight=w, **options)
    assert_close(y.numpy(), expected(X, W, padding=1))
