"""Convolution layers that run on Faltung, and `accelerate`, which turns PyTorch's into them."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from faltung.torch.functional import conv2d, conv_transpose2d

Model = TypeVar("Model", bound=nn.Module)


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` on Faltung. It has no state of its own."""

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            y: Tensor = self._conv_forward(input, self.weight, self.bias)
            return y
        else:  # noqa: RET505 (TorchScript skips this branch, but not the code after a return.)
            x, padding = input, self.padding
            if self.padding_mode != "zeros":
                x = nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
                padding = 0, 0
            window = self.stride, padding, self.dilation, self.groups
            return conv2d(x, self.weight, self.bias, *window)


class ConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on Faltung. It has no state of its own."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:  # noqa: A002
        if self.padding_mode != "zeros":
            raise ValueError("a transposed convolution can only be padded with zeros")
        stride, padding, kernel, dilation = (
            self.stride,
            self.padding,
            self.kernel_size,
            self.dilation,
        )
        extra = self._output_padding(input, output_size, stride, padding, kernel, 2, dilation)  # type: ignore[arg-type]
        arguments = input, self.weight, self.bias, stride, padding, extra, self.groups, dilation
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.conv_transpose2d(*arguments)  # type: ignore[arg-type]
        else:  # noqa: RET505
            return conv_transpose2d(*arguments)  # type: ignore[arg-type]


_REPLACEMENTS: dict[type, type] = {nn.Conv2d: Conv2d, nn.ConvTranspose2d: ConvTranspose2d}


def _inherits(cls: type, base: type, *methods: str) -> bool:
    return issubclass(cls, base) and all(getattr(cls, m) is getattr(base, m) for m in methods)


def _replacement(cls: type) -> type | None:
    """Our layer for a class that computes exactly as one of PyTorch's does."""
    for theirs, ours in _REPLACEMENTS.items():
        if _inherits(cls, theirs, "forward", "_conv_forward"):
            return ours
    return None


@functools.cache
def _accelerated(cls: type) -> type:
    """The class that layers of `cls` become, which may be `cls` itself."""
    if cls in _REPLACEMENTS or (ours := _replacement(cls)) is None:
        return _REPLACEMENTS.get(cls, cls)
    members: dict[str, Any] = {"__module__": cls.__module__}
    if _inherits(cls, object, "__reduce__", "__reduce_ex__"):
        # Pickle cannot find this class by its name.
        members["__reduce__"] = lambda self: (_blank, (cls,), self.__getstate__())
    if final := getattr(cls, "cls_to_become", None):  # A lazy layer changes class on first use.
        members["cls_to_become"] = _accelerated(final)
    return type(cls.__name__, (cls, ours), members)


def _blank(cls: type) -> object:
    return object.__new__(_accelerated(cls))


def accelerate(model: Model) -> Model:
    """Make a model's `Conv2d` and `ConvTranspose2d` layers run on Faltung, and return the model.

    Only the layers' classes change, each to a subclass. Layers with a `forward` of their own stay
    as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}")
    for layer in model.modules():
        cls: type = type(layer)
        if _replacement(cls) is None:
            continue
        if parametrize.is_parametrized(layer):
            # Its class holds the properties, and removing them goes back to that class's base.
            layer.__class__ = type(cls.__name__, (_accelerated(cls.__bases__[0]),), dict(vars(cls)))
        else:
            layer.__class__ = _accelerated(cls)
    return model
