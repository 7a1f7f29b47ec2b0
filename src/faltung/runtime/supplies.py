"""The tensors that NumPy makes before each run of a plan, such as dropout masks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.primitives import Supplied
from faltung.graph.trace import Call, Tensor


class Supplies:
    """The `Supplied` calls among some. `names` has those of the given tensors, and gains theirs."""

    def __init__(self, calls: Iterable[Call], names: dict[Tensor, str]) -> None:
        self._calls = [(c.primitive, c) for c in calls if isinstance(c.primitive, Supplied)]
        self._names = names
        self.tensors = [call.output for _, call in self._calls]
        names.update({tensor: f"\0supplied {i}" for i, tensor in enumerate(self.tensors)})

    def added_to(
        self, values: Mapping[str, Array], random: np.random.Generator | None
    ) -> Mapping[str, Array]:
        """The given values and the supplied ones, which are C-contiguous."""
        if not self._calls:
            return values
        known = dict(values)
        for make, call in self._calls:
            arrays = [
                x.constant.value if x.constant else known[self._names[x]] for x in call.inputs
            ]
            made = np.asarray(make(*arrays, random=random), call.output.dtype, order="C")
            known[self._names[call.output]] = made
        return known
