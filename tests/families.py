"""Small public calls that between them use every kernel.

Each gives its results, the reference's, and the largest error that it may have.
"""

import functools

import autograd
import numpy as np
from helpers import (
    BOUNDS,
    expected,
    expected_gradients,
    expected_sums,
    gradient_arrays,
    gradients,
    normal,
    random_bytes,
    small_integers,
    stored_as,
)
from network_helpers import NETWORK_BOUND, make
from tracing import interpret

import faltung as fl

NETWORK = """network (float[2, 19, 12, 12] x) => (float[2, 19, 6, 6] y) {
    a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
    b = Resize<mode = "linear">(a, , scales)
    c = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)
    d = MatMul(c, a)
    e = Softmax(d)
    f = GlobalAveragePool(c)
    g = Erf(e)
    y = Mul(f, g)
}"""
POOLING = """pooling (float[1, 5, 9, 9] x) => (float[1, 5, 4, 4] y) {
    y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)
}"""


def bound(algorithm):
    return BOUNDS["float32"] if algorithm.startswith("winograd") else 0


def forward(inputs, outputs, kernel, algorithm, order="NHWC", zeros=False, **options):
    x = small_integers(1, inputs, 21, 22)
    x = stored_as(np.maximum(x, 0) if zeros else x, order)
    w = small_integers(outputs, inputs // options.get("groups", 1), kernel, kernel)
    arguments, options = (x, w, small_integers(outputs)), {"padding": 1, **options}
    y = fl.conv2d(*arguments, algorithm=algorithm, threads=3, activation="relu", **options)
    return [y], [expected(*arguments, activation="relu", **options)], bound(algorithm)


def guarded():
    """A NaN and an outlier stay within their windows."""
    x, w = small_integers(1, 16, 20, 20), small_integers(32, 16, 3, 3)
    x[0, 3, 7, 7], x[0, 0, 15, 2] = np.nan, 1e9
    y, wanted = fl.conv2d(x, w, algorithm="winograd6", threads=3), expected(x, w)
    ordinary = expected(abs(x), np.ones_like(w)) < 1e4
    return [y[ordinary], np.isnan(y) * 1.0], [wanted[ordinary], np.isnan(wanted)], bound("winograd")


def backward(inputs, outputs, algorithm, **options):
    arrays = gradient_arrays((2, inputs, 13, 14), outputs, padding=1, **options)
    results = gradients(*arrays, algorithm=algorithm, threads=3, padding=1, **options)
    return results, expected_gradients(*arrays, padding=1, **options), bound(algorithm)


def integer(inputs, outputs, algorithm, **options):
    x = random_bytes(1, inputs, 11, 12, dtype=np.int8)
    w = random_bytes(outputs, inputs // options.get("groups", 1), 3, 3, dtype=np.int8)
    options |= {"padding": 1, "x_zero_point": 5}
    y = fl.conv2d_int8(x, w, algorithm=algorithm, threads=3, **options)
    return [y], [expected_sums(x, w, **options)], 0


def network():
    net, feeds = (
        fl.load(make(NETWORK, scales=np.float32([1, 1, 2, 2]))),
        {"x": normal(2, 19, 12, 12)},
    )
    return list(net.run(feeds).values()), interpret(net.graph, feeds)[0], NETWORK_BOUND


def pooling_gradient():
    net, feeds, dy = fl.load(make(POOLING)), {"x": normal(1, 5, 9, 9)}, {"y": normal(1, 5, 4, 4)}
    wanted = autograd.gradients(autograd.forward(net.graph, feeds), dy, ["x"])
    return [net.gradients(feeds, dy)["x"]], [wanted["x"]], NETWORK_BOUND


INTEGER_FAMILIES = {
    "int8 direct": functools.partial(integer, 35, 64, "direct"),
    "int8 depthwise": functools.partial(integer, 19, 19, "direct", groups=19),
    "int8 winograd": functools.partial(integer, 16, 32, "winograd2"),
}
FAMILIES = {
    "direct": functools.partial(forward, 19, 70, 3, "direct", "NCHW"),
    "sparse": functools.partial(forward, 70, 256, 1, "direct", zeros=True),
    "narrow": functools.partial(forward, 3, 24, 7, "direct", "NCHW", stride=2),
    "im2col": functools.partial(forward, 19, 70, 3, "im2col"),
    "depthwise": functools.partial(forward, 19, 19, 3, "direct", groups=19),
    "planar": functools.partial(forward, 1, 1, 5, "direct"),
    "winograd": guarded,
    "gradient": functools.partial(backward, 16, 32, "winograd2"),
    "depthwise gradient": functools.partial(backward, 19, 19, "direct", groups=19),
    "network": network,
    "pooling gradient": pooling_gradient,
    **INTEGER_FAMILIES,
}
