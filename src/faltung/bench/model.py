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

    @property
    def memory_format(self) -> torch.memory_format:
        """The layout as PyTorch names it."""
        import torch

        return torch.channels_last if self.layout == "NHWC" else torch.contiguous_format


@dataclass(frozen=True)
class Runner:
    """A model that is ready to run. `run` gives its outputs as in ONNX, with any strides."""

    run: Callable[[], Sequence[Array]]
    # Asked only after the first run, because explaining a layer compiles it.
    algorithm: Callable[[], str | None] = lambda: None


class Work(Hashable, Protocol):
    """A recipe for a computation and its inputs.

    It is pickled to each engine's process, so it holds seeds or paths rather than arrays.
    """

    def expected(self) -> Sequence[NDArray[Any]]:
        """The right outputs."""

    def to_faltung(self, options: Options) -> Runner:
        """The work on Faltung, bound to its input."""


class TorchWork(Work, Protocol):
    """Work that, of the peers, only PyTorch can do."""

    def on_torch(self, options: Options) -> Runner:
        """The work on PyTorch, bound to its input."""


class Model(Work, Protocol):
    """A forward pass, which any engine can do."""

    def inputs(self) -> dict[str, Array]:
        """The inputs by name, contiguous."""

    def onnx_file(self) -> Path:
        """The network as a file in the store, with fixed sizes."""

    def to_torch(self, memory_format: torch.memory_format) -> TorchModule:
        """The network for PyTorch, with its weights in the given format."""
