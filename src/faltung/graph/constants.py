"""Weights and what is computed from them alone, each evaluated on first use and then kept."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Constant:
    """An array whose shape and type are known before its values are needed.

    `prepared` is for back ends to keep their packed forms of it in. `origin` holds the function
    and the inputs of one that was derived.
    """

    __slots__ = (
        "__weakref__",
        "_compute",
        "_derived",
        "_value",
        "dtype",
        "origin",
        "prepared",
        "shape",
    )

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], compute: Callable[[], Array]
    ) -> None:
        self.shape, self.dtype, self._compute = shape, dtype, compute
        self.prepared: dict[Hashable, Any] = {}
        self.origin: tuple[Hashable, tuple[Constant, ...]] | None = None
        self._value: Array | None = None
        self._derived: weakref.WeakValueDictionary[Hashable, Constant] | None = None

    @staticmethod
    def of(array: Array) -> Constant:
        """A constant that is already known. The array must not change afterwards."""
        return Constant(array.shape, array.dtype, lambda: array)

    @property
    def value(self) -> Array:
        """The values, read-only."""
        # A loop, since a chain of derived constants can be longer than Python's stack.
        pending = [self]
        while self._value is None:
            constant = pending.pop()
            sources = constant.origin[1] if constant.origin else ()
            if waiting := [source for source in sources if source._value is None]:
                pending += constant, *waiting
            elif constant._value is None:
                with np.errstate(all="ignore"):
                    value = np.asarray(constant._compute(), constant.dtype).view()
                value.flags.writeable = False
                constant._value = value
        return self._value

    def derive(
        self,
        function: Callable[..., Array],
        *others: Constant,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Constant:
        """`function(self.value, *their values)`, for a hashable function.

        While a plan holds the result, plans for other input sizes get the same object, and with it
        the values and their packed forms.
        """
        if self._derived is None:
            self._derived = weakref.WeakValueDictionary()
        key = function, others
        if (found := self._derived.get(key)) is None:
            found = Constant(shape, dtype, lambda: function(self.value, *(c.value for c in others)))
            found.origin = function, (self, *others)
            self._derived[key] = found
        return found
