"""Where a network's time goes."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from faltung.runtime.engine import Timing

_HEADINGS = "layer", "operation", "algorithm", "output", "ms", "of time", "GFLOP/s", "of peak"
_TEXT_COLUMNS = 4
_NAME_WIDTH = 40


@dataclass(frozen=True, repr=False)
class Profile:
    """The steps of one run, in order. `peak` is the machine's float32 FLOP/s on as many threads.

    A step's FLOPs are those of the direct algorithm, so Winograd can pass the peak.
    """

    steps: tuple[Timing, ...]
    peak: float

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.steps)

    @property
    def seconds(self) -> float:
        """The time of all steps."""
        return sum(step.seconds for step in self.steps)

    def __repr__(self) -> str:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
        for index, heading in enumerate(_HEADINGS):
            table.add_column(heading, justify="left" if index < _TEXT_COLUMNS else "right")
        total = self.seconds
        for step in self.steps:
            table.add_row(
                _title(step.nodes),
                _printable(step.operation),
                step.algorithm if step.native else "NumPy",
                "x".join(map(str, step.shape)),
                *self._figures(step.flops, step.seconds, total),
            )
        flops = sum(step.flops for step in self.steps)
        table.add_row("total", "", "", "", *self._figures(flops, total, total))
        text = io.StringIO()
        console = Console(
            file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False
        )
        console.print(table)
        return text.getvalue().rstrip()

    def _figures(self, flops: float, seconds: float, total: float) -> list[str]:
        figures = [f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}" if total else ""]
        if flops and seconds:
            figures += [f"{flops / seconds / 1e9:.1f}", f"{flops / seconds / self.peak:.0%}"]
        return figures


def _title(nodes: tuple[str, ...]) -> str:
    """The first node, and how many more were fused with it."""
    name = _printable(nodes[0]) if nodes else ""
    if len(name) > _NAME_WIDTH:  # Exporters' names differ most at the end.
        name = f"...{name[3 - _NAME_WIDTH :]}"
    return f"{name} +{len(nodes) - 1}" if len(nodes) > 1 else name


def _printable(text: str) -> str:
    """Keeps a model's names from steering a terminal."""
    return text if text.isprintable() else repr(text)
