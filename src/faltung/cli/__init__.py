"""The `faltung` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from faltung import extras
from faltung.cli.output import MISTAKES, complain

# Each is a function in the module of the same name.
COMMANDS = ("run", "bench", "analyze", "tune", "quantize", "convert", "info")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. A user's mistake is one line on standard error."""
    words = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(
        help="Fast convolutions and convolutional networks on the CPU.",
        callback=lambda: None,  # Without one, a lone command would not be called by its name.
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    # Only the help and the suggestions for a misspelt name need every command imported.
    for name in [name for name in COMMANDS if name in words[:1]] or COMMANDS:
        app.command()(getattr(import_module(f"faltung.cli.{name}"), name))
    try:
        return int(app(arguments, prog_name="faltung", standalone_mode=False) or 0)
    except typer.TyperException as error:
        complain(error.format_message())
        return error.exit_code
    except ModuleNotFoundError as error:
        complain(extras.explain(error))
    except MISTAKES as error:
        complain(str(error) or type(error).__name__)
    return 1
