"""How every command prints: results to standard output, progress and errors to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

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
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(headings), show_edge=False, padding=0)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    Console(width=1000, markup=False, emoji=False, highlight=False).print(table)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal, and give the function that advances it by one step."""
    console = Console(stderr=True)
    # With no refreshing thread, nothing is drawn while a measurement runs.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
