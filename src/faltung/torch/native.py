"""The operators on CPU tensors. The engine reads them in place and writes into new ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import conv
from faltung.conv.arrays import Array, DType, Shape
from faltung.conv.geometry import Geometry, pair
from faltung.cpu import memory, pointwise
from faltung.cpu.plan import Plan
from faltung.cpu.views import View, dense_strides
from faltung.elementwise import Program
from faltung.torch.sharing import DTYPES, TorchThreads, array
from faltung.workload import ShapeError

_KEPT_LAYERS = 512


class ArgumentError(ShapeError, RuntimeError):
    """A bad argument. Code that was written for PyTorch expects a `RuntimeError`."""


class Window(NamedTuple):
    """The arguments of `aten::convolution` that follow its tensors."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def keywords(self, threads: int) -> dict[str, Any]:
        """What all the engine's calls take alike."""
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
            "threads": threads,
        }


def _window(arguments: Sequence[Any]) -> Window:
    return Window._make([tuple(value) if type(value) is list else value for value in arguments])


def new_image(shape: Sequence[int], x: Tensor, w: Tensor) -> Tensor:
    """An uninitialised image in the memory format that PyTorch chooses for these factors."""
    choose = torch._C._conv_determine_backend_memory_format
    memory_format = choose(x, w, torch._C._ConvBackend.Slow2d)  # type: ignore[attr-defined]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


def new_gradients(
    dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the gradients of x, w and the bias. One that is not wanted has no elements.

    With the weights' own strides, autograd keeps their gradient instead of copying it.
    """
    return (
        new_image(x.shape, x, w) if wanted[0] else x.new_empty(0),
        torch.empty_like(w) if wanted[1] else x.new_empty(0),
        x.new_empty(dy.shape[1] if wanted[2] else 0),
    )


@functools.lru_cache(_KEPT_LAYERS)
def _result_shape(x: Shape, w: Shape, bias: Shape | None, window: Window) -> Shape:
    try:
        geometry = Geometry.parse(*window[:3], window.groups, "NCHW", "OIHW")
        if window.transposed:
            extra = pair(window.output_padding, "output_padding", least=0)
            shape = geometry.transposed_workload(x, w, extra).input_shape
        else:
            shape = geometry.workload(x, w).output_shape
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    if bias not in (None, shape[3:]):
        raise ArgumentError(f"bias must have shape {shape[3:]}, not {tuple(bias or ())}")
    return geometry.layout.from_engine(shape)


def _check_types(x: Tensor, *others: Tensor) -> None:
    if x.dtype not in DTYPES or any(other.dtype != x.dtype for other in others):
        types = ", ".join(str(tensor.dtype) for tensor in (x, *others))
        raise TypeError(f"the tensors must be all float32 or all float64, not {types}")


def convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    """`aten::convolution` of images."""
    window = _window(arguments)
    _check_types(x, w, w if bias is None else bias)
    y = new_image(
        _result_shape(x.shape, w.shape, None if bias is None else bias.shape, window), x, w
    )
    arrays = array(x), array(w), None if bias is None else array(bias)
    with TorchThreads() as threads:
        options = window.keywords(threads)
        if window.transposed:
            extra = window.output_padding
            conv.conv_transpose2d(*arrays, output_padding=extra, out=array(y), **options)
        else:
            conv.conv2d(*arrays, out=array(y), **options)
    return y


def convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool], *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The `wanted` gradients of x, w and the bias, given that of `convolution`'s result."""
    window = _window(arguments)
    _check_types(x, w, dy)
    if dy.shape != (shape := _result_shape(x.shape, w.shape, None, window)):
        raise ArgumentError(f"dy must have the result's shape {shape}, not {tuple(dy.shape)}")
    dx, dw, db = new_gradients(dy, x, w, wanted)
    given = array(dy)
    with TorchThreads() as threads:
        options = window.keywords(threads)
        if window.transposed:
            source, options["padding"] = _reached(given, window)
        if wanted[0] and window.transposed:
            conv.conv2d(source, array(w), out=array(dx), **options)
        elif wanted[0]:
            conv.conv2d_grad_input(given, array(w), x.shape, out=array(dx), **options)
        if wanted[1]:
            factors = (source, array(x)) if window.transposed else (array(x), given)
            conv.conv2d_grad_weight(*factors, w.shape, out=array(dw), **options)
        if wanted[2] and given.size:
            plan, count = _channel_sums(given.shape, dy.stride(), given.dtype, threads)
            partial = memory.empty((count,), given.dtype)
            plan.run(dy.data_ptr(), db.data_ptr(), memory.address(partial))
        else:
            db.zero_()
    return dx, dw, db


def _reached(dy: Array, window: Window) -> tuple[Array, list[tuple[int, int]]]:
    """A transposed convolution's dy without the pixels that no tap reaches, and its padding.

    Output padding of a stride or more would otherwise give the way back an extra position.
    """
    after = [
        size - extra for size, extra in zip(window.padding, window.output_padding, strict=True)
    ]
    rows, columns = (min(size, 0) or None for size in after)
    padding = [(size, max(end, 0)) for size, end in zip(window.padding, after, strict=True)]
    return dy[:, :, :rows, :columns], padding


@functools.lru_cache(_KEPT_LAYERS)
def _channel_sums(shape: Shape, strides: Shape, dtype: DType, threads: int) -> tuple[Plan, int]:
    """A plan over an image, its sums and a buffer of partial sums, and that buffer's elements."""
    count = 0

    def allocate(sizes: Shape, dtype: DType) -> View:
        nonlocal count
        start, count = count, count + math.prod(sizes)
        return View(2, sizes, dense_strides(sizes), dtype, start)

    image, sums = View(0, shape, strides, dtype), View(1, (1, shape[1], 1, 1), (0, 1, 0, 0), dtype)
    return Plan(
        pointwise.reduce("sum", Program(), [image], sums, threads, allocate), threads
    ), count
