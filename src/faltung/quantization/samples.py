"""Calibration inputs: checked once, and kept on disk so that they can be read several times."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from faltung.conv.arrays import Array, as_array
from faltung.feeds import Request
from faltung.graph.model import Graph, Port

Feeds = dict[str, Array]

# Calibration holds every inner tensor of a run at once, so batches are cut to about one photo.
_PIECE_ELEMENTS = 200_000


class Samples:
    """The runs that an iterable of samples makes, stored in an empty temporary `file`."""

    def __init__(self, graph: Graph, samples: Iterable[Any], file: IO[bytes]) -> None:
        if isinstance(samples, str | bytes | os.PathLike | Mapping):
            raise TypeError(
                f"samples must be an iterable of inputs, such as a list of arrays, not a "
                f"{type(samples).__name__}"
            )
        self._file = file
        self._runs: list[tuple[int, tuple[str, ...]]] = []
        for index, sample in enumerate(samples):
            try:
                feeds = _checked(graph, sample)
            except (TypeError, ValueError) as error:
                raise type(error)(f"calibration sample {index}: {error}") from None
            for piece in _pieces(graph.inputs, feeds):
                self._runs.append((file.tell(), tuple(piece)))
                for array in piece.values():
                    np.save(file, array, allow_pickle=False)
        if not self._runs:
            raise ValueError("the calibration set is empty: give at least one input")

    def __len__(self) -> int:
        return len(self._runs)

    def spread(self, most: int) -> list[int]:
        """The numbers of at most so many runs, taken evenly, since a set is often sorted."""
        count = min(most, len(self))
        return [index * len(self) // count for index in range(count)]

    def __getitem__(self, index: int) -> Feeds:
        offset, names = self._runs[index]
        self._file.seek(offset)
        return {name: np.load(self._file) for name in names}


def _checked(graph: Graph, sample: Any) -> Feeds:
    ports = {port.name: port for port in graph.inputs}
    if not isinstance(sample, Mapping):
        # A data loader gives a list for each batch, even of one tensor.
        several = isinstance(sample, tuple) or (
            isinstance(sample, list) and all(hasattr(part, "shape") for part in sample)
        )
        parts = sample if several else (sample,)
        if len(parts) != len(ports):
            raise TypeError(
                f"it has {len(parts)} parts, but the network's inputs are {', '.join(ports)}"
            )
        sample = dict(zip(ports, parts, strict=True))
    if unknown := [name for name in sample if name not in ports]:
        raise ValueError(f"{unknown[0]!r} is not one of the inputs {', '.join(ports)}")
    feeds = {}
    for name, slot in Request(graph, tuple(sample), tuple(p.name for p in graph.outputs)).slots:
        array, shape = as_array(sample[name], f"input {name!r}"), ports[name].shape
        feeds[name] = slot(array[None] if shape and array.ndim == len(shape) - 1 else array)
        if array.dtype.kind == "f" and not np.isfinite(feeds[name]).all():
            raise ValueError(f"input {name!r} is not finite: it holds NaN or infinity")
    return feeds


def _pieces(ports: Sequence[Port], feeds: Feeds) -> Iterator[Feeds]:
    """A batch of images in parts, if the model leaves its size free. An empty one gives none."""
    images = all(p.shape and len(p.shape) == 4 and type(p.shape[0]) is not int for p in ports)
    if images and len(batches := {len(array) for array in feeds.values()}) == 1:
        batch, elements = batches.pop(), sum(array.size for array in feeds.values())
        step = max(1, _PIECE_ELEMENTS * batch // max(elements, 1))
        for start in range(0, batch, step):
            yield {name: array[start : start + step] for name, array in feeds.items()}
    elif any(array.size for array in feeds.values()):
        yield feeds
