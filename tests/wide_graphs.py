"""Random graphs for the special kernels: few channels on large maps, and deep, sparse layers."""

import itertools
import math
import random

import numpy as np
import pytest
from helpers import normal, random_bytes
from onnx import TensorProto, helper, numpy_helper
from random_graphs import RandomGraph

# By family: the channels, and the least and largest side.
FAMILIES = {
    "narrow": (range(1, 9), 40, 190),
    "sparse": (range(64, 301), 1, 16),
    "mixed": ((1, 2, 3, 5, 8, 16, 33, 64), 2, 40),
}
LARGEST = 500_000


def seeds(quick, total):
    """Test parameters, of which all but the first `quick` are slow."""
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, total))]


class WideGraph(RandomGraph):
    """A model whose one input has a free batch, which every tensor keeps as its first axis."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.nodes, self.weights, self.shapes, self.numbers = [], {}, {}, itertools.count()
        self.family = list(FAMILIES)[seed % 3]
        self.channels, least, most = FAMILIES[self.family]
        sides = (rng.randint(least, most) for _ in "hw")
        self.shapes["x"] = shape = rng.choice([1, 1, 2, 3]), rng.choice(self.channels), *sides
        x = self.input(shape, seed)
        blocks = [self.block_layer] * 4 + [self.block_join] * 2
        blocks += [self.block_residual, self.block_wide_pool, self.block_cold, self.block_upward]
        blocks += [self.block_bottleneck] * (self.family == "mixed")
        x = self.block_layer(x)
        for _ in range(rng.randint(2, 5)):
            x = (self.block_wide_pool if self.is_large(x) else rng.choice(blocks))(x)
        inner = [t for t in self.shapes if t not in ("x", x) and rng.random() < 0.05]
        self.outputs = [x, *(t for t in inner if t != "x")]
        self.model = self.in_type(np.float32)

    def in_type(self, dtype):
        """The model with floats of this type."""
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        weights = [
            numpy_helper.from_array(w.astype(dtype) if w.dtype.kind == "f" else w, name)
            for name, w in self.weights.items()
        ]
        source = TensorProto.UINT8 if self.feeds["x"].dtype == np.uint8 else kind
        inputs, outputs = (
            [helper.make_tensor_value_info(t, of, ["N", *self.shapes[t][1:]]) for t in names]
            for names, of in ((["x"], source), (self.outputs, kind))
        )
        graph = helper.make_graph(self.nodes, "wide", inputs, outputs, weights)
        for node in graph.node:
            if node.op_type == "Cast":
                node.attribute[0].i = kind
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])

    def input(self, shape, seed):
        if self.rng.random() < 0.25:
            self.feeds = {"x": random_bytes(*shape, seed=seed)}
            x = self.add("Cast", ["x"], to=TensorProto.FLOAT)
            return self.add("Div", [x, np.float32(128)])
        self.feeds = {"x": normal(*shape, seed=seed)}
        return "x"

    def is_large(self, x):
        return math.prod(self.shapes[x]) > LARGEST

    def partner(self, x, free_axis=None):
        """A tensor of floats, so never an input of bytes."""
        name = super().partner(x, free_axis)
        return x if name == "x" and self.feeds["x"].dtype == np.uint8 else name

    def rectified(self, x):
        """A ReLU that leaves from a half to nearly all of its values zero."""
        if self.family != "sparse":
            return x
        return self.add("Relu", [self.add("Sub", [x, np.float32(self.rng.choice([0, 0.3, 0.7]))])])

    def block_layer(self, x):
        choice, channels = self.rng.choice, self.shapes[x][1]
        groups = choice([1, 1, 1, 1, channels, math.gcd(channels, 2)])
        outputs = groups * max(1, choice(self.channels) // groups)
        if self.family == "narrow" and groups == 1 and self.rng.random() < 0.15:
            outputs = choice([16, 24, 32])  # A first layer, and a narrow one after it.
        kernel = choice([1, 1, 1, 3, 3] if self.family == "sparse" else [1, 2, 3, 3, 3, 5, 7])
        stride, dilation = choice([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (1, 6), (3, 1)])
        same = stride == 1 and kernel % 2 and self.rng.random() < 0.6
        window = kernel, stride, dilation, groups
        return self.finish(self.conv(self.rectified(x), outputs, *window, same=same))

    def block_join(self, x):
        rng, y = self.rng, self.rectified(x)
        parts = [
            self.finish(self.conv(y, rng.choice(self.channels), rng.choice([1, 3]), same=True))
            for _ in range(rng.randint(1, 2))
        ]
        parts.insert(rng.randint(0, len(parts)), self.partner(x, 1))
        shape = list(self.shapes[x])
        shape[1] = sum(self.shapes[part][1] for part in parts)
        return self.block_layer(self.add("Concat", parts, shape, axis=1))

    def block_upward(self, x):
        rng, (batch, channels, *sizes) = self.rng, self.shapes[x]
        kernel, outputs = rng.randint(2, 4), rng.choice(self.channels)
        w = self.weight((channels, outputs, kernel, kernel), channels * kernel)
        shape = batch, outputs, *(2 * size - 2 + kernel for size in sizes)
        y = self.add("ConvTranspose", [self.rectified(x), w], shape, strides=[2, 2])
        return self.finish(y)

    def block_wide_pool(self, x):
        rng, (batch, channels, *sizes) = self.rng, self.shapes[x]
        kernel, stride, dilation = rng.randint(2, 3), rng.randint(2, 3), rng.choice([1, 1, 2])
        span, ceil, pad = (kernel - 1) * dilation + 1, rng.randint(0, 1), rng.randint(0, 1)
        if min(sizes) <= span:
            return self.add("Sigmoid", [x])
        counts = [(size + 2 * pad - span + ceil * (stride - 1)) // stride + 1 for size in sizes]
        # ONNX's inference of shapes counts a window that starts in the end padding.
        if any((n - 1) * stride >= size + pad for n, size in zip(counts, sizes, strict=True)):
            ceil, counts = 0, [(size + 2 * pad - span) // stride + 1 for size in sizes]
        attributes = {
            "kernel_shape": [kernel] * 2,
            "strides": [stride] * 2,
            "dilations": [dilation] * 2,
            "pads": [pad] * 4,
            "ceil_mode": ceil,
        }
        op = rng.choice(["MaxPool", "AveragePool"])
        return self.add(op, [x], (batch, channels, *counts), **attributes)

    def block_cold(self, x):
        """A node that runs in NumPy, between two layers."""
        return self.block_layer(self.add(self.rng.choice(["Atan", "Asinh"]), [x]))
