"""ResNet-50 as an ONNX model, made from timm's weights so that the example needs no PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper


def resnet50(weights: Mapping[str, NDArray[np.float32]]) -> onnx.ModelProto:
    """From normalised RGB images of any size, as NCHW, to the probabilities of 1000 classes."""
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(x: str, conv: str, norm: str, stride: int = 1) -> str:
        kernel = weights[f"{conv}.weight"].shape[-1]
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        x = add("Conv", conv, x, f"{conv}.weight", **window)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", norm, x, *parts)

    def relu(x: str) -> str:
        return add("Relu", f"{x}.relu", x)

    x = relu(convolve("image", "conv1", "bn1", stride=2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        for index in range(depth):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = relu(convolve(x, f"{block}.conv1", f"{block}.bn1"))
            y = relu(convolve(y, f"{block}.conv2", f"{block}.bn2", stride))
            y = convolve(y, f"{block}.conv3", f"{block}.bn3")
            if index == 0:
                x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = relu(add("Add", block, y, x))
    x = add("Flatten", "features", add("GlobalAveragePool", "pool", x))
    add("Softmax", "probabilities", add("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1))

    read = {name for node in nodes for name in node.input}
    float32 = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        nodes,
        "resnet50",
        [helper.make_tensor_value_info("image", float32, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("probabilities", float32, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in read],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
