"""What the engine borrows from PyTorch: the memory of its tensors, and its threads."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np
import torch

from faltung.conv.arrays import Array
from faltung.cpu import threads

DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_CODES = {key: dtype.str for key, dtype in DTYPES.items()}


class _Memory:
    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, size = tensor, tensor.itemsize
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * size for stride in tensor.stride()]),
            "typestr": _CODES[tensor.dtype],
            "data": (tensor.data_ptr(), False),
        }


def array(tensor: torch.Tensor) -> Array:
    """A view of a CPU tensor's memory.

    `Tensor.numpy` would forbid resizing its storage for good, which sharded training relies on.
    """
    return np.asarray(_Memory(tensor))


def _find_openmp() -> threads.OpenMp | None:
    """The runtime that PyTorch is linked to. A library's handle also finds its dependencies."""
    library = ctypes.CDLL(torch._C.__file__)
    try:
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except AttributeError:
        return None
    return threads.OpenMp(*[ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions])


class TorchThreads:
    """Runs plans on PyTorch's OpenMP workers, where it has any. Entering gives their number."""

    __slots__ = ("_token",)
    runtime = _find_openmp()

    def __enter__(self) -> int:
        self._token = threads.lender.set(self.runtime)
        return torch.get_num_threads()

    def __exit__(self, *_: object) -> None:
        threads.lender.reset(self._token)


if hasattr(os, "register_at_fork"):
    # In a child, GNU OpenMP would wait for ever for workers that only the parent has.
    os.register_at_fork(after_in_child=lambda: setattr(TorchThreads, "runtime", None))
