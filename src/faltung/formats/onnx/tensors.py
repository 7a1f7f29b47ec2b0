"""Turn ONNX's tensors into arrays that share no memory with a model or a file."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, SparseTensorProto, TensorProto, helper, numpy_helper

from faltung.graph.constants import Array
from faltung.graph.model import ModelError


def element_type(code: int) -> np.dtype[Any]:
    """The NumPy type for one of ONNX's type numbers."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an element type that ONNX defines") from None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, MemoryError, OSError) as error:
        raise ModelError(f"cannot read tensor {name!r}: {error}") from error


class TensorReader:
    """Reads the tensors of the model at `path`, or with None, of one that is not in a file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def array(self, tensor: TensorProto | SparseTensorProto, name: str) -> Array:
        """The values, dense and read-only. `name` is for errors."""
        with _reading(name):
            if min(tensor.dims, default=0) < 0:
                raise ModelError(f"its shape {tuple(tensor.dims)} has a negative size")
            array = self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        array.flags.writeable = False
        return array

    def embed(self, graph: GraphProto) -> None:
        """Move all external data of a subgraph into it."""
        tensors = list(graph.initializer)
        for node in graph.node:
            for attribute in node.attribute:
                tensors += [attribute.t, *attribute.tensors]
                for inner in attribute.g, *attribute.graphs:
                    self.embed(inner)
        for tensor in tensors:
            if tensor.data_location == TensorProto.EXTERNAL:
                array = self.array(tensor, tensor.name)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    def _dense(self, tensor: TensorProto) -> Array:
        dtype = element_type(tensor.data_type)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, math.prod(tensor.dims) * dtype.itemsize)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)

    def _sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        if len(indices) != len(values) or (indices < 0).any():
            raise ModelError("it needs one index for each value, and none that is negative")
        if indices.ndim == 1:
            array.reshape(-1)[indices] = values
        else:
            array[tuple(indices.T)] = values
        return array

    def _external(self, tensor: TensorProto, most_bytes: int) -> bytes:
        """The stored bytes, which are fewer than `most_bytes` for types of less than 8 bits."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        with self._locate(location).open("rb") as file:
            size, offset = os.fstat(file.fileno()).st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", min(most_bytes, max(size - offset, 0))))
            if offset < 0 or not 0 <= length <= most_bytes:
                raise ModelError(f"it cannot be {length} bytes at offset {offset} of {location!r}")
            if offset + length > size:
                raise ModelError(
                    f"its data file {location!r} is truncated: it has {size} bytes, not "
                    f"{offset + length}"
                )
            file.seek(offset)
            return file.read(length)

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}, so load the model by its path")
        found = Path(os.path.realpath(self._path.parent / location))
        # Download caches link both the model and its data into one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if Path(location).is_absolute() or not any(map(found.is_relative_to, folders)):
            raise ModelError(f"its data file {location!r} must lie in the model's folder")
        if not found.is_file():
            raise ModelError(f"its data file {location!r} is missing from {self._path.parent}")
        return found
