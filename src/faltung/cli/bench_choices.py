"""`faltung bench choices`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import typer

from faltung.bench import choices
from faltung.bench.shapes import Shape
from faltung.cli.bench_sweep import WORST_LAYERS, save
from faltung.cli.output import Report, complain, print_json, print_table, progress

_LAYERS_A_SAVE = 25


def run(
    shapes: Sequence[Shape],
    setup: Report,
    rounds: int,
    relu: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Measure and print. A candidate with a wrong answer has no time, and fails the command."""
    layers: list[Report] = []
    report: Report = {"setup": setup, "input": "relu" if relu else "dense", "layers": layers}
    with progress("Checking and timing", len(shapes)) as step:
        for index, shape in enumerate(shapes):
            if index % _LAYERS_A_SAVE == 0:
                save(report, output)
            layers.append(choices.measure(shape, setup["threads"], rounds, relu))
            step()
    report["halves"] = choices.summary(layers)
    save(report, output)
    (print_json if as_json else _show)(report)
    wrong = [(x, each) for x in layers for each in x["candidates"] if each["seconds"] is None]
    for layer, candidate in wrong:
        complain(f"{candidate['name']} on {layer['layer']}: wrong answer")
    if wrong:
        raise typer.Exit(1)


def _show(report: Report) -> None:
    halves = [
        [name, str(half["count"]), f"{half['mean']:.1%}", f"{half['worst']:.1%}"]
        for name, half in report["halves"].items()
    ]
    print_table(halves, ["default behind the best", "layers", "mean", "worst"])
    rows = []
    timed = (layer for layer in report["layers"] if layer["behind"] is not None)
    for layer in sorted(timed, key=lambda layer: -layer["behind"])[:WORST_LAYERS]:
        candidates = layer["candidates"]
        pair = candidates[0], min(candidates, key=lambda each: each["seconds"] or math.inf)
        names, times = [c["name"] for c in pair], [f"{c['seconds'] * 1e3:.3f}" for c in pair]
        rows.append([layer["layer"], *names, *times, f"{layer['behind']:.1%}"])
    typer.echo()
    headings = ["worst layers", "default", "best", "default\nms", "best\nms", "behind"]
    print_table(rows, headings, text_columns=3)
