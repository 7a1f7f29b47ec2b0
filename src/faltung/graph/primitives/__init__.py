"""The few operations that every operator is made of, once the sizes are known.

Images are NCHW and weights OIHW here, whatever order a back end stores them in. A primitive has
one result. Its rules stand together: shape, receptive field, gradient, and if it is cheap enough
to fold, value.
"""

from faltung.graph.primitives.arithmetic import Elementwise, Exact, Reduce
from faltung.graph.primitives.base import (
    Array,
    Foldable,
    NoGradientError,
    Primitive,
    Shape,
    Shapes,
    Supplied,
    broadcast,
)
from faltung.graph.primitives.integers import (
    INTEGER_PRODUCTS,
    Convert,
    Dequantize,
    IntegerConv,
    IntegerConvTranspose,
    IntegerMatMul,
    Quantize,
    Recode,
    only_selects,
)
from faltung.graph.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from faltung.graph.primitives.products import Conv, ConvTranspose, ConvWeightGradient, MatMul
from faltung.graph.primitives.windows import Pool, PoolWinners, Resample, Taps, Unpool

__all__ = [
    "INTEGER_PRODUCTS",
    "Array",
    "Broadcast",
    "Concat",
    "Conv",
    "ConvTranspose",
    "ConvWeightGradient",
    "Convert",
    "Dequantize",
    "Elementwise",
    "Exact",
    "Foldable",
    "IntegerConv",
    "IntegerConvTranspose",
    "IntegerMatMul",
    "MatMul",
    "NoGradientError",
    "Pad",
    "Pool",
    "PoolWinners",
    "Primitive",
    "Quantize",
    "Recode",
    "Reduce",
    "Resample",
    "Reshape",
    "Shape",
    "Shapes",
    "Slice",
    "Supplied",
    "Taps",
    "Transpose",
    "Unpool",
    "broadcast",
    "only_selects",
]
