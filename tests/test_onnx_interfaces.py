"""The stand-ins for ONNX Runtime's session and for an ONNX backend."""

import numpy as np
import pytest
from helpers import assert_close, normal
from network_helpers import classifier, make, peer
from numpy.testing import assert_array_equal
from onnx import helper

import faltung as fl
from faltung import onnx_backend

X = normal(2, 3, 12, 10)


def test_a_session_describes_a_model_as_onnx_runtime_does():
    text = """g (float[N, ?, 3] x, seq(int64[2]) list, bool flag, double[2] w)
        => (float[N, ?, 3] y, int64 count, bool other, double[2] z) {
        y = Relu(x)
        count = SequenceLength(list)
        other = Not(flag)
        z = Neg(w)
    }"""
    model = make(text, w=np.float64([1, 2]))
    model.producer_name, model.domain, model.model_version = "someone", "org.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    helper.set_model_props(model, {"character": "a\nb"})
    ours, theirs = fl.InferenceSession(model.SerializeToString()), peer(model)
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        a, b = ([(v.name, v.type, v.shape) for v in getattr(s, method)()] for s in (ours, theirs))
        assert a == b
    for name, value in vars(ours.get_modelmeta()).items():
        assert getattr(theirs.get_modelmeta(), name) == value
    feeds = {"x": normal(1, 2, 3), "list": [np.int64([1, 2])] * 3, "flag": np.array(True)}
    for extra in {}, {"w": np.float64([5, 6])}:
        for names in None, [], ["z", "y", "z"]:
            results = (session.run(names, feeds | extra) for session in (ours, theirs))
            for a, b in zip(*results, strict=True):
                assert_array_equal(a, b, strict=True)


def test_a_session_takes_onnx_runtimes_options():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {})]
    session = fl.InferenceSession(classifier(), options, providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.network._engine.threads == 1
    (y,) = session.run(["y"], {"x": X}, run_options=onnxruntime.RunOptions())
    assert_close(y, peer(classifier()).run(None, {"x": X})[0])


def test_the_backend_runs_models():
    y, prepared = fl.load(classifier())(X), onnx_backend.prepare(classifier(), rtol=1e-3)
    for inputs in X, [X], {"x": X}:
        assert_array_equal(prepared.run(inputs)["y"], y)
    assert_array_equal(onnx_backend.run_model(classifier(), [X])[0], y)
    assert onnx_backend.is_compatible(classifier())
    assert not onnx_backend.is_compatible(make("g (x) => (y) { y = own.Unknown(x) }"))
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:1")
    with pytest.raises(ValueError, match="CUDA"):
        onnx_backend.prepare(classifier(), "CUDA")


def test_the_backend_runs_a_node():
    clip = helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert_array_equal(onnx_backend.run_node(clip, [X, np.float32(1)])[0], np.minimum(X, 1))
    old = helper.make_node("Clip", ["x"], ["y"], max=1.0)
    assert_array_equal(onnx_backend.run_node(old, [X], opset_version=7).y, np.minimum(X, 1))
