"""The `faltung` command."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from faltung.bench.worker import WorkerError
from faltung.cli.bench import bench
from faltung.cli.info import info
from faltung.cli.output import complain

app = typer.Typer(
    help="Fast convolution on the CPU.", add_completion=False, pretty_exceptions_enable=False
)
app.command()(bench)
app.command()(info)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. A user's mistake is one line on standard error."""
    try:
        return int(app(arguments, prog_name="faltung", standalone_mode=False) or 0)
    except typer.TyperException as error:
        complain(error.format_message())
        return error.exit_code
    except (ValueError, MemoryError, OSError, WorkerError) as error:
        complain(str(error))
        return 1
