"""Where a quantized network's accuracy goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from faltung.terminal import printable, table_text


@dataclass(frozen=True)
class LayerReport:
    """One layer. Errors are of its result, after any ReLU, and relative as in `Report`."""

    name: str
    operation: str
    quantized: bool
    own_error: float
    """In 8 bits and exact arithmetic, from float32 input. A float32 layer would have had it."""
    error: float
    """Inside the quantized network, and so with the errors of the layers before."""
    tile: int | None = None
    """Of calibrated Winograd. None is exact arithmetic."""
    exact_seconds: float | None = None
    seconds: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """An error is the root mean square difference from float32, over that of the float32 values.

    `error` is the outputs', and `exact_error` what it is without calibrated Winograd. Times are
    taken only with calibrated Winograd, on this machine.
    """

    layers: tuple[LayerReport, ...]
    error: float
    exact_error: float
    exact_seconds: float | None = None
    seconds: float | None = None

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __repr__(self) -> str:
        headings = ["layer", "operation", "arithmetic", "own error", "accumulated"]
        rows = [
            [
                printable(layer.name),
                layer.operation,
                ("int8" if layer.quantized else "float32")
                + (f", calibrated F({layer.tile})" if layer.tile else ""),
                f"{layer.own_error:.2%}" if layer.quantized else f"({layer.own_error:.2%})",
                f"{layer.error:.2%}",
                *_times(layer),
            ]
            for layer in self.layers
        ]
        rows.append(["outputs", "", "", "", f"{self.error:.2%}", *_times(self)])
        if self.seconds is not None:
            headings += ["exact ms", "ms"]
            rows.append(["outputs, all exact", "", "", "", f"{self.exact_error:.2%}"])
        return table_text(rows, headings, text_columns=3)


def _times(row: LayerReport | Report) -> list[str]:
    return [f"{time * 1e3:.3f}" for time in (row.exact_seconds, row.seconds) if time is not None]
