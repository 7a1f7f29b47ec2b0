"""The public convolution calls, which check their arguments and then build and run a plan."""

from faltung.conv.forward import Conv2d, conv2d
from faltung.conv.gradients import conv2d_grad_input, conv2d_grad_weight
from faltung.conv.integer import QuantizedConv2d, conv2d_int8
from faltung.conv.transposed import conv_transpose2d

__all__ = [
    "Conv2d",
    "QuantizedConv2d",
    "conv2d",
    "conv2d_grad_input",
    "conv2d_grad_weight",
    "conv2d_int8",
    "conv_transpose2d",
]
