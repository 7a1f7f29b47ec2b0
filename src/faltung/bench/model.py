"""What the benchmark needs to know of a piece of work in order to give it to any engine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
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
    """A model that is ready to run. `run` gives its outputs as in ONNX, with any strides."""

    run: Callable[[], Sequence[Array]]
    # Asked only after the first run, because explaining a layer compiles it.
    algorithm: Callable[[], str | None] = lambda: None


class Model(Hashable, Protocol):
    """A recipe for a network and its inputs.

    It is pickled to each engine's process, so it holds seeds or paths rather than arrays.
    """

    def inputs(self) -> dict[str, Array]:
        """The inputs by name, contiguous."""

    def expected(self) -> Sequence[NDArray[Any]]:
        """The right outputs."""

    def onnx_file(self) -> Path:
        """The network as a file in the store, with fixed sizes."""

    def to_torch(self, memory_format: torch.memory_format) -> TorchModule:
        """The network for PyTorch, with its weights in the given format."""

    def to_faltung(self, options: Options) -> Runner:
        """The network on Faltung, bound to its input."""
