"""Runs a network without the corners at which rounding decides a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_RECTIFIERS = torch.relu_, functional.relu, functional.hardtanh, functional.prelu


class Smooth(TorchFunctionMode):
    """Inside this context every rectifier is SiLU, and every max pooling an average."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RECTIFIERS:
            return functional.silu(args[0])
        if func is functional.max_pool2d:
            window = {name: kwargs[name] for name in ("stride", "padding") if name in kwargs}
            return functional.avg_pool2d(*args[:4], **window)
        return func(*args, **kwargs)
