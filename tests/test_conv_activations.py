import ctypes
import math

import numpy as np
import pytest
import torch
from helpers import assert_close, expected, normal, stored_as
from torch.nn import functional

import faltung as fl
from faltung import reference
from faltung.activations import ACTIVATIONS
from faltung.cpu.jit import compiler
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.functions import VectorMath
from faltung.cpu.jit.target import host
from faltung.cpu.jit.values import Type

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 1e30, -1e30, 3e38, -3e38]
POINTS = np.concatenate(
    [np.linspace(-8, 8, 4096), *np.outer([1, -1], np.geomspace(1e-9, 80, 1024))]
)


def in_a_kernel(formula, label, x):
    """`formula(VectorMath, vector)` for each vector of `x`."""
    k, y = Builder(host(), "apply", 1), x.copy()
    data = k.parameters[0].cast(Type.of(x.dtype))
    with k.loop(0, x.size, 4) as i:
        (data + i).store(formula(VectorMath(k), (data + i).load(4)))
    address = compiler.load("apply", f"test {label} {k.module()}", host(), k.module)
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)(y.ctypes.data)
    return y


def in_pytorch(name, x):
    """The activation in float64, with PyTorch's own default slope."""
    function = torch.nn.PReLU().double() if name == "prelu" else getattr(functional, name)
    return function(torch.from_numpy(x).double()).detach().numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "units"), [("exp", 2), ("expm1", 2), ("tanh", 3), ("erf", 8)])
def test_elementary_functions_are_accurate(isa, name, units, dtype):
    x = POINTS.astype(dtype)
    y = in_a_kernel(lambda m, vector: getattr(m, name)(vector), name, x)
    wanted = [getattr(math, name)(point) for point in x]
    np.testing.assert_allclose(y, wanted, rtol=units * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_agree_with_pytorch_from_zero_to_infinity(name, dtype):
    activation, x = ACTIVATIONS[name], np.concatenate([SPECIAL, POINTS]).astype(dtype)
    wanted, alpha = in_pytorch(name, x), activation.default_alpha
    y = in_a_kernel(lambda m, vector: activation.apply(m, vector, alpha), name, x)
    for actual in y, reference.activate(name, x, alpha):
        slack = 16 * np.finfo(actual.dtype).eps
        np.testing.assert_allclose(actual, wanted, rtol=slack, atol=slack)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_follows_bias_and_residual(name):
    x, w = stored_as(normal(1, 16, 9, 9), "NHWC"), normal(19, 16, 3, 3) / 6
    options = {"padding": 1, "activation": name, "residual": normal(1, 19, 9, 9)}
    wanted = expected(x, w, normal(19), alpha=ACTIVATIONS[name].default_alpha, **options)
    assert_close(fl.conv2d(x, w, normal(19), algorithm="direct", **options), wanted)


@pytest.mark.parametrize(
    ("algorithm", "groups"), [("direct", 1), ("direct", 19), ("im2col", 1), ("winograd4", 1)]
)
@pytest.mark.parametrize("alpha", [-2, [0.5], normal(38)[::2]])
def test_alpha_is_a_scalar_or_per_channel(algorithm, groups, alpha):
    x, w = normal(1, 19, 9, 9), normal(19, 19 // groups, 3, 3) / 6
    options = {"groups": groups, "activation": "elu", "alpha": alpha}
    wanted = expected(x, w, **options)
    assert_close(fl.conv2d(x, w, algorithm=algorithm, **options), wanted)
    assert_close(fl.Conv2d(w, algorithm=algorithm, **options)(x), wanted)
