"""`faltung bench gpu`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import typer

from faltung.bench import gpu
from faltung.cli.info import adapter_line
from faltung.cli.output import Report, print_json, print_table, progress
from faltung.webgpu.device import default_device
from faltung.workload import Workload

_TIMED = {"im2col": "im2col", "winograd": "Winograd", "cuda": "CUDA", "cuda_tf32": "TF32"}


def bench_gpu(
    workloads: Sequence[Workload],
    models: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    algorithm: str,
    *,
    quick: bool,
    as_json: bool,
) -> None:
    """Measure networks or layers, by default the usual layers, and print the results."""
    adapter, rows = default_device().info, []
    measured: Iterable[Report]
    if models:
        measured = (gpu.measure_network(model, shapes, algorithm) for model in models)
    elif algorithm != "auto":
        raise ValueError("layers on a GPU are timed with every algorithm: leave out --algorithm")
    else:
        workloads = workloads or gpu.usual_layers(quick=quick or adapter["software"])
        measured = gpu.measure_layers(workloads, quick=quick)
    with progress("Checking, tuning and timing", len(models or workloads)) as step:
        for row in measured:
            rows.append(row)
            step()
    untimed = len(models or workloads) - len(rows)
    if as_json:
        print_json(
            {"adapter": adapter, "networks" if models else "layers": rows, "untimed": untimed}
        )
        return
    clock = "device timestamps" if adapter["timestamps"] else "the host's clock"
    typer.echo(f"{adapter_line(adapter)}, timed by {clock}")
    (_show_networks if models else _show_layers)(rows)
    if untimed:
        typer.echo(f"There was no time for the last {untimed} layers.")


def _show_networks(rows: Sequence[Report]) -> None:
    cells = [
        [
            r["network"],
            *(f"{r[k] * 1e3:.3f}" for k in ("seconds", "device_seconds")),
            f"{r['error']:.0e}",
        ]
        for r in rows
    ]
    print_table(cells, ["network", "ms a call", "ms in steps", "error"])


def _show_layers(rows: Sequence[Report]) -> None:
    def ratio(row: Report, theirs: str, ours: str) -> str:
        known = theirs in row and ours in row
        return f"{row[theirs]['seconds'] / row[ours]['seconds']:.2f}x" if known else ""

    timed = [key for key in _TIMED if any(key in row for row in rows)]
    ratios = {"Winograd over im2col": ("im2col", "winograd")}
    ratios |= {f"best over {_TIMED[key]}": (key, "auto") for key in timed if "cuda" in key}
    cells = [
        [
            row["layer"],
            row["auto"]["schedule"],
            *(f"{row[key]['seconds'] * 1e3:.3f}" if key in row else "" for key in timed),
            f"{row['flops'] / row['auto']['seconds'] / 1e9:.1f}",
            f"{row['auto']['error']:.0e}",
            *(ratio(row, *pair) for pair in ratios.values()),
        ]
        for row in rows
    ]
    headings = ["layer", "best", *(f"{_TIMED[key]} ms" for key in timed), "GFLOP/s", "error"]
    print_table(cells, [*headings, *ratios], text_columns=2)
