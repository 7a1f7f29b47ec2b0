"""ONNX's operators, each as one rule that checks a node and expands it into primitives.

To add an operator, write its rule under `@operator` in one of these modules.
"""

from faltung.graph.operators import (
    arithmetic,
    layout,
    linear,
    quantization,
    reductions,
    resampling,
    shapes,
    training,
)
from faltung.graph.operators.registry import OPERATORS, Operator, lookup

__all__ = [
    "OPERATORS",
    "Operator",
    "arithmetic",
    "layout",
    "linear",
    "lookup",
    "quantization",
    "reductions",
    "resampling",
    "shapes",
    "training",
]
