"""Fast convolution on the CPU, with SIMD kernels generated at run time."""

import importlib
from typing import TYPE_CHECKING

from faltung import winograd
from faltung.conv import (
    Conv2d,
    QuantizedConv2d,
    conv2d,
    conv2d_grad_input,
    conv2d_grad_weight,
    conv2d_int8,
    conv_transpose2d,
)
from faltung.workload import ShapeError

if TYPE_CHECKING:
    from faltung.graph.model import ModelError
    from faltung.network import Network, load
    from faltung.quantization import quantize
    from faltung.session import InferenceSession
    from faltung.tiling import TilingError
    from faltung.tuning.search import tune

__version__ = "0.1.0"
__all__ = [
    "Conv2d",
    "InferenceSession",
    "ModelError",
    "Network",
    "QuantizedConv2d",
    "ShapeError",
    "TilingError",
    "conv2d",
    "conv2d_grad_input",
    "conv2d_grad_weight",
    "conv2d_int8",
    "conv_transpose2d",
    "load",
    "quantize",
    "tune",
    "winograd",
]

# Networks need onnx, whose import a program that only convolves should not wait for.
_LAZY = {
    "InferenceSession": "faltung.session",
    "ModelError": "faltung.graph.model",
    "Network": "faltung.network",
    "TilingError": "faltung.tiling",
    "load": "faltung.network",
    "quantize": "faltung.quantization",
    "tune": "faltung.tuning.search",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for a lazy one.

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__():
        return sorted({*globals(), *_LAZY})
