"""Where a network's time goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from faltung.runtime.engine import Timing
from faltung.terminal import printable, table_text

_HEADINGS = "layer", "operation", "algorithm", "output", "ms", "of time", "GFLOP/s", "of peak"
_TEXT_COLUMNS = 4
_NAME_WIDTH = 40


@dataclass(frozen=True, repr=False)
class Profile:
    """The steps of one run, in order. `peak` is the machine's float32 FLOP/s on as many threads.

    A step's FLOPs are those of the direct algorithm, so Winograd can pass the peak. A GPU has none.
    """

    steps: tuple[Timing, ...]
    peak: float | None

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.steps)

    @property
    def seconds(self) -> float:
        """The time of all steps."""
        return sum(step.seconds for step in self.steps)

    def __repr__(self) -> str:
        total = self.seconds
        rows = [
            [
                _title(step.nodes),
                printable(step.operation),
                step.algorithm if step.native else "NumPy",
                "x".join(map(str, step.shape)),
                *self._figures(step.flops, step.seconds, total),
            ]
            for step in self.steps
        ]
        flops = sum(step.flops for step in self.steps)
        rows.append(["total", "", "", "", *self._figures(flops, total, total)])
        return table_text(rows, _HEADINGS, _TEXT_COLUMNS)

    def _figures(self, flops: float, seconds: float, total: float) -> list[str]:
        figures = [f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}" if total else ""]
        if flops and seconds:
            figures.append(f"{flops / seconds / 1e9:.1f}")
            figures.append(f"{flops / seconds / self.peak:.0%}" if self.peak else "")
        return figures


def _title(nodes: tuple[str, ...]) -> str:
    """The first node, and how many more were fused with it."""
    name = printable(nodes[0]) if nodes else ""
    if len(name) > _NAME_WIDTH:  # Exporters' names differ most at the end.
        name = f"...{name[3 - _NAME_WIDTH :]}"
    return f"{name} +{len(nodes) - 1}" if len(nodes) > 1 else name
