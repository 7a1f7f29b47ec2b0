"""Whole networks of other people's making, against ONNX Runtime."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal
from network_helpers import NETWORK_BOUND, assert_matches, peer, trained_file, with_outputs

import faltung as fl
from faltung.bench import networks

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def with_random_weights(model):
    """The light models fill each weight with one number, by a ConstantOfShape node."""
    graph, random = model.graph, np.random.default_rng(0)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    positive = {n.input[i] for n in graph.node if n.op_type == "BatchNormalization" for i in (1, 4)}
    positive |= {node.input[1] for node in graph.node if node.op_type == "Mul"}
    positive |= {n.input[0] for n in graph.node if positive.intersection(n.output)}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = tuple(stored[node.input[0]]), node.output[0]
        array = random.random(shape, np.float32) - 0.5
        if name in positive:
            array += 1
        elif len(shape) > 1:  # He's scale, which keeps the signal's size from layer to layer.
            array *= math.sqrt(24 / math.prod(shape[1:]))
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        graph.node.remove(node)
    model.ir_version = 4
    return model


@pytest.mark.parametrize(
    "name",
    [
        "bvlc_alexnet",
        "densenet121",
        "inception_v1",
        "inception_v2",
        "resnet50",
        "shufflenet",
        "squeezenet",
        pytest.param("vgg19", marks=pytest.mark.slow),
        "zfnet512",
    ],
)
def test_light_models(name):
    model = with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx"))
    # A saturated softmax would hide errors, so its input is compared as well.
    logits = [node.input[0] for node in model.graph.node if node.op_type == "Softmax"]
    net = fl.load(with_outputs(model, *logits, model.graph.output[0].name))
    (port,) = net.inputs
    x = normal(*port.shape)
    assert_matches(model, {port.name: x}, net)
    assert all(step.native for step in net.profile(x))


def test_trained_resnet50_gives_onnx_runtimes_classes():
    path = trained_file("resnet50", dynamic=True)
    net, photos = fl.load(path), networks.sample("resnet50:trained", (4, 3, 224, 224))
    y, (wanted,) = net(photos), peer(path).run(None, {net.inputs[0].name: photos})
    assert_close(y, wanted, NETWORK_BOUND)
    np.testing.assert_array_equal(np.argsort(-y)[:, :5], np.argsort(-wanted)[:, :5])
    assert y[0].argmax() in range(281, 286)  # ImageNet's house cats.


def test_rapidocr_reads_a_page_to_the_same_text(monkeypatch):
    # OpenCV's import also fails on a system without libGL.
    rapidocr = pytest.importorskip("rapidocr_onnxruntime", exc_type=ImportError)
    from skimage import data

    wanted, _ = rapidocr.RapidOCR()(data.page())
    monkeypatch.setattr(rapidocr.utils.infer_engine, "InferenceSession", fl.InferenceSession)
    reader = rapidocr.RapidOCR()
    assert isinstance(reader.text_rec.session.session, fl.InferenceSession)
    lines, _ = reader(data.page())
    assert [text for _, text, _ in lines] == [text for _, text, _ in wanted]
    assert "segmentation" in lines[0][1]
    np.testing.assert_allclose([line[2] for line in lines], [w[2] for w in wanted], atol=1e-3)
