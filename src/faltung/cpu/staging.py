"""Lets kernels that want channels innermost work on any layout, a box at a time through scratch."""

from __future__ import annotations

from faltung.cpu.kernels import copy
from faltung.cpu.kernels.epilogue import Epilogue
from faltung.cpu.plan import Stage
from faltung.cpu.views import View
from faltung.regions import Regions


def copy_stage(regions: Regions, x: View, y: View) -> Stage:
    """The stage that copies the regions of `x` to `y`."""
    return Stage(copy.copy, regions, x=x, y=y, method=copy.Method.between(x, y))


class Staging:
    """Collects the copies that go before and after some stages."""

    def __init__(self) -> None:
        self._before: list[Stage] = []
        self._after: list[Stage] = []

    def read(self, x: View, regions: Regions) -> View:
        """`x` with channels innermost, within the regions."""
        return x if x.channels_last else self.copied(x, regions)

    def copied(self, x: View, regions: Regions) -> View:
        """A dense copy of each box of `x`, with channels innermost."""
        staged = View.private(regions, x.shape, x.dtype)
        self._before.append(copy_stage(regions, x, staged))
        return staged

    def write(self, y: View, regions: Regions) -> View:
        """A tensor with channels innermost whose regions end up in `y`."""
        if y.channels_last:
            return y
        staged = View.private(regions, y.shape, y.dtype)
        self._after.append(copy_stage(regions, staged, y))
        return staged

    def epilogue(self, epilogue: Epilogue[View], regions: Regions) -> Epilogue[View]:
        """The epilogue with operands whose channels are consecutive or repeat."""
        if all(operand.tensor.strides[3] in (0, 1) for operand in epilogue.operands):
            return epilogue
        operands = (
            operand
            if operand.tensor.strides[3] == 0 or operand.tensor.channels_last
            else operand._replace(tensor=self.read(operand.tensor, regions), per_pixel=True)
            for operand in epilogue.operands
        )
        return Epilogue(epilogue.program, tuple(operands))

    def around(self, stages: list[Stage]) -> list[Stage]:
        """The stages with their copies."""
        return [*self._before, *stages, *self._after]
