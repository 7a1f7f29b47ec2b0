"""What happens to a finished sum on its way to memory."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from faltung.activations import ACTIVATIONS
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.functions import VectorMath
from faltung.cpu.jit.values import Index, Pointer, Value
from faltung.cpu.linkage import Tensor

Operand = TypeVar("Operand")


class Epilogue(NamedTuple, Generic[Operand]):
    """`activation(sum + bias + residual, alpha)`: views in a plan, tensors in a kernel.

    `bias` and `alpha` have one value a channel; `residual` has the output's shape.
    """

    bias: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None
    alpha: Operand | None = None


def pixel_tensors(y: Tensor, epilogue: Epilogue[Tensor]) -> list[Tensor]:
    """The tensors that `Finisher.store` needs a pixel of."""
    return [y] if epilogue.residual is None else [y, epilogue.residual]


def channel_mask(k: Builder, count: Index, lanes: int, *, ragged: bool) -> Value | None:
    """The mask for a vector with `count` channels left, if there are vectors that are not full."""
    return k.first_lanes(count, lanes) if ragged else None


class Finisher:
    """Applies an epilogue to one vector of channels, at any number of pixels."""

    def __init__(
        self, k: Builder, epilogue: Epilogue[Tensor], channel: Value, mask: Value | None
    ) -> None:
        self._k, self._activation, self._channel, self._mask = k, epilogue.activation, channel, mask
        self._bias, self._alpha = (
            None if tensor is None else self._load(tensor.at(0, 0, 0, channel))
            for tensor in (epilogue.bias, epilogue.alpha)
        )

    def _load(self, source: Pointer) -> Value:
        return source.load(self._k.lanes(source.element), self._mask)

    def store(self, total: Value, pixel: list[Pointer]) -> None:
        """Finish a sum, given the address of the pixel's channel 0 in each of `pixel_tensors`."""
        output, *residuals = (pointer + self._channel for pointer in pixel)
        if self._bias is not None:
            total += self._bias
        for residual in residuals:
            total += self._load(residual)
        if self._activation is not None:
            alpha = total if self._alpha is None else self._alpha
            total = ACTIVATIONS[self._activation].apply(VectorMath(self._k), total, alpha)
        output.store(total, self._mask)
