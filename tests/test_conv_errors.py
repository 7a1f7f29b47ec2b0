import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import faltung as fl
from faltung.cpu.plan import Plan


def ones(*shape, dtype=np.float32):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)


RESULT = 1, 6, 6, 6
BAD = [
    ({"x": ones(4, 8, 8)}, ValueError, r"x must have 4 axes \(NCHW\)"),
    ({"x": None}, TypeError, "x must hold real numbers"),
    ({"x": "image.png"}, TypeError, "x must hold real numbers"),
    ({"x": [[1.0], [1.0, 2.0]]}, TypeError, "x cannot be used as an array"),
    ({"x": ones(1, 4, 8, 8, dtype=np.complex64)}, TypeError, "complex64"),
    ({"x": torch.ones(1, 4, 8, 8, requires_grad=True)}, TypeError, "detach"),
    ({"x": torch.ones(1, 4, 8, 8, device="meta")}, TypeError, "on the CPU"),
    ({"x": ones(1, 5, 8, 8)}, ValueError, "x has 5 channels.* needs 4"),
    ({"x": ones(1, 4, 2, 8)}, ValueError, "height: the kernel spans 3"),
    ({"x": ones(1, 4, 8, 0), "padding": 2}, ValueError, "width: the size"),
    ({"x": ones(1, 4, 2**31, 8)}, ValueError, "x is too large"),
    ({"x": ones(2**20, 4, 2**20, 8)}, ValueError, "x is too large"),
    ({"w": ones(6, 4, 3)}, ValueError, "w must have 4 axes"),
    ({"w": ones(0, 4, 3, 3)}, ValueError, "w cannot be empty"),
    ({"w": ones(2**31, 4, 3, 3)}, ValueError, "w is too large"),
    ({"w": ones(6, 4, 3, 3, dtype=object)}, TypeError, "w must hold real numbers"),
    ({"x": ones(1, 4, 8, 8, dtype="u1"), "w": ones(6, 4, 3, 3, dtype="i1")}, TypeError, "2d_int8"),
    ({"bias": ones(5)}, ValueError, r"bias must have shape \(6,\)"),
    ({"bias": ones(6, dtype=np.complex64)}, TypeError, "bias must hold real numbers"),
    ({"stride": 0}, ValueError, "stride must be at least 1"),
    ({"stride": 2**64}, ValueError, "stride must be .* below"),
    ({"stride": 1.0}, TypeError, "stride must be an integer"),
    ({"stride": True}, TypeError, "stride must be an integer"),
    ({"stride": (1, 1, 1)}, ValueError, "stride must be an integer or a pair"),
    ({"dilation": (1, -1)}, ValueError, "dilation must be at least 1"),
    ({"dilation": 2**30, "padding": "same"}, ValueError, "padded height"),
    ({"padding": -1}, ValueError, "padding must be at least 0"),
    ({"padding": None}, TypeError, "padding must be an integer"),
    ({"padding": "full"}, ValueError, "same_lower"),
    ({"padding": (1, 1, 1, 1)}, ValueError, r"\(\(top, bottom\), \(left, right\)\)"),
    ({"padding": 10**7}, ValueError, "the result is too large"),
    ({"padding": 2**30, "stride": 2**30}, ValueError, "padded height"),
    ({"groups": 0}, ValueError, "groups must be at least 1"),
    ({"groups": 4}, ValueError, "6 output channels into 4"),
    ({"groups": 2}, ValueError, "groups=2 needs 8"),
    ({"layout": "NCHH"}, ValueError, "layout must be an order"),
    ({"layout": ["N", "C", "H", "W"]}, TypeError, "layout must be a string"),
    ({"weight_layout": "NCHW"}, ValueError, "weight_layout must be an order"),
    ({"activation": "swish"}, ValueError, "activation must be one of relu"),
    ({"activation": np.tanh}, TypeError, "activation must be a string"),
    ({"activation": "relu", "alpha": 0.1}, ValueError, "alpha has no meaning"),
    ({"activation": "prelu", "alpha": ones(4)}, ValueError, "alpha must be a scalar or"),
    ({"activation": "elu", "alpha": "1"}, TypeError, "alpha must hold real numbers"),
    ({"algorithm": "fft"}, ValueError, "algorithm must be one of auto"),
    ({"algorithm": "winograd", "w": ones(6, 4, 1, 1)}, ValueError, "cannot serve"),
    ({"threads": 0}, ValueError, "threads must be at least 1"),
    ({"threads": "2"}, TypeError, "threads must be an integer"),
    ({"device": "cuda"}, ValueError, "device must be one of cpu"),
    ({"residual": ones(6, 6, 6)}, ValueError, "residual must have the result's shape"),
    ({"residual": ones(*RESULT, dtype="M8[s]")}, TypeError, "residual must hold real numbers"),
    ({"out": np.empty((1, 6, 6, 5), np.float32)}, ValueError, "out must have the result's shape"),
    ({"out": np.empty(RESULT, np.int32)}, TypeError, "out must have the result's type float32"),
    ({"out": ones(*RESULT).tolist()}, TypeError, "out cannot be used as an array"),
    ({"out": np.frombuffer(bytes(864), np.float32).reshape(RESULT)}, ValueError, "read-only"),
    (
        {"out": as_strided(np.empty(216, "f4"), RESULT, (0, 144, 4, 4))},
        ValueError,
        "overlap itself",
    ),
]


def through_a_layer(x, residual=None, out=None, **options):
    return fl.Conv2d(**options)(x, residual, out)


@pytest.mark.parametrize("convolve", [fl.conv2d, through_a_layer])
@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_arguments_are_refused_before_native_code(
    monkeypatch, convolve, change, error, message
):
    monkeypatch.setattr(Plan, "run", lambda *_: pytest.fail("native code ran"))
    with pytest.raises(error, match=message):
        convolve(**{"x": ones(1, 4, 8, 8), "w": ones(6, 4, 3, 3), **change})


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        (8, TypeError),
        ((4, 8, 8), ValueError),
        ((1, 4, 8.0, 8), TypeError),
        ((-1, 4, 8, 8), ValueError),
    ],
)
def test_explain_checks_its_shape(shape, error):
    with pytest.raises(error, match="shape"):
        fl.Conv2d(ones(6, 4, 3, 3)).explain(shape)
