"""Rewrites `Quantize` and `Dequantize` calls, so that what lies between them runs on bytes.

A type is only how a tensor is stored: programs compute in float32. A dequantized tensor is kept as
its codes, and each reader that needs its values computes them in its own program.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from faltung.graph import primitives as p
from faltung.graph.trace import BYTES, FLOAT32, INT32, Call, Tensor, Trace

UNSIGNED = np.dtype(np.uint8)
# No sum of this many products leaves int32, whatever the bytes and their zero points.
SAFE_DEPTH = (2**31 - 1) // 255**2


class _Coded(NamedTuple):
    """`(codes - zero_point) * scale`. A scale for the whole tensor has no axes."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor

    @property
    def uniform(self) -> bool:
        """Whether the codes are bytes with one scale and zero point."""
        return self.codes.dtype in BYTES and not self.scale.shape and not self.zero_point.shape


def _number(x: Tensor) -> float:
    """The value of a constant scalar. Anything else gives NaN, which equals nothing."""
    return math.nan if x.constant is None or x.shape else float(x.constant.value)


def _agree(a: _Coded, b: _Coded) -> bool:
    pairs = zip(a[1:], b[1:], strict=True)
    return a.zero_point.dtype == b.zero_point.dtype and all(
        x is y or _number(x) == _number(y) for x, y in pairs
    )


def _weights(t: Trace, w: Tensor) -> _Coded | None:
    """The codes of a dequantized constant, which may since have been transposed or reshaped."""
    if w.constant is None or w.constant.origin is None:
        return None
    function, sources = w.constant.origin[0], list(map(Tensor.of, w.constant.origin[1]))
    if isinstance(function, p.Dequantize):
        return _Coded(*sources) if sources[0].dtype in BYTES else None
    if not isinstance(function, p.Transpose | p.Reshape) or not (old := _weights(t, sources[0])):
        return None
    moved = [t.apply(function, old.codes)]
    for x in old[1:]:
        if not x.shape or isinstance(function, p.Transpose):
            moved.append(t.apply(function, x) if x.shape else x)
        elif x.shape[:2] == (math.prod(x.shape), 1) and w.shape[:1] == x.shape[:1]:
            moved.append(t.reshape(x, x.shape[:1] + (1,) * (len(w.shape) - 1)))
        elif x.shape[:2] == (1, math.prod(x.shape)) and w.shape[:2] == old.codes.shape[:2]:
            moved.append(t.reshape(x, x.shape[:2] + (1,) * (len(w.shape) - 2)))
        else:
            return None
    return _Coded(*moved)


def _sums_fit(w: _Coded, axis: int) -> bool:
    """Whether the sums stay in int32 for any input. `axis` counts the outputs."""
    if math.prod(w.codes.shape) <= SAFE_DEPTH * w.codes.shape[axis]:
        return True
    assert w.codes.constant is not None
    assert w.zero_point.constant is not None
    centred = np.subtract(w.codes.constant.value, w.zero_point.constant.value, dtype=np.int16)
    others = tuple(other for other in range(centred.ndim) if other != axis)
    return 255 * int(np.abs(centred).sum(others, np.int64).max()) < 2**31


def _integer_form(primitive: p.Primitive, w: Tensor) -> tuple[p.Primitive, int] | None:
    """A product on integers, and the axis of its weights that counts the outputs."""
    if isinstance(primitive, p.Conv):
        return p.IntegerConv(primitive.workload), 0
    if isinstance(primitive, p.ConvTranspose):
        workload = primitive.workload
        axes = workload.height, workload.width
        reaches_all = all(axis.kernel >= axis.stride and axis.dilation == 1 for axis in axes)
        if reaches_all and workload.groups == 1:
            return p.IntegerConvTranspose(workload), 1
    return (p.IntegerMatMul(), 1) if isinstance(primitive, p.MatMul) and len(w.shape) == 2 else None


def _averages(primitive: p.Primitive) -> bool:
    """Whether each result is a sum of inputs whose weights add up to 1."""
    if isinstance(primitive, p.Resample):
        filters = primitive.height, primitive.width
        return all(np.allclose(taps.weights.sum(axis=1), 1, 0, 1e-9) for taps in filters)
    return isinstance(primitive, p.Pool) and not any(primitive.counted)


class _Rewriter:
    """Records a new form of each call. Those that later calls bypass are left for pruning."""

    def __init__(self, calls: Sequence[Call], outputs: Collection[Tensor]) -> None:
        self.t = Trace()
        uses = Counter([*outputs, *[tensor for call in calls for tensor in call.inputs]])
        self._private = {call.output: call for call in calls if uses[call.output] == 1}
        self._renamed: dict[Tensor, Tensor] = {}
        self._coded: dict[Tensor, _Coded] = {}
        # What follows from an integer sum, which rounds in its own way already.
        self._summed: set[Tensor] = set()
        for call in calls:
            self.t.node = call.node
            self._rewrite(call)
            if call.output in outputs and (value := self._read(call.output)) is not call.output:
                self.t.calls.append(Call(p.Convert(value.dtype), (value,), call.output, call.node))

    def _rewrite(self, call: Call) -> None:
        t, primitive, output = self.t, call.primitive, call.output
        if isinstance(primitive, p.Dequantize):
            x, (scale, zero_point) = call.inputs[0], map(self._read, call.inputs[1:])
            self._coded[output] = (
                _Coded(self._coded[x].codes, scale, self._unsigned(zero_point))
                if x in self._coded
                else _Coded(self._read(x), scale, zero_point)
            )
        elif isinstance(primitive, p.Quantize):
            scale, zero_point = map(self._read, call.inputs[1:])
            codes = self._quantize(call.inputs[0], scale, self._unsigned(zero_point))
            if output.dtype == UNSIGNED:
                self._renamed[output] = codes
            else:  # Kernels read unsigned bytes, so a signed tensor is itself a coded one.
                self._coded[output] = _Coded(codes, t.scalar(1, FLOAT32), t.scalar(128, UNSIGNED))
        elif coded := self._on_codes(call):
            self._coded[output] = coded
        elif product := self._product(call):
            self._renamed[output] = product
            self._summed.add(output)
        else:
            t.calls.append(Call(primitive, tuple(map(self._read, call.inputs)), output, call.node))
            if isinstance(primitive, p.Elementwise) and not self._summed.isdisjoint(call.inputs):
                self._summed.add(output)

    def _float(self, x: Tensor) -> Tensor:
        return self.t.convert(x, FLOAT32)

    def _unsigned(self, x: Tensor) -> Tensor:
        if x.dtype == UNSIGNED:
            return x
        return self.t.convert(self.t.compute("add", self._float(x), 128), UNSIGNED)

    def _read(self, x: Tensor) -> Tensor:
        """The values of a tensor of the old trace, for one reader."""
        if (coded := self._coded.get(x)) is None:
            return self._renamed.get(x, x)
        y = self._float(coded.codes)
        if _number(coded.zero_point) != 0:
            y = self.t.apply(p.Exact("subtract"), y, self._float(coded.zero_point))
        return self.t.convert(self._scaled(y, coded.scale), x.dtype)

    def _scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        return x if _number(scale) == 1 else self.t.compute("multiply", x, scale)

    def _on_codes(self, call: Call) -> _Coded | None:
        """The result of a call that can work on codes as well as on values."""
        t, primitive, first = self.t, call.primitive, self._coded.get(call.inputs[0])
        if first is None or not first.uniform or not _number(first.scale) > 0:
            return None
        if not p.only_selects(primitive):
            if not _averages(primitive):
                return None
            return first._replace(codes=t.apply(primitive, first.codes, dtype=FLOAT32))
        others = []
        for x in call.inputs[1:]:
            if isinstance(primitive, p.Pad) and x.dtype in BYTES:
                others.append(self._unsigned(self._read(x)))
            elif isinstance(primitive, p.Pad) and _number(x) == 0:
                others.append(first.zero_point)
            elif (coded := self._coded.get(x)) and coded.uniform and _agree(coded, first):
                others.append(coded.codes)
            else:
                return None
        return first._replace(codes=t.apply(primitive, first.codes, *others))

    def _product(self, call: Call) -> Tensor | None:
        """The result of a product of codes, if that is what the call is."""
        t, x = self.t, self._coded.get(call.inputs[0])
        if x is None or not x.uniform or x.codes.constant:
            return None
        form = _integer_form(call.primitive, call.inputs[-1])
        if form is None or (w := _weights(t, call.inputs[1])) is None:
            return None
        primitive, axis = form
        if any(y.shape and math.prod(y.shape) != y.shape[axis] for y in w[1:]):
            return None
        if not _sums_fit(w, axis):
            return None
        sums = t.apply(primitive, x.codes, w.codes, x.zero_point, w.zero_point, dtype=INT32)
        scale = w.scale
        if scale.shape and not isinstance(primitive, p.MatMul):
            scale = t.reshape(scale, (1, math.prod(scale.shape), 1, 1))
        return self._scaled(self._float(sums), t.compute("multiply", scale, x.scale))

    def _quantize(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Unsigned codes for a tensor of the old trace."""
        t, maker, wanted = self.t, self._private.get(x), _Coded(x, scale, zero_point)
        if (coded := self._coded.get(x)) and coded.uniform and _agree(coded, wanted):
            return coded.codes
        moves = maker and isinstance(maker.primitive, p.Concat | p.Reshape | p.Transpose)
        if maker and moves and not scale.shape + zero_point.shape:
            parts = [self._quantize(part, scale, zero_point) for part in maker.inputs]
            return t.apply(maker.primitive, *parts)
        zero_point = self._float(zero_point)
        bounds = [t.compute("subtract", limit, zero_point) for limit in (0, 255)]
        if maker and _number(scale) > 0 and (clamp := self._clamp(maker)):
            x = maker.inputs[0]
            bounds = [t.compute("clip", t.compute("divide", end, scale), *bounds) for end in clamp]
        codes = t.compute("quantize", self._in_steps(x, scale), zero_point, *bounds)
        return t.convert(codes, UNSIGNED)

    def _clamp(self, call: Call) -> tuple[float, float] | None:
        """The limits of a call that only clamps."""
        if call.primitive == p.Elementwise("relu"):
            return 0, math.inf
        if call.primitive != p.Elementwise("clip"):
            return None
        low, high = map(_number, call.inputs[1:])
        return (low, high) if low <= high else None

    def _in_steps(self, x: Tensor, scale: Tensor) -> Tensor:
        """`x / scale`, with the factor taken into the calls that make `x` where they have one."""
        t, maker = self.t, self._private.get(x)
        adds = maker is not None and maker.primitive == p.Elementwise("add")
        terms = [self._coded.get(term) for term in (maker.inputs if maker and adds else (x,))]
        if scale.constant and all(c and c.scale.constant and c.zero_point.constant for c in terms):
            # One multiply-add for each term, of which the first brings in all the zero points.
            parts = [(c, t.compute("divide", c.scale, scale)) for c in filter(None, terms)]
            total = t.scalar(0, FLOAT32)
            for coded, factor in parts:
                shift = t.compute("multiply", self._float(coded.zero_point), factor)
                total = t.compute("subtract", total, shift)
            for coded, factor in parts:
                total = t.compute("affine", self._float(coded.codes), factor, total)
            return total
        divide = p.Elementwise if x in self._summed else p.Exact
        return t.apply(divide("divide"), self._read(x), scale)


def on_integers(calls: Sequence[Call], outputs: Collection[Tensor]) -> Sequence[Call]:
    """Equivalent calls with no `Quantize` or `Dequantize`. Some may be unused."""
    if not any(isinstance(call.primitive, p.Quantize | p.Dequantize) for call in calls):
        return calls
    return _Rewriter(calls, set(outputs)).t.calls
