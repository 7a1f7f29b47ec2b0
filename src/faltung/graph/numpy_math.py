"""The arithmetic of `elementwise.FUNCTIONS` in NumPy, for folding constants."""

from __future__ import annotations

import math

import numpy as np

from faltung.graph.constants import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])


class NumpyMath:
    """`activations.Math` on arrays. Results keep their operands' type."""

    where = staticmethod(np.where)
    abs, sqrt, power, is_nan, round = np.abs, np.sqrt, np.power, np.isnan, np.rint
    exp, expm1, log, tanh = np.exp, np.expm1, np.log, np.tanh

    def maximum(self, a: Array, b: Array | float) -> Array:
        """`b if a < b else a`."""
        return np.where(a < b, np.asarray(b, a.dtype), a)

    def minimum(self, a: Array, b: Array | float) -> Array:
        """`b if a > b else a`."""
        return np.where(a > b, np.asarray(b, a.dtype), a)

    def erf(self, x: Array) -> Array:
        """The error function."""
        return np.asarray(_erf(x), x.dtype)

    def multiply_add(self, a: Array, b: Array, c: Array) -> Array:
        """`a * b + c`."""
        return np.asarray(a * b + c)
