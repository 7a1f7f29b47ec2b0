"""ATen operators in ONNX's vocabulary.

A rule takes a `Writer` and the operator's own arguments, and gives its first result.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faltung.torch import operators
from faltung.torch.compiler import resizing
from faltung.torch.compiler.sizes import value_of
from faltung.torch.compiler.writer import Writer, integers, require

Rule = Callable[..., str]
R = TypeVar("R", bound=Rule)
Numbers = Sequence[Any]

aten = torch.ops.aten
RULES: dict[object, Rule] = {}
# The operators for whose sake it pays to enter the runtime.
PRODUCTS = {
    *(aten.convolution.default, operators.convolution),
    *(aten.addmm.default, aten.mm.default, aten.bmm.default),
}


def rule(*targets: object) -> Callable[[R], R]:
    """Register the rule for some overloads."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(targets, function))
        return function

    return register


def _same(op: str, g: Writer, *inputs: Any) -> str:
    return g(op, *inputs)


for _op, _targets in {
    "Abs": [aten.abs.default],
    "Clip": [aten.clamp_min.default],
    "Div": [aten.div.Tensor, aten.div.Scalar],
    "Erf": [aten.erf.default],
    "Exp": [aten.exp.default],
    "HardSwish": [aten.hardswish.default],
    "Log": [aten.log.default],
    "MatMul": [aten.mm.default, aten.bmm.default],
    "Max": [aten.maximum.default],
    "Min": [aten.minimum.default],
    "Mish": [aten.mish.default],
    "Mul": [aten.mul.Tensor, aten.mul.Scalar],
    "Neg": [aten.neg.default],
    "PRelu": [aten._prelu_kernel.default],
    "Pow": [aten.pow.Tensor_Scalar],
    "Reciprocal": [aten.reciprocal.default],
    "Relu": [aten.relu.default],
    "Sigmoid": [aten.sigmoid.default],
    "Sqrt": [aten.sqrt.default],
    "Swish": [aten.silu.default],
    "Tanh": [aten.tanh.default],
}.items():
    rule(*_targets)(functools.partial(_same, _op))


def _both(values: Numbers) -> tuple[int, ...]:
    return integers(values) * (2 // len(values))


def _rank(x: fx.Node) -> int:
    return int(value_of(x).dim())


# Products and windows


@rule(aten.convolution.default, operators.convolution)
def _convolution(g: Writer, x: fx.Node, w: fx.Node, bias: Any, *window: Any) -> str:
    stride, padding, dilation, transposed, extra, groups = window
    require(_rank(x) in (3, 4))

    def axes(values: Numbers) -> tuple[int, ...]:
        return _both(values)[: _rank(x) - 2]

    attributes = {"strides": axes(stride), "pads": axes(padding) * 2, "dilations": axes(dilation)}
    if transposed:
        attributes["output_padding"] = axes(extra)
    op = "ConvTranspose" if transposed else "Conv"
    return g(op, x, w, bias, group=integers([groups])[0], **attributes)


@rule(aten.addmm.default)
def _linear(g: Writer, bias: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> str:
    return g("Gemm", a, b, bias, alpha=alpha, beta=beta)


def _pool(
    g: Writer, op: str, x: fx.Node, kernel: Numbers, stride: Numbers, padding: Numbers, **more: Any
) -> str:
    require(_rank(x) == 4)
    strides, pads = _both(stride or kernel), _both(padding) * 2
    return g(op, x, kernel_shape=_both(kernel), strides=strides, pads=pads, **more)


@rule(aten.max_pool2d_with_indices.default)
def _max_pool(
    g: Writer,
    x: fx.Node,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    dilation: Numbers = (1,),
    ceil_mode: bool = False,
) -> str:
    more = {"dilations": _both(dilation), "ceil_mode": int(ceil_mode)}
    return _pool(g, "MaxPool", x, kernel, stride, padding, **more)


@rule(aten.avg_pool2d.default)
def _average_pool(
    g: Writer,
    x: fx.Node,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> str:
    require(divisor is None)
    more = {"count_include_pad": int(counts_padding), "ceil_mode": int(ceil_mode)}
    return _pool(g, "AveragePool", x, kernel, stride, padding, **more)


@rule(aten._adaptive_avg_pool2d.default)
def _adaptive_pool(g: Writer, x: fx.Node, size: Numbers) -> str:
    kernel, rest = zip(*map(divmod, integers(value_of(x).shape[-2:]), integers(size)), strict=True)
    require(not any(rest))
    return _average_pool(g, x, kernel)


@rule(resizing.interpolate)
def _resize(g: Writer, x: fx.Node, _size: Any, scale: Any, mode: str, corners: bool | None) -> str:
    transform = "align_corners" if corners else "half_pixel"
    if mode == "nearest":
        # At other ratios, PyTorch's choice of pixel follows the rounding of float32.
        pairs = zip(g.result.shape, value_of(x).shape, strict=True)
        require(scale or all(statically_known_true(new % old == 0) for new, old in pairs))
        transform = "asymmetric"
    how = {"coordinate_transformation_mode": transform, "nearest_mode": "floor"}
    return g("Resize", x, None, None, g.vector(g.result.shape), mode=resizing.MODES[mode], **how)


# Element-wise operators


@rule(aten.add.Tensor, aten.add.Scalar)
def _add(g: Writer, a: Any, b: Any, alpha: Any = 1) -> str:
    return g("Add", a, b if alpha == 1 else g("Mul", b, alpha))


@rule(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(g: Writer, a: Any, b: Any, alpha: Any = 1) -> str:
    return g("Sub", a, b if alpha == 1 else g("Mul", b, alpha))


@rule(aten.rsub.Tensor, aten.rsub.Scalar)
def _subtract_from(g: Writer, a: Any, b: Any, alpha: Any = 1) -> str:
    return _subtract(g, b, a, alpha)


@rule(aten.rsqrt.default)
def _inverse_root(g: Writer, x: fx.Node) -> str:
    return g("Reciprocal", g("Sqrt", x))


@rule(aten.clamp.default)
def _clamp(g: Writer, x: fx.Node, low: Any = None, high: Any = None) -> str:
    return g("Clip", x, low, high)


@rule(aten.hardtanh.default)
def _hardtanh(g: Writer, x: fx.Node, low: Any = -1, high: Any = 1) -> str:
    return g("Clip", x, low, high)


@rule(aten.hardsigmoid.default)
def _hardsigmoid(g: Writer, x: fx.Node) -> str:
    return g("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@rule(aten.leaky_relu.default)
def _leaky_relu(g: Writer, x: fx.Node, slope: Any = 0.01) -> str:
    return g("LeakyRelu", x, alpha=slope)


@rule(aten.elu.default)
def _elu(g: Writer, x: fx.Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> str:
    require(input_scale == 1)
    return g("Elu", x, alpha=alpha) if scale == 1 else g("Selu", x, alpha=alpha, gamma=scale)


@rule(aten.gelu.default)
def _gelu(g: Writer, x: fx.Node, *, approximate: str = "none") -> str:
    return g("Gelu", x, approximate=approximate)


# Reductions and normalizations


def _reduce(
    op: str, g: Writer, x: fx.Node, axes: Any = None, keep: bool = False, *, dtype: Any = None
) -> str:
    require(_rank(x) and dtype is None)
    return g(op, x, g.vector(integers(axes or range(_rank(x)))), keepdims=int(keep))


rule(aten.mean.dim, aten.mean.default)(functools.partial(_reduce, "ReduceMean"))
rule(aten.sum.dim_IntList, aten.sum.default)(functools.partial(_reduce, "ReduceSum"))
rule(aten.amax.default)(functools.partial(_reduce, "ReduceMax"))
rule(aten.amin.default)(functools.partial(_reduce, "ReduceMin"))


def _softmax(op: str, g: Writer, x: fx.Node, axis: int, _half_to_float: bool) -> str:
    require(_rank(x))
    return g(op, x, axis=axis)


rule(aten._softmax.default)(functools.partial(_softmax, "Softmax"))
rule(aten._log_softmax.default)(functools.partial(_softmax, "LogSoftmax"))


def _affine(g: Writer, w: Any, bias: Any, shape: Numbers) -> tuple[Any, Any]:
    return g.filled(w, 1, shape), g.filled(bias, 0, shape)


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(g: Writer, x: fx.Node, w: Any, bias: Any, *others: Any) -> str:
    mean, variance, _momentum, epsilon = others
    terms = _affine(g, w, bias, g.result.shape[1:2])
    return g("BatchNormalization", x, *terms, mean, variance, epsilon=epsilon)


@rule(aten.native_layer_norm.default)
def _layer_norm(g: Writer, x: fx.Node, shape: Numbers, w: Any, bias: Any, epsilon: Any) -> str:
    terms = _affine(g, w, bias, shape)
    return g("LayerNormalization", x, *terms, axis=-len(shape), epsilon=epsilon)


@rule(aten.native_group_norm.default)
def _group_norm(g: Writer, x: fx.Node, w: Any, bias: Any, *others: Any) -> str:
    *_sizes, groups, epsilon = others
    terms = _affine(g, w, bias, g.result.shape[1:2])
    return g("GroupNormalization", x, *terms, num_groups=groups, epsilon=epsilon)


# Operators that move elements


@rule(aten.clone.default, aten.alias.default, aten.detach.default)
def _identity(g: Writer, x: fx.Node, **_memory_format: Any) -> str:
    return g("Identity", x)


@rule(aten.as_strided.default)
def _restride(g: Writer, x: fx.Node, shape: Numbers, _strides: Numbers, _offset: Any = 0) -> str:
    """Global pooling chooses the strides of its axes of 1 in this way."""
    old, new = value_of(x), g.result
    require(old.dim() == len(shape))
    pairs = [(old.storage_offset(), new.storage_offset()), *zip(old.shape, new.shape, strict=True)]
    for axis, size in enumerate(old.shape):
        if not statically_known_true(size == 1):
            pairs.append((old.stride(axis), new.stride(axis)))
    require(all(statically_known_true(a == b) for a, b in pairs))
    return g("Identity", x)


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _reshape(g: Writer, x: Any, *_: Any) -> str:
    return g("Reshape", x, g.vector(g.result.shape))


@rule(aten.expand.default)
def _expand(g: Writer, x: fx.Node, _shape: Numbers, **_implicit: bool) -> str:
    return g("Expand", x, g.vector(g.result.shape))


@rule(aten.permute.default)
def _permute(g: Writer, x: fx.Node, order: Numbers) -> str:
    return g("Transpose", x, perm=tuple(axis % _rank(x) for axis in integers(order)))


@rule(aten.transpose.int, aten.t.default)
def _transpose(g: Writer, x: fx.Node, first: int = 0, second: int = -1) -> str:
    require(order := list(range(_rank(x))))
    order[first], order[second] = order[second], order[first]
    return _permute(g, x, order)


@rule(aten.slice.Tensor)
def _slice(
    g: Writer, x: fx.Node, axis: int = 0, start: Any = None, stop: Any = None, step: Any = 1
) -> str:
    start, stop = 0 if start is None else start, value_of(x).shape[axis] if stop is None else stop
    return g("Slice", x, *[g.vector([number]) for number in (start, stop, axis, step)])


@rule(aten.select.int)
def _select(g: Writer, x: fx.Node, axis: int, index: Any) -> str:
    (position,) = integers([index])
    return _reshape(g, _slice(g, x, axis, position, position + 1 or None))


SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}


@rule(operator.getitem)
def _one_of(g: Writer, source: fx.Node, index: int) -> str:
    """A part of a split, or the first result of an operator whose others go unused."""
    if source.target in SPLITS:
        x, _, axis, *_ = (*source.args, 0)
        assert isinstance(x, fx.Node)
        assert isinstance(axis, int)
        sizes = [part.shape[axis] for part in value_of(source)]
        return _slice(g, x, axis, sum(sizes[:index]), sum(sizes[: index + 1]))
    require(source.target in RULES and index == 0 and len(source.users) == 1)
    return RULES[source.target](g, *source.args, **source.kwargs)


@rule(aten.cat.default)
def _concatenate(g: Writer, parts: Sequence[fx.Node], axis: int = 0) -> str:
    return g("Concat", *parts, axis=axis)


def _pad(mode: str, g: Writer, x: fx.Node, widths: Numbers, value: Any = 0) -> str:
    numbers = integers(widths)
    require(min(numbers, default=0) >= 0)
    rest = (0,) * (_rank(x) - len(numbers) // 2)
    pads = *rest, *numbers[-2::-2], *rest, *numbers[::-2]
    return g("Pad", x, g.vector(pads), value, mode=mode)


rule(aten.constant_pad_nd.default)(functools.partial(_pad, "constant"))
rule(aten.reflection_pad2d.default)(functools.partial(_pad, "reflect"))
rule(aten.replication_pad2d.default)(functools.partial(_pad, "edge"))


def _shuffle(op: str, g: Writer, x: fx.Node, factor: int) -> str:
    require(_rank(x) == 4)
    return g(op, x, blocksize=factor, mode="CRD")


rule(aten.pixel_shuffle.default)(functools.partial(_shuffle, "DepthToSpace"))
rule(aten.pixel_unshuffle.default)(functools.partial(_shuffle, "SpaceToDepth"))
