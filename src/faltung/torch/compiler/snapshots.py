"""Copies of a graph's weights, which the runtime folds and packs once, and when they are valid."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from faltung.cpu.checksum import Checksum
from faltung.graph.constants import Constant
from faltung.runtime.engine import Engine
from faltung.torch.compiler.region import Region
from faltung.torch.sharing import array

# A snapshot needs new plans, which cost as much as many calls. Weights that change all the time,
# such as a teacher's, are packed on each call instead, until they have lasted for this many.
_STEADY_CALLS = 8


class Engines:
    """The regions' engines for copies of some weights or, with None, for weights that are fed."""

    def __init__(self, weights: dict[int, Tensor] | None) -> None:
        self.weights = weights
        self._constants = None
        if weights is not None:
            self._constants = {at: Constant.of(array(w)) for at, w in weights.items()}
        self._engines: dict[tuple[Region, int], Engine] = {}

    def get(self, region: Region, threads: int) -> Engine:
        """The engine for a region."""
        if (engine := self._engines.get((region, threads))) is None:
            engine = self._engines[region, threads] = region.engine(self._constants, threads)
        return engine


@dataclass(slots=True)
class _Version:
    """One state of one model's weights."""

    watchers: list[weakref.ref[Tensor]]
    checksum: bytes
    calls: int = 0
    engines: Engines | None = None


class Snapshots:
    """Dynamo runs one graph for all models of the same structure, so each has its own snapshot.

    `positions` say which arguments are weights. Their shapes and strides never change.
    """

    def __init__(self, positions: Sequence[int], examples: Sequence[Tensor], freeze: bool) -> None:
        self._positions, self._freeze = positions, freeze
        plan = functools.partial(Checksum, list(map(_extent_bytes, examples)))
        self._checksum = functools.cache(plan)
        self._versions: dict[tuple[int, ...], _Version] = {}
        self._fed = Engines(None)
        self._is_first = True

    def engines(self, arguments: Sequence[Any], threads: int) -> Engines:
        """What to run a call on."""
        weights = [arguments[at] for at in self._positions]
        key, checksum = tuple(map(id, weights)), b""
        if weights and not self._freeze:
            # A write through `.data` or NumPy leaves no trace but the values themselves.
            checksum = self._checksum(threads)(list(map(Tensor.data_ptr, weights)))
        version = self._versions.get(key)
        if version is None or version.checksum != checksum:
            watchers = version.watchers if version else self._watch(weights, key)
            version = self._versions[key] = _Version(watchers, checksum)
        if version.engines is None:
            version.calls += 1
            if not (self._freeze or self._is_first or version.calls >= _STEADY_CALLS):
                return self._fed
            copies = {at: arguments[at].detach().clone() for at in self._positions}
            version.engines, self._is_first = Engines(copies), False
        return version.engines

    def _watch(self, weights: Sequence[Tensor], key: tuple[int, ...]) -> list[weakref.ref[Tensor]]:
        """Drop the snapshot with any of its weights, whose `id` another tensor may then get."""
        forget = functools.partial(self._versions.pop, key)
        return [weakref.ref(weight, forget) for weight in weights]


def _extent_bytes(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
