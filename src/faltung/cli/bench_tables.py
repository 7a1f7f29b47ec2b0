"""The reports of `faltung bench` as tables."""

from __future__ import annotations

import typer

from faltung.bench import latency
from faltung.cli.output import Report, print_table
from faltung.notation import format_workload


def show_race(report: Report) -> None:
    """A row for each layer or network, and a column for each engine and ratio."""
    kind = "layer" if "layers" in report else "network"
    tasks, means = report[f"{kind}s"], report["geometric_means"]
    engines = list(tasks[0]["engines"])
    headings = [
        kind,
        "algorithm" if kind == "layer" else "GFLOP",
        "first call\nms",
        "error",
        "of\npeak",
    ]
    headings += [f"{name}\nms" for name in engines]
    rows = []
    for task in tasks:
        ours = task["engines"][engines[0]]
        rows.append(
            [
                task[kind],
                ours["algorithm"] or "-" if kind == "layer" else f"{task['flops'] / 1e9:.2f}",
                _cell(ours["first_call_seconds"], "{:.0f}", 1e3)
                + ("*" if ours["kernels_compiled"] else " "),
                _cell(ours["error"], "{:.1e}"),
                _cell(task["share_of_peak"], "{:.0%}"),
                *(_cell(result["seconds"], "{:.3f}", 1e3) for result in task["engines"].values()),
                *(_cell(ratio, "{:.2f}x") for ratio in task["ratios"].values()),
            ]
        )
    if means and len(rows) > 1:
        blanks = [""] * (len(headings) - 1)
        rows.append(["geometric mean", *blanks, *(_cell(m, "{:.2f}x") for m in means.values())])
    errors = ([task["engines"][name]["error"] for task in tasks] for name in engines)
    worst = (max((e for e in column if e is not None), default=None) for column in errors)
    rows.append(["largest error", "", "", "", "", *(_cell(error, "{:.1e}") for error in worst)])
    print_table(rows, headings + [name.replace(" ", "\n") for name in means], text_columns=2)
    typer.echo(
        f"FMA peak: {report['peak_flops_per_second'] / 1e9:.0f} GFLOP/s; its share counts the "
        "operations of direct convolution. * Compiled kernels."
    )


def show_training(report: Report) -> None:
    """The race, and then each engine's peak memory."""
    show_race(report)
    rows = [
        [
            row["network"],
            *(_cell(r["memory_bytes"], "{:.0f}", 1e-6) for r in row["engines"].values()),
        ]
        for row in report["networks"]
    ]
    typer.echo()
    print_table(rows, ["peak memory", *(f"{n}\nMB" for n in report["networks"][0]["engines"])])


def show_latency(report: Report) -> None:
    """A row for each layer."""
    columns = {
        "cold": "first call,\ncold ms",
        "cached": "first call,\ncached ms",
        "loading": "of which\nloading ms",
        "steady": "later\ncall ms",
        "new_size": "new size,\nextra ms",
    }
    rows = [
        [
            layer["layer"],
            *(_cell(layer[key], "{:.2f}", 1e3) for key in columns),
            str(layer["new_size_kernels"]),
        ]
        for layer in report["layers"]
    ]
    print_table(rows, ["layer", *columns.values(), "new size,\nkernels"])
    microseconds = report["overhead_seconds"] * 1e6
    typer.echo(f"A prepared call on {format_workload(latency.TINY)}: {microseconds:.1f} µs")


def show_network_latency(report: Report) -> None:
    """A row for each network."""
    columns = {
        "cold": ("first answer,\ncold ms", "{:.0f}", 1e3),
        "cached": ("first answer,\ncached ms", "{:.0f}", 1e3),
        "steady": ("later\ncall ms", "{:.2f}", 1e3),
        "new_size": ("new size,\nextra ms", "{:.1f}", 1e3),
        "new_size_kernels": ("new size,\nkernels", "{}", 1),
        "file_bytes": ("file\nMB", "{:.0f}", 1e-6),
        "memory_bytes": ("memory\nMB", "{:.0f}", 1e-6),
        "ncnn_memory_bytes": ("ncnn's\nMB", "{:.0f}", 1e-6),
    }
    rows = [
        [row["network"], *(_cell(row[key], *column[1:]) for key, column in columns.items())]
        for row in report["networks"]
    ]
    print_table(rows, ["network", *(column[0] for column in columns.values())])


def _cell(value: float | None, form: str, scale: float = 1) -> str:
    return "-" if value is None else form.format(value * scale)
