"""ONNX graphs in float64 PyTorch, whose autograd is the oracle for gradients."""

import functools
import operator

import numpy as np
import onnx
import torch
from torch.nn import functional


def _padded(x, a, value=0.0):
    top, left, bottom, right = a.get("pads", (0,) * 4)
    return functional.pad(x, (left, right, top, bottom), value=value)


def _window(a):
    return {"stride": a.get("strides", 1), "dilation": a.get("dilations", 1)}


def _conv(a, x, w, b=None):
    return functional.conv2d(_padded(x, a), w, b, groups=a.get("group", 1), **_window(a))


def _conv_transpose(a, x, w, b=None):
    y = functional.conv_transpose2d(x, w, groups=a.get("group", 1), **_window(a))
    (top, left, bottom, right), extra = a.get("pads", (0,) * 4), a.get("output_padding", (0, 0))
    y = functional.pad(y, (0, extra[1], 0, extra[0]))
    y = functional.pad(y, (-left, -right, -top, -bottom))
    return y if b is None else y + b[:, None, None]


def _max_pool(a, x):
    x, rounds_up = _padded(x, a, -np.inf), bool(a.get("ceil_mode"))
    return functional.max_pool2d(x, a["kernel_shape"], ceil_mode=rounds_up, **_window(a))


def _average_pool(a, x):
    ones = _padded(torch.ones_like(x), a, float(a.get("count_include_pad", 0)))
    window = a["kernel_shape"], a.get("strides", 1), 0, bool(a.get("ceil_mode"))
    return functional.avg_pool2d(_padded(x, a), *window) / functional.avg_pool2d(ones, *window)


def _pad(a, x, pads, value=0.0):
    if (mode := a.get("mode", "constant")) == "constant":
        widths = pads.reshape(2, -1).T.flip(0).flatten().tolist()
        inside = functional.pad(torch.ones_like(x), widths)
        return functional.pad(x, widths) + (1 - inside) * value
    for axis, widths in enumerate(pads.reshape(2, -1).T.tolist()):
        x = x.index_select(axis, torch.tensor(np.pad(np.arange(x.shape[axis]), widths, mode)))
    return x


def _slice(_, x, *bounds):
    for start, stop, axis, step in zip(*(b.tolist() for b in bounds), strict=True):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:stop:step]))
    return x


def _resize(a, x, _roi, scales, sizes=None):
    mode = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}[a["mode"]]
    if sizes is None:
        return functional.interpolate(x, scale_factor=scales.tolist()[2:], mode=mode)
    return functional.interpolate(x, sizes.tolist()[2:], mode=mode)


def _batch_norm(a, x, scale, bias, mean, variance):
    if a.get("training_mode"):
        return functional.batch_norm(x, None, None, scale, bias, training=True)
    scale, bias, mean, variance = (v[:, None, None] for v in (scale, bias, mean, variance))
    return (x - mean) / (variance + 1e-5).sqrt() * scale + bias


def _depth_to_space(a, x):
    if a["mode"] == "DCR":
        x = x.unflatten(1, (a["blocksize"] ** 2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, a["blocksize"])


def _gemm(a, x, w, c=0.0):
    x, w = x.T if a.get("transA") else x, w.T if a.get("transB") else w
    return a.get("alpha", 1) * x @ w + a.get("beta", 1) * c


def _loss(function, a, x, labels, weights=None):
    options = {"ignore_index": a.get("ignore_index", -100), "reduction": a.get("reduction", "mean")}
    return function(x, labels.long(), None if weights is None else weights.detach(), **options)


_PLAIN = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Identity": torch.clone,
    "Clip": torch.clamp,
    "Flatten": lambda x: x.flatten(1),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "Expand": lambda x, shape: x.expand(shape.tolist()),
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "HardSigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax((2, 3), keepdim=True),
    "InstanceNormalization": lambda x, w, b: functional.instance_norm(x, weight=w, bias=b),
    "LayerNormalization": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "LeakyRelu": functional.leaky_relu,
    "Swish": functional.silu,
}
_WITH_ATTRIBUTES = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Pad": _pad,
    "Slice": _slice,
    "Resize": _resize,
    "BatchNormalization": _batch_norm,
    "DepthToSpace": _depth_to_space,
    "Gemm": _gemm,
    "SoftmaxCrossEntropyLoss": functools.partial(_loss, functional.cross_entropy),
    "NegativeLogLikelihoodLoss": functools.partial(_loss, functional.nll_loss),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "Split": lambda a, x, sizes: x.split(sizes.tolist(), a["axis"]),
    "Transpose": lambda a, x: x.permute(a["perm"]),
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "LogSoftmax": lambda a, x: x.log_softmax(a.get("axis", -1)),
    "ReduceMean": lambda a, x: x.mean(a["axes"], keepdim=True),
    "ReduceMax": lambda a, x: x.amax(a["axes"], keepdim=True),
    "ReduceMin": lambda a, x: x.amin(a["axes"], keepdim=True),
    "LRN": lambda a, x: functional.local_response_norm(x, a["size"], a["alpha"]),
}


def _apply(node, inputs):
    if node.op in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[node.op](node.attributes, *inputs)
    name = node.op.lower()
    return (_PLAIN.get(node.op) or getattr(functional, name, None) or getattr(torch, name))(*inputs)


def forward(graph, feeds):
    """Every tensor by name. Those of floats record their gradients."""
    tensors = {"": None}
    for name, array in ({n: w.value for n, w in graph.weights.items()} | feeds).items():
        x = torch.tensor(array)
        tensors[name] = x.double().requires_grad_() if x.is_floating_point() else x
    for node in graph.nodes:
        results = _apply(node, [tensors[name] for name in node.inputs])
        results = results if isinstance(results, tuple) else (results,)
        tensors.update(zip(node.outputs, results, strict=False))
    return tensors


def gradients(tensors, output_grads, wrt):
    """The gradients of some of `forward`'s tensors, with zeros for those that have no effect."""
    total = sum((tensors[name] * torch.tensor(dy)).sum() for name, dy in output_grads.items())
    found = torch.autograd.grad(total, [tensors[name] for name in wrt], materialize_grads=True)
    return {name: gradient.numpy() for name, gradient in zip(wrt, found, strict=True)}


def in_float64(model):
    """The model with its float32 weights, inputs and outputs made float64, in place."""
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(weight).astype(np.float64)
            weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return model
