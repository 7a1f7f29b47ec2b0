"""How every command prints: results to standard output, progress and errors to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich.console import Console

from faltung.terminal import progress as progress
from faltung.terminal import table

Report = dict[str, Any]

MISTAKES = (ValueError, TypeError, MemoryError, OSError)
"""What the library raises for bad input, which a command reports without a traceback."""


def complain(message: str) -> None:
    """Print a message as one line on standard error."""
    # Unlike typer.echo, this goes through the progress bar's redirection.
    sys.stderr.write(f"faltung: {typer.format_filename(' '.join(message.split()))}\n")


def print_json(report: object) -> None:
    """Print strict JSON, which has no NaN or infinity."""
    typer.echo(json.dumps(report, indent=2, allow_nan=False))


def print_table(
    rows: Iterable[Sequence[str]], headings: Sequence[str] = (), *, text_columns: int = 1
) -> None:
    """Print cells as plain text, never cut short. Those after `text_columns` align right."""
    cells = table(rows, headings, text_columns)
    Console(width=1000, markup=False, emoji=False, highlight=False).print(cells)
