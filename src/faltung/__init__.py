"""Fast convolution on the CPU, with SIMD kernels generated at run time."""

from faltung import winograd
from faltung.conv import Conv2d, conv2d
from faltung.workload import ShapeError

__all__ = ["Conv2d", "ShapeError", "conv2d", "winograd"]
