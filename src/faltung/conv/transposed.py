"""The transposed convolution, which spreads each input pixel over a window of the result."""

from __future__ import annotations

from dataclasses import dataclass

from faltung.conv import one_shot
from faltung.conv.arrays import Array, Shape, TensorLike
from faltung.conv.call import Problem
from faltung.conv.geometry import Geometry, Padding, Pair, pair
from faltung.conv.options import LayerOptions
from faltung.cpu.convolution import TransposedConvolution


@dataclass(frozen=True)
class _Transposed:
    """From a workload's output to its input."""

    output_padding: tuple[int, int]

    def channels(self, geometry: Geometry, w_shape: Shape) -> int:
        return geometry.weight_sizes(w_shape)[3] * geometry.groups

    def problem(self, geometry: Geometry, x_shape: Shape, w_shape: Shape) -> Problem:
        workload = geometry.transposed_workload(x_shape, w_shape, self.output_padding)
        layouts = geometry.weight_layout, geometry.layout
        return Problem(TransposedConvolution, workload, workload.input_shape, *layouts)


def conv_transpose2d(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NCHW",
    weight_layout: str = "IOHW",
    activation: str | None = None,
    alpha: TensorLike | None = None,
    residual: TensorLike | None = None,
    algorithm: str = "auto",
    threads: int | None = None,
    device: str = "cpu",
    out: TensorLike | None = None,
) -> Array:
    """Compute `activation(conv_transpose(x, w) + bias + residual)`, with no inserted zeros.

    Along each axis the result has
    `(size - 1) * stride + (kernel - 1) * dilation + 1 - before - after + output_padding` pixels.
    The arguments, result and errors are those of `conv2d`, but for these:

    Args:
        w: Weights in `weight_layout`, by default as in PyTorch: (in, out / groups, kh, kw).
        padding: Pixels cut off the result, in any form that `conv2d` takes. "same" and
            "same_lower" give `size * stride` pixels.
        output_padding: Pixels added at the bottom and right: an int or `(h, w)`, each below the
            stride or the dilation.
        weight_layout: Any order of the letters IOHW. I counts all the channels of `x`, and O the
            result's channels in one group.
    """
    # The workload is the forward convolution, whose outputs are this call's inputs.
    geometry = Geometry.parse(stride, padding, dilation, groups, layout, weight_layout, "IHWO")
    options = LayerOptions.parse(geometry, activation, algorithm, threads, device)
    operation = _Transposed(pair(output_padding, "output_padding", least=0))
    return one_shot.compute(
        operation, options, x, w, bias=bias, alpha=alpha, residual=residual, out=out
    )
