"""One gradient of one layer, with the weights packed anew in every call, as in training."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from faltung import reference
from faltung.bench.layer import conv_arguments, random_parameters
from faltung.bench.model import Array, Options, Runner
from faltung.conv import conv2d_grad_input, conv2d_grad_weight
from faltung.cpu.convolution import TransposedConvolution, WeightGradient
from faltung.cpu.jit.target import host
from faltung.workload import Workload

_TO_NCHW = 0, 3, 1, 2


@dataclass(frozen=True)
class Gradient:
    """The gradient of a layer's input or of its weights, on seeded normal data."""

    workload: Workload
    of_weights: bool

    def _arrays(self) -> tuple[Array, Array, Array]:
        """x, w and dy with their channels last."""
        random = np.random.default_rng(0)
        shapes = self.workload.input_shape, self.workload.output_shape
        x, dy = (random.standard_normal(shape, np.float32) for shape in shapes)
        return x, random_parameters(self.workload, seed=1)[0].transpose(0, 2, 3, 1).copy(), dy

    def expected(self) -> list[NDArray[np.float64]]:
        x, w, dy = self._arrays()
        if self.of_weights:
            return [reference.conv2d_grad_weight(self.workload, x, dy).transpose(_TO_NCHW)]
        return [reference.conv_transpose2d(self.workload, dy, w).transpose(_TO_NCHW)]

    def to_faltung(self, options: Options) -> Runner:
        last = options.layout == "NHWC"
        x, w, dy = (a if last else a.transpose(_TO_NCHW).copy() for a in self._arrays())
        arguments = conv_arguments(self.workload, options)
        arguments["weight_layout"] = "OHWI" if last else "OIHW"
        if self.of_weights:
            run = partial(conv2d_grad_weight, x, dy, w.shape, **arguments)
        else:
            run = partial(conv2d_grad_input, dy, w, x.shape, **arguments)
        kernels = WeightGradient if self.of_weights else TransposedConvolution
        return Runner(
            lambda: [run().transpose(_TO_NCHW) if last else run()],
            lambda: str(kernels(self.workload, x.dtype, host(), options.algorithm)),
        )

    def on_torch(self, options: Options) -> Runner:
        import torch

        height, width = self.workload.height, self.workload.width
        x, w, dy = (torch.from_numpy(a).permute(_TO_NCHW) for a in self._arrays())
        top, left = 0, 0
        if (height.before, width.before) != (height.after, width.after):
            # The forward pass would have padded x, and the padding's gradient is a crop.
            top, left = height.before, width.before
            x = torch.nn.functional.pad(x, (left, width.after, top, height.after))
        run = partial(
            torch.ops.aten.convolution_backward.default,
            *(tensor.clone(memory_format=options.memory_format) for tensor in (dy, x, w)),
            None,
            (height.stride, width.stride),
            (height.before - top, width.before - left),
            (height.dilation, width.dilation),
            False,
            (0, 0),
            self.workload.groups,
            (not self.of_weights, self.of_weights, False),
        )
        if self.of_weights:
            return Runner(lambda: [run()[1].numpy()])
        crop = np.s_[..., top : top + height.size, left : left + width.size]
        return Runner(lambda: [run()[0].numpy()[crop]])
