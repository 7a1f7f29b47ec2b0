"""Convolutions with the signatures of `torch.nn.functional`, which gets what we cannot serve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from faltung.torch.operators import convolution

Pair = int | Sequence[int]


def _is_plain(tensor: Tensor, x: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.dtype == x.dtype
    )


def _serves(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    """Whether these are real images on the CPU, and no mode needs PyTorch's own operator."""
    return (
        _is_plain(x, x)
        and _is_plain(w, x)
        and (bias is None or _is_plain(bias, x))
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and x.dtype in (torch.float32, torch.float64)
        and x.dim() in (3, 4)
        and w.dim() == 4
        and x.numel() > 0
        and w.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _pair(value: Pair) -> Sequence[int]:
    if not isinstance(value, tuple | list):
        return value, value  # type: ignore[return-value]
    return (value[0], value[0]) if len(value) == 1 else value


def _convolve(x: Tensor, *others: Any) -> Tensor:
    y: Tensor = convolution(x, *others) if x.dim() == 4 else convolution(x[None], *others)[0]
    return y


def conv2d(
    input: Tensor,  # noqa: A002
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with derivatives of any order."""
    x, strides, dilations = input, _pair(stride), _pair(dilation)
    served = _serves(x, weight, bias)
    if served and padding == "valid":
        padding = 0
    elif served and padding == "same" and tuple(strides) == (1, 1) and len(dilations) == 2:
        rows, columns = (dilations[i] * (weight.shape[2 + i] - 1) for i in range(2))
        padding = rows // 2, columns // 2
        if rows % 2 or columns % 2:
            x = functional.pad(x, (0, columns % 2, 0, rows % 2))
    if not served or isinstance(padding, str):
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return _convolve(x, weight, bias, strides, _pair(padding), dilations, False, (0, 0), groups)


def conv_transpose2d(
    input: Tensor,  # noqa: A002
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, with derivatives of any order."""
    tensors = input, weight, bias
    if not _serves(*tensors):
        return torch.conv_transpose2d(*tensors, stride, padding, output_padding, groups, dilation)
    window = _pair(stride), _pair(padding), _pair(dilation), True, _pair(output_padding), groups
    return _convolve(*tensors, *window)
