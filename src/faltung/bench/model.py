"""What the benchmark needs to know of a piece of work in order to give it to any engine."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import onnx
    import torch

Array = NDArray[np.float32]
TorchModule = Callable[["torch.Tensor"], "torch.Tensor"]


@dataclass(frozen=True)
class Options:
    """How an engine is asked to run. A peer takes only the options that it has a choice in."""

    threads: int
    algorithm: str = "auto"
    layout: Literal["NHWC", "NCHW"] = "NHWC"
    prepared: bool = True


@dataclass(frozen=True)
class Runner:
    """A model that is ready to run. The result of `run` has NCHW axes, with any strides."""

    run: Callable[[], Array]
    # Asked only after the first run, because explaining a layer compiles it.
    algorithm: Callable[[], str | None] = lambda: None


class Model(Hashable, Protocol):
    """A recipe for a network with one input and one output.

    It is pickled to each engine's process, so it holds seeds or paths rather than arrays.
    """

    def input(self) -> Array:
        """The input, contiguous in NCHW order."""

    def expected(self) -> NDArray[np.float64]:
        """The right output, in NCHW order."""

    def to_onnx(self) -> onnx.ModelProto:
        """The network as an ONNX model of fixed sizes."""

    def to_torch(self, memory_format: torch.memory_format) -> TorchModule:
        """The network for PyTorch, with its weights in the given format."""

    def to_faltung(self, options: Options) -> Runner:
        """The network on Faltung, bound to its input."""
