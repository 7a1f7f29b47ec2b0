"""Turns convolutions into steps, for tensors in any layout."""

from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.convolution.forward import Convolution, layer_epilogue
from faltung.cpu.convolution.gradient import WeightGradient
from faltung.cpu.convolution.integer import IntegerConvolution, IntegerWeights
from faltung.cpu.convolution.transposed import TransposedConvolution

__all__ = [
    "Convolution",
    "IntegerConvolution",
    "IntegerWeights",
    "TransposedConvolution",
    "WeightGradient",
    "describe_cpu",
    "layer_epilogue",
]
