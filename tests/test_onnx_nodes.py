"""ONNX's own cases for every operator that has a rule, through `faltung.onnx_backend`."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from faltung import onnx_backend
from faltung.graph.operators import OPERATORS

# Cases on floats that NumPy may run. All others must be native.
NUMPY_CASES = re.compile(
    r"test_(cast|gather_|pow_types_float32_u?int|maxpool_with_argmax)"
    r"|(pool|convtranspose)_3d|empty|allowzero_reordered|start_out_of_bounds"
    r"|quantizelinear_(blocked|e4m3|e5m2|float4|u?int(2|4|16))"
)


@pytest.fixture(scope="module")
def cases():
    """By operator, and under "expanded" those that spell one out in others."""
    with warnings.catch_warnings(action="ignore"):  # Some are computed with overflows.
        loaded = load_model_tests(kind="node")
    by_operator = defaultdict(list)
    for case in loaded:
        nodes = case.model.graph.node
        if "_expanded" not in case.name and len(nodes) == 1:
            by_operator[nodes[0].op_type].append(case)
        elif re.match(r"test_(gelu|hardswish|swish|group_norm|layer_normalization_4d)", case.name):
            by_operator["expanded"].append(case)
    return by_operator


@pytest.fixture(autouse=True)
def _no_peak(monkeypatch):
    """Profiles are read here only for where each node ran."""
    monkeypatch.setattr("faltung.cpu.peak.measure", lambda _: 1.0)


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(actual, wanted, case):
    if isinstance(wanted, list):
        for pair in zip(actual, wanted, strict=True):
            check(*pair, case)
        return
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), case.name
    if wanted.dtype.kind in "biuO":
        np.testing.assert_array_equal(actual, wanted, case.name)
    else:
        pair = actual.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_allclose(*pair, case.rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("operator", [*sorted(OPERATORS), "expanded"])
def test_onnx_node_cases(cases, operator):
    assert cases[operator]
    for case in cases[operator]:
        prepared = onnx_backend.prepare(case.model)
        for given, wanted in case.data_sets:
            inputs = list(map(plain, given))
            check(prepared.run(inputs), list(map(plain, wanted)), case)
        dtype = prepared.network.inputs[0].dtype
        if dtype is not None and dtype.char in "efd" and not NUMPY_CASES.search(case.name):
            assert all(step.native for step in prepared.network.profile(*inputs)), case.name
