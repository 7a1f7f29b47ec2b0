"""Options that several commands share, and the reading of their values."""

from __future__ import annotations

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Device = Annotated[str, typer.Option(help="cpu, or webgpu for a GPU.")]
Threads = Annotated[int | None, typer.Option(min=1, help="By default, every core.")]
Weights = Annotated[Path | None, typer.Option(help="A prototxt's caffemodel.")]
Algorithm = Annotated[str, typer.Option(help="As in conv2d.")]

# Larger sizes would overflow in the libraries that are handed them.
_SIZES = re.compile(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})*")


def sizes(text: str, option: str, most: int | None = None) -> tuple[int, ...]:
    """Positive integers with x between them, and at most `most` of them."""
    parts = re.split("[x,]", text.lower())
    if not _SIZES.fullmatch(text.lower()) or len(parts) > (most or len(parts)):
        example = "224 or 224x320" if most else "1x3x224x224"
        raise ValueError(f"{option} takes sizes such as {example}, not {text!r}")
    return tuple(map(int, parts))


def numbers(text: str, option: str) -> tuple[float, ...]:
    """Finite numbers or fractions with commas between them."""
    try:
        return tuple(float(Fraction(part)) for part in text.split(","))
    except (ValueError, ArithmeticError):
        raise ValueError(f"{option} takes numbers such as 0.5 or 1/255, not {text!r}") from None
