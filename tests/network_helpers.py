"""Small models in ONNX's text form, and ONNX Runtime as their oracle."""

import os

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal

import faltung as fl
from faltung.cpu.jit import compiler

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# The largest error of a whole network, over its largest output.
NETWORK_BOUND = 2e-4


def make(text, opset=17, **weights):
    """A model from a graph, and any functions after it. Operators may be in the domain "own"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def classifier(**changes):
    """Two convolutions, a batch norm and a dense layer, for any batch and image size."""
    weights = {
        "w1": normal(16, 3, 3, 3),
        "scale": normal(16, seed=1),
        "shift": normal(16, seed=2),
        "mean": normal(16, seed=3),
        "variance": 1 + normal(16, seed=4) ** 2,
        "w2": normal(16, 16, 3, 3) / 12,
        "w3": normal(10, 16),
    }
    text = """classifier (float[N, 3, H, W] x) => (float[N, 10] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = BatchNormalization(a, scale, shift, mean, variance)
        c = Relu(b)
        d = Conv<pads = [1, 1, 1, 1]>(c, w2)
        e = Add(c, d)
        features = Relu(e)
        f = GlobalAveragePool(features)
        g = Flatten(f)
        y = Gemm<transB = 1>(g, w3)
    }"""
    return make(text, **weights | changes)


def peer(model, *, optimize=True):
    """ONNX Runtime's session for a model or a path."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def trained_file(name, **options):
    """A benchmark network's file with trained weights. Skips the test if they are out of reach."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils import httpx

    from faltung.bench import networks

    try:
        return networks.onnx_file(f"{name}:trained", **options)
    # The hub lets a proxy's refusal, and a download that breaks off, through as they are.
    except (HfHubHTTPError, LocalEntryNotFoundError, httpx.TransportError) as error:
        pytest.skip(f"the trained weights cannot be downloaded: {error}")


def assert_matches(model, feeds, net=None):
    """Each output has ONNX Runtime's type and shape, and its values within the bound."""
    results = (net or fl.load(model)).run(feeds)
    for actual, wanted in zip(results.values(), peer(model).run(None, feeds), strict=True):
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted, NETWORK_BOUND)


def with_outputs(model, *names):
    """The model with these float tensors as its outputs."""
    del model.graph.output[:]
    for name in names:
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
    return model


def kernels_made():
    return compiler.statistics.compiled + compiler.statistics.loaded
