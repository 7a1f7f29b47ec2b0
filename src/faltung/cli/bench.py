"""`faltung bench`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from faltung import extras
from faltung.bench import backward, contest, filters, int8, latency, networks, tiled, training
from faltung.bench.engines import PEERS, installed_peers
from faltung.bench.model import Options
from faltung.bench.network import network_task
from faltung.bench.network_latency import measure_network
from faltung.bench.race import Task, race
from faltung.bench.shapes import read_shapes
from faltung.bench.suites import NETWORK_SUITES, SUITES, TRAINING_SHAPES
from faltung.cli import bench_choices, bench_sweep
from faltung.cli.bench_tables import show_latency, show_network_latency, show_race, show_training
from faltung.cli.info import describe_setup
from faltung.cli.options import Algorithm, Device, JsonFlag, sizes
from faltung.cli.output import Report, complain, print_json, print_table, progress
from faltung.conv.options import DEVICES, one_of
from faltung.cpu import peak
from faltung.notation import EXAMPLE, format_workload, parse_workload
from faltung.workload import Workload

# These say what is measured. Each has targets of its own, for when no others are named.
_MODES: dict[str, Sequence[str]] = {
    "layouts": ["layouts"],
    "oneshot": ["oneshot"],
    "latency": ["latency"],
    "filters": ["filters"],
    "scaling": ["scaling"],
    "grad-input": ["3x3"],
    "grad-weight": ["3x3"],
    "backward": ["vgg16"],
    "training": list(TRAINING_SHAPES),
    "compiled": list(TRAINING_SHAPES),
    "int8": int8.NETWORKS,
}
_GRADIENTS = "grad-input", "grad-weight"
_INSIDE_PYTORCH = "training", "compiled"
_OF_MODULES = *_INSIDE_PYTORCH, "backward"
_OF_FILES = "sweep", "choices"
_TARGETS = (
    f"a layer such as {EXAMPLE}, an ONNX file, a network ({', '.join(networks.NETWORKS)}) "
    f"or a suite ({', '.join(dict.fromkeys([*NETWORK_SUITES, *SUITES, *_MODES, 'tiled', 'gpu']))})"
)
_HELP = f"Each is {_TARGETS}. Or give {' or '.join(_OF_FILES)}, and a CSV file of shapes."
# Every engine holds all the networks of a race in memory, at several times their files' size.
_NETWORKS_A_RACE = 4


def bench(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="TARGET...",
            help=_HELP,
        ),
    ],
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NxCxHxW", help="A network's input shape. Repeat for more inputs."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="In place of each layer's.")] = None,
    peers: Annotated[
        str, typer.Option(help=f"all (that are installed), none, or some of {','.join(PEERS)}.")
    ] = "all",
    threads: Annotated[int | None, typer.Option(min=1, help="For every engine.")] = None,
    algorithm: Algorithm = "auto",
    device: Device = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="On a GPU: about 20 s.")] = False,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Turns that each engine takes: 3, or 2 on a CSV file.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds before an engine is given up on a task.")
    ] = 60,
    relu: Annotated[bool, typer.Option("--relu", help="Half of a layer's input is zero.")] = False,
    work: Annotated[
        str, typer.Option(help="Of a sweep: forward, grad-input, grad-weight or int8.")
    ] = "forward",
    inputs: Annotated[str, typer.Option(help="Of a sweep: dense, relu or both.")] = "both",
    every: Annotated[int, typer.Option(min=1, metavar="N", help="Only every Nth CSV row.")] = 1,
    matching: Annotated[
        str, typer.Option("--match", help="Only CSV rows with this in their name, layer or family.")
    ] = "",
    output: Annotated[
        Path | None, typer.Option(help="A JSON file that follows the results on a CSV file.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="A sweep's plot, as .png or .svg.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check Faltung's answers, and time it beside the other engines that are installed."""
    shapes = [sizes(text, "--shape") for text in shape or ()]
    if one_of(device, "device", DEVICES) == "webgpu" or "gpu" in targets:
        from faltung.cli.bench_gpu import bench_gpu

        named = [target for target in targets if target != "gpu"]
        mode, workloads, models = _select(named) if named else (None, [], [])
        if mode or (batch and not workloads) or (shapes and not models):
            raise ValueError("a GPU takes layers with any --batch, or networks with any --shape")
        workloads = [replace(workload, batch=batch or workload.batch) for workload in workloads]
        bench_gpu(workloads, models, shapes, algorithm, quick=quick, as_json=as_json)
        return
    if quick:
        raise ValueError("--quick is for a GPU")
    if targets[0] in _OF_FILES:
        if len(targets) != 2 or shapes or batch:
            raise ValueError(f"{targets[0]} takes one file, and no --shape or --batch")
        source: Report | Path
        source = path = Path(targets[1])
        setup = describe_setup(threads)
        if targets[0] == "choices":
            if (work, inputs, plot, algorithm) != ("forward", "both", None, "auto"):
                raise ValueError("choices takes no --work, --inputs, --plot or --algorithm")
            layers = read_shapes(path, every, matching)
            bench_choices.run(layers, setup, rounds or 2, relu, output, as_json)
            return
        options = Options(setup["threads"], algorithm)
        bench_sweep.check_plot(plot)
        if path.suffix.lower() != ".json":
            layers, kinds = read_shapes(path, every, matching), "relu" if relu else inputs
            source = bench_sweep.measure(
                layers,
                work,
                kinds,
                setup,
                options,
                _choose_peers(peers),
                rounds or 2,
                timeout,
                output,
            )
        bench_sweep.present(source, plot, as_json)
        return
    if (work, inputs, every, matching, output, plot) != ("forward", "both", 1, "", None, None):
        raise ValueError("--work, --inputs, --every, --match, --output and --plot are for a sweep")
    rounds = rounds or 3
    if "tiled" in targets:
        if len(targets) > 1 or len(shapes) > 1 or batch:
            raise ValueError("tiled takes no other target and no --batch, and at most one --shape")
        _tiled(shapes[0] if shapes else tiled.SHAPE, describe_setup(threads), algorithm, as_json)
        return
    mode, workloads, models = _select(targets)
    if shapes and not models:
        raise ValueError("--shape is for networks: a layer's notation holds its shape")
    if batch and models:
        raise ValueError("--batch is for layers: give a network's whole --shape")
    if mode in _INSIDE_PYTORCH and (algorithm != "auto" or len(shapes) > 1):
        raise ValueError(f"{mode} takes no --algorithm, and at most one --shape")
    workloads = [replace(workload, batch=batch or workload.batch) for workload in workloads]
    if relu and (models or mode in (*_GRADIENTS, "int8", "latency")):
        raise ValueError("--relu is for forward float32 layers, and for a sweep")
    if mode == "scaling" and threads == 1:
        raise ValueError("scaling compares at least two threads with one")
    if mode == "filters":
        for workload in workloads:
            filters.check_filter(workload)
    if mode in _GRADIENTS:
        tasks = [contest.gradient_task(w, of_weights=mode == "grad-weight") for w in workloads]
    elif mode == "int8":
        tasks = [int8.layer_task(workload) for workload in workloads]
    else:
        tasks = [contest.layer_task(workload, relu) for workload in workloads]
    chosen = _choose_peers(peers)
    setup = describe_setup(threads or 2 if mode == "scaling" else threads)
    options = Options(setup["threads"], algorithm)
    if mode == "latency" and models:
        measured = []
        with progress("Timing first answers", len(models)) as step:
            for model in models:
                measured.append(
                    measure_network(model, shapes, options, timeout, ncnn="ncnn" in chosen)
                )
                step()
        report: Report = {"networks": list(map(asdict, measured))}
        show = show_network_latency
    elif mode == "latency":
        report, show = _latency(workloads, options, timeout), show_latency
    elif mode == "backward":
        if len(shapes) > 1:
            raise ValueError("backward takes at most one --shape")
        tasks = [backward.backward_task(name, *shapes) for name in models]
        match = contest.against_autograd(options, chosen, layouts=("NCHW",))
        report, show = _race("network", tasks, match, rounds, timeout), show_race
    elif mode == "training":
        tasks = [
            training.training_task(name, shapes[0] if shapes else TRAINING_SHAPES.get(name))
            for name in models
        ]
        match = contest.against_autograd(options, chosen)
        report, show = _training(tasks, match, rounds, timeout), show_training
    elif mode == "int8":
        lossy = bool(models) and algorithm == "calibrated"
        winograd = "calibrated" if lossy else "exact"
        tasks += [int8.quantized_network_task(model, shapes, winograd) for model in models]
        match = int8.against_peers(Options(options.threads) if lossy else options, chosen)
        kind = "network" if models else "layer"
        report, show = _race(kind, tasks, match, rounds, timeout), show_race
    else:
        if mode in _GRADIENTS:
            match = contest.against_autograd(options, chosen)
        elif mode == "compiled":
            match = training.compiled_against_loaded(options)
        elif mode == "layouts":
            match = contest.between_layouts(options)
        elif mode == "scaling":
            match = contest.between_threads(options, options.threads)
        elif mode == "filters":
            match = filters.against_opencv(options, chosen)
        elif mode == "oneshot":
            match = contest.one_shot(options, chosen)
        else:
            match = contest.against_peers(options, chosen)
        tasks += [network_task(model, shapes) for model in models]
        kind = "network" if models else "layer"
        report, show = _race(kind, tasks, match, rounds, timeout), show_race

    failures = report.get("failures", [])
    if as_json:
        print_json({"setup": setup, **report})
    else:
        typer.echo(f"{setup['cpu']}, {setup['isa']}, threads: {setup['threads']}")
        show(report)
    for failure in failures:
        complain(f"{failure['engine']} on {failure['task']}: {failure['reason']}")
    if any(failure["ours"] for failure in failures):
        raise typer.Exit(1)


def _select(targets: Sequence[str]) -> tuple[str | None, list[Workload], list[str]]:
    """The measurement that is asked for, and either layers or networks."""
    modes = {target for target in targets if target in _MODES}
    if len(modes) > 1:
        raise ValueError(f"{' and '.join(sorted(modes))} measure different things: choose one")
    mode = next(iter(modes), None)
    workloads: list[Workload] = []
    models: list[str] = []
    for target in [target for target in targets if target != mode] or _MODES[str(mode)]:
        if target in SUITES:
            workloads += SUITES[target]
        elif target in NETWORK_SUITES:
            usual = mode == "int8" and target == "networks"
            models += int8.NETWORKS if usual else NETWORK_SUITES[target]
        elif (
            networks.is_named(target) or target.lower().endswith(".onnx") or Path(target).is_file()
        ):
            models.append(target)
        elif target[:1].isdigit():
            workloads.append(parse_workload(target))
        else:
            raise ValueError(f"{target!r} is not {_TARGETS}")
    if mode in _OF_MODULES:
        if workloads or any(
            not networks.is_named(m) or networks.describe(m).packaged for m in models
        ):
            raise ValueError(f"{mode} takes only the named networks that are PyTorch modules")
    elif models and (workloads or modes - {"latency", "int8", "scaling"}):
        raise ValueError("networks and layers are measured differently: choose one kind")
    return mode, list(dict.fromkeys(workloads)), list(dict.fromkeys(models))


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
            advice = extras.advice(PEERS[name].packages[0])
            raise ValueError(f"the peer {name} needs {packages}. {advice}")
    return names


def _race(
    kind: str, tasks: Sequence[Task], match: contest.Contest, rounds: int, timeout: int
) -> Report:
    results, group = [], _NETWORKS_A_RACE if kind == "network" else len(tasks)
    with progress("Checking and timing", len(tasks) * len(match.entrants) * (1 + rounds)) as step:
        for start in range(0, len(tasks), group):
            some = tasks[start : start + group]
            results += race(some, match.entrants, rounds=rounds, time_limit=timeout, advance=step)
    first = match.entrants[0]
    if all(reasons := [row[first.name].failure for row in results]):
        raise ValueError(f"{tasks[0].name}: {reasons[0]}")
    fma_peak = peak.measure(first.options.threads)
    rows: list[Report] = []
    for task, row in zip(tasks, results, strict=True):
        seconds = row[first.name].seconds
        rows.append(
            {
                kind: task.name,
                "flops": task.flops,
                "share_of_peak": seconds and task.flops / seconds / fma_peak,
                "engines": {name: asdict(result) for name, result in row.items()},
                "ratios": {ratio.name: ratio.of(row) for ratio in match.ratios},
            }
        )
    return {
        "peak_flops_per_second": fma_peak,
        f"{kind}s": rows,
        "geometric_means": {
            ratio.name: contest.geometric_mean(map(ratio.of, results)) for ratio in match.ratios
        },
        "failures": [
            {"task": task.name, "engine": entrant.name, "ours": entrant.ours, "reason": reason}
            for task, row in zip(tasks, results, strict=True)
            for entrant in match.entrants
            if (reason := row[entrant.name].failure)
        ],
    }


def _training(tasks: Sequence[Task], match: contest.Contest, rounds: int, timeout: int) -> Report:
    report = _race("network", tasks, match, rounds, timeout)
    with progress("Measuring memory", len(tasks) * len(match.entrants)) as step:
        for task, row in zip(tasks, report["networks"], strict=True):
            for entrant in match.entrants:
                result = row["engines"][entrant.name]
                result["memory_bytes"] = (
                    None if result["failure"] else training.peak_memory(entrant, task, timeout)
                )
                step()
    return report


def _tiled(shape: tuple[int, ...], setup: Report, algorithm: str, as_json: bool) -> None:
    run = tiled.measure_tiled(shape, Options(setup["threads"], algorithm))
    if as_json:
        print_json({"setup": setup, "tiled": asdict(run)})
    else:
        rows = {
            "image": "x".join(map(str, shape)),
            "windows": f"{run.windows} of {run.window[0]}x{run.window[1]}",
            "time": f"{run.seconds:.1f} s",
            "peak memory": f"{run.memory_bytes / 1e6:.0f} MB",
            "a pixel, halos counted": f"{run.tiled_per_pixel * 1e9:.1f} ns",
            "a pixel, untiled": f"{run.untiled_per_pixel * 1e9:.1f} ns",
            "tiled over untiled": f"{run.tiled_per_pixel / run.untiled_per_pixel:.2f}",
            "error": f"{run.error:.1e}",
        }
        print_table(rows.items(), ["", f"{setup['cpu']}, threads: {setup['threads']}"])
    if not run.error <= tiled.TOLERANCE:
        raise ValueError(f"the tiles differ from a whole pass by {run.error:.1e}")


def _latency(workloads: Sequence[Workload], options: Options, timeout: int) -> Report:
    layers = []
    with progress("Timing first calls", len(workloads)) as step:
        for workload in workloads:
            measured = latency.measure_latency(workload, options, timeout)
            layers.append({"layer": format_workload(workload), **asdict(measured)})
            step()
    return {"layers": layers, "overhead_seconds": latency.measure_overhead(options)}
