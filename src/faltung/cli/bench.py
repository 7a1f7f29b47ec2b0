"""`faltung bench`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from faltung.bench import contest, latency
from faltung.bench.engines import PEERS, installed_peers
from faltung.bench.model import Options
from faltung.bench.race import Task, race
from faltung.bench.suites import SUITES
from faltung.cli.info import describe_setup
from faltung.cli.output import JsonFlag, complain, print_json, print_table, progress
from faltung.cpu import peak
from faltung.notation import EXAMPLE, format_workload, parse_workload
from faltung.workload import Workload

Report = dict[str, Any]

# These suites also say what is measured, on their own layers or on any others that are named.
_MODES = ("layouts", "oneshot", "latency")


def bench(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="LAYER|SUITE...",
            help=f"Layers such as {EXAMPLE}, or suites: {', '.join(SUITES)}.",
        ),
    ],
    peers: Annotated[
        str, typer.Option(help=f"all (that are installed), none, or some of {','.join(PEERS)}.")
    ] = "all",
    threads: Annotated[int | None, typer.Option(min=1, help="For every engine.")] = None,
    algorithm: Annotated[str, typer.Option(help="As in conv2d.")] = "auto",
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine takes.")] = 3,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds before an engine is given up on a layer.")
    ] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Check Faltung's answers, and time it beside the other engines that are installed."""
    mode, workloads = _select(targets)
    tasks = [contest.layer_task(workload) for workload in workloads]
    chosen = _choose_peers(peers)
    setup = describe_setup(threads)
    options = Options(setup["threads"], algorithm)
    if mode == "latency":
        report, show = _latency(workloads, options, timeout), _show_latency
    else:
        if mode == "layouts":
            match = contest.between_layouts(options)
        elif mode == "oneshot":
            match = contest.one_shot(options, chosen)
        else:
            match = contest.against_peers(options, chosen)
        report, show = _race(tasks, match, rounds, timeout), _show_race

    failures = report.get("failures", [])
    if as_json:
        print_json({"setup": setup, **report})
    else:
        typer.echo(f"{setup['cpu']}, {setup['isa']}, threads: {setup['threads']}")
        show(report)
    for failure in failures:
        complain(f"{failure['engine']} on {failure['layer']}: {failure['reason']}")
    if any(failure["ours"] for failure in failures):
        raise typer.Exit(1)


def _select(targets: Sequence[str]) -> tuple[str | None, list[Workload]]:
    modes = {target for target in targets if target in _MODES}
    if len(modes) > 1:
        raise ValueError(f"{' and '.join(sorted(modes))} measure different things: choose one")
    workloads: list[Workload] = []
    for target in [target for target in targets if target not in modes] or modes:
        if target in SUITES:
            workloads += SUITES[target]
        elif target[:1].isdigit():
            workloads.append(parse_workload(target))
        else:
            raise ValueError(
                f"{target!r} is neither a layer such as {EXAMPLE} nor one of {', '.join(SUITES)}"
            )
    return next(iter(modes), None), list(dict.fromkeys(workloads))


def _choose_peers(text: str) -> list[str]:
    installed, text = installed_peers(), text.lower()
    if text in ("all", "none"):
        return list(installed) if text == "all" else []
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}: give all, none or some of {','.join(PEERS)}")
        if name not in installed:
            packages = " and ".join(PEERS[name].packages)
            raise ValueError(f"the peer {name} needs {packages}, which the bench extra installs")
    return names


def _race(tasks: Sequence[Task], match: contest.Contest, rounds: int, timeout: int) -> Report:
    with progress("Checking and timing", len(tasks) * len(match.entrants) * (1 + rounds)) as step:
        results = race(tasks, match.entrants, rounds=rounds, time_limit=timeout, advance=step)
    first = match.entrants[0]
    fma_peak = peak.measure(first.options.threads)
    layers: list[Report] = []
    for task, row in zip(tasks, results, strict=True):
        seconds = row[first.name].seconds
        layers.append(
            {
                "layer": task.name,
                "flops": task.flops,
                "share_of_peak": seconds and task.flops / seconds / fma_peak,
                "engines": {name: asdict(result) for name, result in row.items()},
                "ratios": {ratio.name: ratio.of(row) for ratio in match.ratios},
            }
        )
    return {
        "peak_flops_per_second": fma_peak,
        "layers": layers,
        "geometric_means": {
            ratio.name: contest.geometric_mean(map(ratio.of, results)) for ratio in match.ratios
        },
        "failures": [
            {"layer": task.name, "engine": entrant.name, "ours": entrant.ours, "reason": reason}
            for task, row in zip(tasks, results, strict=True)
            for entrant in match.entrants
            if (reason := row[entrant.name].failure)
        ],
    }


def _show_race(report: Report) -> None:
    means, engines = report["geometric_means"], list(report["layers"][0]["engines"])
    headings = ["layer", "algorithm", "first call\nms", "error", "of\npeak"]
    headings += [f"{name}\nms" for name in engines]
    rows = []
    for layer in report["layers"]:
        ours = layer["engines"][engines[0]]
        rows.append(
            [
                layer["layer"],
                ours["algorithm"] or "-",
                _cell(ours["first_call_seconds"], "{:.0f}", 1e3)
                + ("*" if ours["kernels_compiled"] else " "),
                _cell(ours["error"], "{:.1e}"),
                _cell(layer["share_of_peak"], "{:.0%}"),
                *(_cell(result["seconds"], "{:.3f}", 1e3) for result in layer["engines"].values()),
                *(_cell(ratio, "{:.2f}x") for ratio in layer["ratios"].values()),
            ]
        )
    if means and len(rows) > 1:
        blanks = [""] * (len(headings) - 1)
        rows.append(["geometric mean", *blanks, *(_cell(m, "{:.2f}x") for m in means.values())])
    errors = ([layer["engines"][name]["error"] for layer in report["layers"]] for name in engines)
    worst = (max((e for e in column if e is not None), default=None) for column in errors)
    rows.append(["largest error", "", "", "", "", *(_cell(error, "{:.1e}") for error in worst)])
    print_table(rows, headings + [name.replace(" ", "\n") for name in means], text_columns=2)
    typer.echo(
        f"FMA peak: {report['peak_flops_per_second'] / 1e9:.0f} GFLOP/s; its share counts the "
        "operations of direct convolution. * Compiled kernels."
    )


def _latency(workloads: Sequence[Workload], options: Options, timeout: int) -> Report:
    layers = []
    with progress("Timing first calls", len(workloads)) as step:
        for workload in workloads:
            measured = latency.measure_latency(workload, options, timeout)
            layers.append({"layer": format_workload(workload), **asdict(measured)})
            step()
    return {"layers": layers, "overhead_seconds": latency.measure_overhead(options)}


def _show_latency(report: Report) -> None:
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


def _cell(value: float | None, form: str, scale: float = 1) -> str:
    return "-" if value is None else form.format(value * scale)
