"""Random fully convolutional graphs with branches, which take any input size.

Weights are positive and nothing is non-linear, so a gradient is non-zero wherever it can be.
"""

import numpy as np
import onnx
from onnx import helper


class FieldGraph:
    """A `model` of some blocks on 4 channels. With `mirrors`, padding may repeat pixels."""

    def __init__(self, seed, blocks=3, *, mirrors=False):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.mirrors = [], [], mirrors
        kinds = [name for name in dir(self) if name.startswith("block_")]
        x = "x"
        for index in range(blocks):
            x = getattr(self, self.pick(*kinds) if index else kinds[seed % len(kinds)])(x)
        ports = [helper.make_tensor_value_info("x", 1, ["N", 4, "H", "W"])]
        result = [helper.make_tensor_value_info(x, 1, None)]
        graph = helper.make_graph(self.nodes, "fields", ports, result, self.weights)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])
        self.output = x

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def two(self, *options):
        return [self.pick(*options), self.pick(*options)]

    def add(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value):
        name = f"c{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, *shape):
        values = self.random.uniform(0.5, 1.5, shape) / np.prod(shape[1:])
        return self.constant(values.astype(np.float32))

    def same(self, x, inputs=4, outputs=4):
        """A convolution that keeps the size, with its padding spread at random."""
        kernel, dilations = self.two(1, 2, 3), self.two(1, 1, 2)
        totals = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        before = [int(self.random.integers(total + 1)) for total in totals]
        pads = before + [total - b for total, b in zip(totals, before, strict=True)]
        w = self.weight(outputs, inputs, *kernel)
        return self.add("Conv", x, w, pads=pads, dilations=dilations)

    def block_strided(self, x):
        pads = self.pick({"auto_pad": "SAME_UPPER"}, {"pads": self.two(0, 1, 2) + self.two(0, 1)})
        w = self.weight(4, 4, *self.two(1, 3))
        return self.add("Conv", x, w, strides=self.two(1, 2, 3), **pads)

    def block_pool(self, x):
        window = {"kernel_shape": self.two(2, 3), "strides": self.two(1, 2)}
        return self.add(
            "AveragePool", x, ceil_mode=self.pick(0, 1), pads=self.two(0, 1) * 2, **window
        )

    def block_residual(self, x):
        return self.add("Add", x, self.same(self.same(x)))

    def block_concat(self, x):
        return self.same(self.add("Concat", self.same(x), self.same(x), axis=1), inputs=8)

    def block_transposed(self, x):
        w, pads = self.weight(4, 4, *self.two(1, 2, 3, 4)), self.two(0, 1) + self.two(0, 1)
        return self.add(
            "ConvTranspose", x, w, strides=self.two(2, 3), dilations=self.two(1, 2), pads=pads
        )

    def resize(self, x, *scales):
        transform = self.pick("half_pixel", "asymmetric")
        factors = self.constant(np.float32([1, 1, *scales]))
        mode = self.pick("nearest", "linear")
        return self.add(
            "Resize", x, "", factors, mode=mode, coordinate_transformation_mode=transform
        )

    def block_resize(self, x):
        return self.resize(x, *self.two(0.5, 1.5, 2, 3))

    def block_hourglass(self, x):
        """Down and up again, cropped to the size of the branch that it joins."""
        low = self.add("Conv", x, self.weight(4, 4, 3, 3), strides=[2, 2], pads=[1] * 4)
        if self.pick(0, 1):
            up = self.resize(self.same(low), 2, 2)
        else:
            up = self.add("DepthToSpace", self.same(low, outputs=16), blocksize=2)
        cropped = self.add("Slice", up, self.constant([0] * 4), self.add("Shape", x))
        return self.add("Add", x, cropped)

    def block_turned(self, x):
        turned = self.same(self.add("Transpose", x, perm=[0, 1, 3, 2]))
        return self.add("Transpose", turned, perm=[0, 1, 3, 2])

    def block_crop_and_pad(self, x):
        pads = self.constant([0, 0, *self.two(-2, 0, 3), 0, 0, *self.two(-1, 0, 2)])
        mode = self.pick("reflect", "edge") if self.mirrors else "constant"
        return self.same(self.add("Pad", x, pads, mode=mode))
