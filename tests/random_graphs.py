"""Seeded random ONNX models, made of the patterns that the runtime rewrites."""

import itertools
import math
import random

import numpy as np
from helpers import normal
from onnx import TensorProto, helper, numpy_helper

CHANNELS = 1, 3, 4, 8, 16, 19, 24, 40, 70
LARGEST = 200_000  # elements in a tensor that more is built on


class RandomGraph:
    """`model` and its `feeds`. Values stay near 1 in size, so that one error bound suits all."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.nodes, self.weights, self.shapes, self.numbers = [], {}, {}, itertools.count()
        size = rng.choice([3, 9, 17, 36, 60])
        shape = (
            rng.choice([1, 1, 2, 3]),
            rng.choice(CHANNELS),
            *(rng.randint(size // 2, size) for _ in "hw"),
        )
        self.shapes["x"], self.feeds = shape, {"x": normal(*shape, seed=seed)}
        blocks, x = [getattr(self, n) for n in dir(self) if n.startswith("block_")], "x"
        blocks += [self.block_conv, self.block_residual, self.block_concat]
        ends = ["x"]
        for _ in range(rng.randint(3, 8)):
            if rng.random() < 0.25 or x not in self.images() or math.prod(self.shapes[x]) > LARGEST:
                x = rng.choice(
                    [t for t in self.images() if t == "x" or math.prod(self.shapes[t]) <= LARGEST]
                )
            ends.append(x := rng.choice(blocks)(x))
        read = {name for node in self.nodes for name in node.input}
        outputs = [
            t
            for t in self.shapes
            if t not in self.feeds and ((t in ends and t not in read) or rng.random() < 0.06)
        ]
        ports = (
            [helper.make_tensor_value_info(t, TensorProto.FLOAT, self.shapes[t]) for t in names]
            for names in (self.feeds, outputs)
        )
        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        graph = helper.make_graph(self.nodes, "random", *ports, weights)
        self.model = helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]
        )

    def images(self):
        return [name for name, shape in self.shapes.items() if len(shape) == 4]

    def add(self, op, inputs, shape=None, **attributes):
        """A node's output, by default of its inputs' broadcast shape. Arrays become weights."""
        names = [t if isinstance(t, str) else self.constant(t) for t in inputs]
        if shape is None:
            shape = np.broadcast_shapes(
                *(self.shapes.get(t) or self.weights[t].shape for t in names)
            )
        self.shapes[name := f"t{next(self.numbers)}"] = tuple(shape)
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def constant(self, value):
        self.weights[name := f"w{next(self.numbers)}"] = np.asarray(value)
        return name

    def values(self, *shape):
        return normal(*shape, seed=next(self.numbers))

    def weight(self, shape, terms):
        """Weights for sums of so many terms: often the very ones that another node uses."""
        same = [n for n, w in self.weights.items() if w.shape == shape and n.startswith("shared")]
        if same and self.rng.random() < 0.7:
            return same[0]
        self.weights[name := f"shared{next(self.numbers)}"] = self.values(*shape) / math.sqrt(terms)
        return name

    def reshape(self, x, shape):
        return self.add("Reshape", [x, np.int64(shape)], shape)

    def transpose(self, x, order):
        return self.add("Transpose", [x], [self.shapes[x][axis] for axis in order], perm=order)

    def window(self, x, kernel, stride, dilation, most_padding):
        """The attributes of a window with uneven padding that fits, and its output's size."""
        span, pads, sizes = (kernel - 1) * dilation + 1, [], []
        for size in self.shapes[x][2:]:
            pair = [self.rng.randint(0, most_padding) for _ in range(2)]
            pads.append(pair if size + sum(pair) >= span else [span // 2, span // 2])
            sizes.append((size + sum(pads[-1]) - span) // stride + 1)
        flat = [pair[side] for side in (0, 1) for pair in pads]
        return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": flat}, sizes

    def conv(self, x, outputs, kernel=1, stride=1, dilation=1, groups=1, *, same=False):
        batch, channels, *sizes = self.shapes[x]
        if same:
            attributes = {"pads": [kernel // 2 * dilation] * 4}
        else:
            attributes, sizes = self.window(x, kernel, stride, dilation, kernel)
        shape = outputs, channels // groups, kernel, kernel
        inputs = [x, self.weight(shape, math.prod(shape[1:])), self.values(outputs)]
        attributes |= {"group": groups, "dilations": [dilation] * 2}
        return self.add(
            "Conv", inputs[: self.rng.randint(2, 3)], (batch, outputs, *sizes), **attributes
        )

    def finish(self, x):
        """Some of what follows a convolution."""
        rng, channels = self.rng, self.shapes[x][1]
        if rng.random() < 0.3:
            terms = [self.values(channels) for _ in range(4)]
            x = self.add("BatchNormalization", [x, *terms[:3], 1 + terms[3] ** 2], self.shapes[x])
        return self.add("Relu", [x]) if rng.random() < 0.4 else x

    def partner(self, x, free_axis=None):
        """Any tensor so far with the shape of `x` but for one axis, which may be `x` itself."""

        def key(name):
            return [size for axis, size in enumerate(self.shapes[name]) if axis != free_axis]

        return self.rng.choice(
            [
                name
                for name in self.shapes
                if len(self.shapes[name]) == len(self.shapes[x]) and key(name) == key(x)
            ]
        )

    def block_conv(self, x):
        choice, channels = self.rng.choice, self.shapes[x][1]
        groups = choice([1, 1, 1, channels, math.gcd(channels, 4)])
        outputs = choice(CHANNELS) if groups == 1 else channels * choice([1, 1, 2])
        window = choice([1, 2, 3, 3, 5]), choice([1, 1, 2]), choice([1, 1, 1, 2])
        return self.finish(self.conv(x, outputs, *window, groups))

    def block_residual(self, x):
        y = self.finish(self.conv(x, self.shapes[x][1], self.rng.choice([1, 3]), same=True))
        return self.finish(self.add("Add", self.rng.sample([y, self.partner(x)], 2)))

    def block_bottleneck(self, x):
        rng, wide, y = self.rng, self.rng.choice([24, 40, 96]), x
        y = self.finish(self.conv(y, wide, same=rng.random() < 0.8))
        window = rng.choice([3, 5]), rng.choice([1, 2])
        y = self.finish(self.conv(y, wide, *window, groups=wide, same=rng.random() < 0.5))
        y = self.conv(y, self.shapes[x][1], same=rng.random() < 0.8)
        return self.add("Add", [y, self.partner(y)])

    def block_conv_transpose(self, x):
        rng, (batch, channels, *sizes) = self.rng, self.shapes[x]
        kernel, stride, groups = (
            rng.randint(1, 4),
            rng.choice([1, 2, 2, 3]),
            rng.choice([1, 1, channels]),
        )
        outputs = rng.choice(CHANNELS) if groups == 1 else 1
        pads, extra = [rng.randint(0, (kernel - 1) // 2) for _ in range(4)], rng.randrange(stride)
        sizes = [(s - 1) * stride + kernel + extra - sum(pads[i::2]) for i, s in enumerate(sizes)]
        w = self.weight((channels, outputs, kernel, kernel), channels // groups * kernel)
        attributes = {
            "strides": [stride] * 2,
            "pads": pads,
            "output_padding": [extra] * 2,
            "group": groups,
        }
        return self.finish(
            self.add("ConvTranspose", [x, w], (batch, outputs * groups, *sizes), **attributes)
        )

    def block_pad(self, x):
        rng, mode = self.rng, self.rng.choice(["constant", "constant", "edge", "reflect"])
        limits = [
            0,
            rng.choice([0, 2]) * (mode == "constant"),
            *(min(s - 1, 3) for s in self.shapes[x][2:]),
        ]
        pads = [rng.randint(0, limit) for limit in limits * 2]
        shape = [size + sum(pads[axis::4]) for axis, size in enumerate(self.shapes[x])]
        y = self.add(
            "Pad", [x, np.int64(pads), np.float32(rng.choice([0, 0, 0.5]))], shape, mode=mode
        )
        return self.block_conv(y) if rng.random() < 0.6 else y

    def block_pool(self, x):
        rng = self.rng
        x = self.block_conv(x) if rng.random() < 0.7 else x
        kernel, stride = rng.choice([(2, 2), (2, 2), (3, 2), (3, 1), (3, 3)])
        attributes, sizes = self.window(x, kernel, stride, 1, rng.choice([0, kernel - 1]))
        if (op := rng.choice(["MaxPool", "AveragePool"])) == "AveragePool":
            attributes["count_include_pad"] = rng.randint(0, 1)
        return self.finish(self.add(op, [x], (*self.shapes[x][:2], *sizes), **attributes))

    def block_concat(self, x):
        axis = self.rng.choice([1, 1, 1, 0, 2, 3])
        for _ in range(self.rng.randint(1, 2)):
            parts = [x, *(self.partner(x, axis) for _ in range(self.rng.randint(0, 2)))]
            if axis == 1 and self.rng.random() < 0.6:
                parts.append(self.conv(x, self.rng.choice(CHANNELS), same=True))
            self.rng.shuffle(parts)
            shape = list(self.shapes[x])
            shape[axis] = sum(self.shapes[part][axis] for part in parts)
            x = self.add("Concat", parts, shape, axis=axis)
        return x

    def block_split(self, x):
        rng, axis = self.rng, self.rng.choice([1, 1, 0, 2, 3])
        shape = list(self.shapes[x])
        size = shape[axis]
        if size == 1 or rng.random() < 0.4:
            step = rng.choice([-2, -1, 2])
            start, stop = (0, size) if step > 0 else (size - 1, -size - 1)
            shape[axis] = -(-size // abs(step))
            return self.add("Slice", [x, *np.int64([[start], [stop], [axis], [step]])], shape)
        shape[axis] = first = rng.randint(1, size - 1)
        y = self.add("Split", [x, np.int64([first, size - first])], shape, axis=axis)
        shape[axis] = size - first
        self.shapes[f"{y}_rest"] = tuple(shape)
        self.nodes[-1].output.append(f"{y}_rest")
        return self.add("Concat", [self.finish(f"{y}_rest"), y], self.shapes[x], axis=axis)

    def block_rearrange(self, x):
        rng, (batch, channels, height, width) = self.rng, self.shapes[x]
        kind = rng.randrange(4)
        if kind == 0 and channels % 4 == 0:
            shape = batch, channels // 4, 2 * height, 2 * width
            return self.add(
                "DepthToSpace", [x], shape, blocksize=2, mode=rng.choice(["DCR", "CRD"])
            )
        if kind == 1 and channels % 2 == 0:
            y = self.reshape(x, (batch, 2, channels // 2, height, width))
            return self.reshape(self.transpose(y, (0, 2, 1, 3, 4)), self.shapes[x])
        if kind == 2:
            return self.reshape(x, (batch, *rng.sample([channels, height, width], 3)))
        return self.transpose(x, rng.sample(range(4), 4))

    def block_reduce(self, x):
        rng, op = self.rng, self.rng.choice(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin"])
        rank = len(self.shapes[x])
        axes = sorted(rng.sample(range(rank), rng.randint(1, rank)))
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shapes[x])]
        # The mean of values of both signs may be so small that only rounding is left of it.
        y = self.add(op, [self.add("Abs", [x])], shape, axes=axes)
        return self.add("Add", [x, y]) if rng.random() < 0.8 else y

    def block_other_rank(self, x):
        """Some work on the same elements as a tensor of two to six axes."""
        rng, shape = self.rng, list(self.shapes[x])
        for _ in range(2):
            axis = rng.randrange(len(shape) - 1)
            if rng.random() < 0.4:
                shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
            else:
                factor = math.gcd(shape[axis + 1], rng.choice([2, 3, 4]))
                shape[axis + 1 : axis + 2] = factor, shape[axis + 1] // factor
        rank = len(shape)
        y = self.transpose(self.reshape(x, shape), rng.sample(range(rank), rank))
        y = rng.choice([self.block_softmax, self.block_reduce, self.block_arithmetic])(y)
        return (
            self.reshape(y, self.shapes[x]) if math.prod(self.shapes[y]) == math.prod(shape) else y
        )

    def block_computed_weights(self, x):
        batch, channels, height, width = self.shapes[x]
        shape = self.rng.choice(CHANNELS), channels, 3, 3
        name = f"x{next(self.numbers)}"
        self.shapes[name], self.feeds[name] = shape, self.values(*shape)
        w = self.add("Div", [name, np.float32(3 * math.sqrt(channels))])
        return self.add("Conv", [x, w], (batch, shape[0], height, width), pads=[1] * 4)

    def block_softmax(self, x):
        return self.add(
            "Softmax", [self.add("Tanh", [x])], axis=self.rng.randrange(len(self.shapes[x]))
        )

    def block_matmul(self, x):
        rng, (*outer, rows, depth) = self.rng, self.shapes[x]
        if rng.random() < 0.4 and rows < 64:
            right = self.transpose(self.partner(x), (0, 1, 3, 2))
            y = self.add("MatMul", [x, right], (*outer, rows, rows))
            return self.add("Div", [y, np.float32(depth)])
        columns, leading = rng.choice(CHANNELS), rng.choice([(), (), outer[1:], (outer[0], 1)])
        y = self.add(
            "MatMul", [x, self.weight((*leading, depth, columns), depth)], (*outer, rows, columns)
        )
        return self.add("Add", [y, self.values(columns)])

    def block_resize(self, x):
        rng, shape = self.rng, self.shapes[x]
        # No position falls halfway between pixels, where rounding would pick the nearest one.
        mode = rng.choice(["nearest", "linear"])
        sizes = [
            size * rng.randint(1, 3) if mode == "nearest" else rng.randint(1, 2 * size)
            for size in shape[2:]
        ]
        shape = *shape[:2], *sizes
        return self.finish(self.add("Resize", [x, "", "", np.int64(shape)], shape, mode=mode))

    def block_arithmetic(self, x):
        rng = self.rng
        for _ in range(rng.choice([1, 2, 3, 15])):
            shape = [rng.choice([1, size]) for size in self.shapes[x]][rng.randint(0, 4) :]
            op = rng.choice(["Add", "Sub", "Mul", "Div", "Max", "LeakyRelu", "Sigmoid"])
            other = 1 + abs(self.values(*shape)) / 4
            if op in ("LeakyRelu", "Sigmoid"):
                x = self.add(op, [x])
            elif op == "Div":
                x = self.add(op, [x, other])
            else:
                other = self.partner(x) if op in ("Add", "Max") and rng.random() < 0.5 else other
                x = self.add(op, rng.sample([x, other], 2))
        return x

    def block_second_input(self, x):
        shape = tuple(self.rng.choice([1, size, size]) for size in self.shapes[x])
        name = f"x{next(self.numbers)}"
        self.shapes[name], self.feeds[name] = shape, self.values(*shape)
        return self.add(self.rng.choice(["Add", "Mul"]), [x, name])
