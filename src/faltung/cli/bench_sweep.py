"""`faltung bench sweep`."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import typer

from faltung.bench import sweep, sweep_report
from faltung.bench.model import Options
from faltung.bench.shapes import Shape
from faltung.cli.output import Report, complain, print_json, print_table, progress
from faltung.conv.options import one_of
from faltung.files import write_whole
from faltung.terminal import printable

WORST_LAYERS = 20


def save(report: Report, path: Path | None) -> None:
    """Replace a file, if one is named, with the report so far."""
    if path:
        with write_whole(path) as file:
            file.write(json.dumps(report, indent=1, allow_nan=False).encode())


def check_plot(path: Path | None) -> None:
    """Refuse before the measurements a plot that could not be drawn after them."""
    if path:
        one_of(path.suffix[1:].lower(), "the ending of --plot", sweep_report.PLOT_FORMATS)
        if not path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} for --plot")
        import matplotlib  # noqa: F401, ICN001


def measure(
    shapes: Sequence[Shape],
    work: str,
    inputs: str,
    setup: Report,
    options: Options,
    peers: Collection[str],
    rounds: int,
    timeout: int,
    output: Path | None,
) -> Report:
    """Run a sweep, and keep `output` up to date as it goes."""
    work = one_of(work, "--work", sweep.WORKS)
    both = one_of(inputs, "--inputs", (*sweep.INPUTS, "both")) == "both"
    kinds = sweep.INPUTS if both else (inputs,)
    report: Report = {"setup": setup, "work": work, "inputs": kinds, "layers": []}
    save(report, output)
    with (
        sweep.Sweep(work, kinds, sweep.entrants(work, options, peers), timeout) as running,
        progress("Checking and timing", len(shapes)) as step,
    ):
        report["overhead_seconds"] = running.overheads
        for layers in running.run(shapes, rounds, step):
            report["layers"] += layers
            report["families"] = {k: sweep_report.summary(report["layers"], k) for k in kinds}
            save(report, output)
    return report


def present(source: Report | Path, plot: Path | None, as_json: bool) -> None:
    """Print and draw a report, or one that was saved. The exit status tells if Faltung failed."""
    try:
        report = json.loads(source.read_bytes()) if isinstance(source, Path) else source
        failures = list(_failures(report))
        (print_json if as_json else _show)(report)
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError):
        if isinstance(source, Path):
            raise ValueError(f"{source} does not hold the results of a sweep") from None
        raise
    for _, message in failures:
        complain(message)
    if plot:
        sweep_report.plot(report, plot)
    if any(side == "faltung" for side, _ in failures):
        raise typer.Exit(1)


def _failures(report: Report) -> Iterator[tuple[str, str]]:
    for layer in report["layers"]:
        for side, title in (("faltung", "Faltung with {} input"), ("peers", "{}")):
            for name, result in layer[side].items():
                if reason := result.get("failure"):
                    yield side, printable(f"{title.format(name)} on {layer['layer']}: {reason}")


def _show(report: Report) -> None:
    setup, layers = report["setup"], report["layers"]
    typer.echo(printable(f"{setup['cpu']}, {setup['isa']}, threads: {setup['threads']}"))
    for kind in report["inputs"]:
        typer.echo("\n" + printable(f"{report['work']} on {kind} input, over the best peer"))
        matches = sweep_report.matches(layers, kind)
        if not matches:
            seconds = sum(x["faltung"][kind].get("seconds", 0) * len(x["names"]) for x in layers)
            typer.echo(f"No peer has a time. Faltung took {seconds * 1e3:.3f} ms in all.")
            continue
        families = [
            [name, str(row.pop("count")), *(f"{ratio:.2f}x" for ratio in row.values())]
            for name, row in sweep_report.summary(layers, kind).items()
        ]
        print_table(families, ["family", "layers", "geometric\nmean", "total\ntime", "worst"])
        worst = [
            [
                *map(printable, (m.layer["layer"], m.layer["faltung"][kind]["algorithm"], m.peer)),
                *(f"{seconds * 1e3:.3f}" for seconds in (m.ours, m.theirs)),
                f"{m.ratio:.2f}x",
            ]
            for m in matches[:WORST_LAYERS]
        ]
        typer.echo()
        headings = ["worst layers", "algorithm", "best peer", "Faltung\nms", "peer\nms", "ratio"]
        print_table(worst, headings, text_columns=3)
    if overheads := report.get("overhead_seconds"):
        taken = ", ".join(f"{printable(n)} {s * 1e6:.1f} µs" for n, s in overheads.items())
        typer.echo(
            "ONNX Runtime and OpenVINO are timed without the overhead of a call, so that of an "
            f"empty call is taken off the others (at most half of a time): {taken}."
        )
