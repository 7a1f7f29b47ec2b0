"""Tables and progress bars."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

Progress = Callable[[str, int], AbstractContextManager[Callable[[], None]]]


def printable(text: str) -> str:
    """Keeps a model's names from steering a terminal."""
    return text if text.isprintable() else repr(text)


def table(rows: Iterable[Sequence[str]], headings: Sequence[str], text_columns: int) -> Table:
    """Cells after the first `text_columns` align right."""
    result = Table(box=box.SIMPLE_HEAD, show_header=bool(headings), show_edge=False, padding=0)
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="left" if index < text_columns else "right")
    for row in rows:
        result.add_row(*row)
    return result


def table_text(rows: Iterable[Sequence[str]], headings: Sequence[str], text_columns: int) -> str:
    """A table as plain text, never cut short."""
    text = io.StringIO()
    console = Console(
        file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    console.print(table(rows, headings, text_columns))
    return text.getvalue().rstrip()


@contextmanager
def progress(description: str, total: int, *, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal, and give the function that advances it by one step."""
    console = Console(stderr=True)
    # With no refreshing thread, nothing is drawn while a measurement runs.
    with bars.Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not (shown and console.is_terminal),
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
