"""`faltung run`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from faltung.cli import image_options, results
from faltung.cli.classes import read_labels, top_classes
from faltung.cli.images import Array
from faltung.cli.inputs import blame, find_jobs, input_ports, read_job
from faltung.cli.options import Algorithm, Device, JsonFlag, Threads, Weights, numbers, sizes
from faltung.cli.output import Report, complain, print_json, print_table, progress
from faltung.cli.tiled import run_tiled
from faltung.network import load


def run(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or a Caffe prototxt.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]PATH...",
            help="Images, .npy or .npz files, or folders of them. NAME is one of several inputs.",
        ),
    ],
    weights: Weights = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A .npy, .npz or image file, or folder."
        ),
    ] = None,
    form: Annotated[
        str | None, typer.Option("--format", help="For files in a folder: npy, npz, png, jpg...")
    ] = None,
    tensor: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Give this tensor only. Repeatable.")
    ] = None,
    output_range: Annotated[
        str | None, typer.Option(metavar="LOW,HIGH", help="Black and white in a written image.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="Classes to show for a classifier.")] = 5,
    labels: Annotated[Path | None, typer.Option(help="Class names: one a line, or JSON.")] = None,
    resize: image_options.Resize = None,
    crop: image_options.Crop = None,
    bgr: image_options.Bgr = False,
    scale: image_options.Scale = None,
    mean: image_options.Mean = None,
    std: image_options.Std = None,
    imagenet: image_options.ImageNet = False,
    layout: image_options.InputLayout = None,
    tile: Annotated[
        str | None,
        typer.Option(metavar="HxW", help="Run one huge image in tiles. It may be a .zarr array."),
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each layer.")] = False,
    threads: Threads = None,
    algorithm: Algorithm = "auto",
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Run a network on images or arrays, and show or save its outputs."""
    images = image_options.preprocessing(
        resize=resize,
        crop=crop,
        bgr=bgr,
        scale=scale,
        mean=mean,
        std=std,
        imagenet=imagenet,
        layout=layout,
    )
    limits = numbers(output_range, "--output-range") if output_range else None
    if limits and (len(limits) != 2 or limits[0] == limits[1]):
        raise ValueError("--output-range takes two different numbers, such as -1,1")
    if form and not output:
        raise ValueError("--format needs --output")
    names = None
    if labels:
        with blame(labels):
            names = read_labels(labels)
    network = load(model, threads=threads, algorithm=algorithm, device=device, weights=weights)
    ports, models = input_ports(network.graph), (model, weights or model)
    if tile:
        tensors = tensor or [port.name for port in network.outputs]
        if len(inputs) != 1 or len(tensors) != 1 or not output or form or profile or labels:
            raise ValueError(
                "--tile takes one input file, one --tensor if there are several, and an --output "
                "file, but no --format, --labels or --profile"
            )
        source, target = Path(inputs[0]), Path(output)
        if target.suffix.lower() != ".zarr":
            target = results.choose_targets(output, None, [source], tensors)[0][tensors[0]]
        results.protect([*models, source], [target])
        size = sizes(tile, "--tile", 2)
        run_tiled(network, source, target, size, tensors[0], images, limits, as_json=as_json)
        return
    jobs = find_jobs(inputs, ports)
    sources = [next(iter(job.values())) for job in jobs]
    wanted = list(dict.fromkeys(tensor or [port.name for port in network.outputs]))
    targets = results.choose_targets(output, form, sources, wanted) if output else [{}] * len(jobs)
    results.protect(
        {*models, labels or model, *(path for job in jobs for path in job.values())},
        (path for files in targets for path in files.values()),
    )

    runs, failures, layers = [], [], None
    with progress("Running", len(jobs)) as step:
        for job, source, files in zip(jobs, sources, targets, strict=True):
            try:
                feeds = read_job(job, ports, images)
                with blame(source):
                    start = time.perf_counter()
                    arrays = network.run(feeds, outputs=wanted)
                    seconds = time.perf_counter() - start
                    arrays = {name: np.asarray(y) for name, y in arrays.items()}
                    outputs = [_describe(n, y, files.get(n), top, names) for n, y in arrays.items()]
                    _check_labels(outputs, names)
                    picture = partial(images.picture, port=ports[0], limits=limits)
                    results.write(arrays, files, picture)
                    if profile and layers is None:
                        layers = network.profile(feeds)
                runs.append({"input": str(source), "seconds": seconds, "outputs": outputs})
            except ValueError as error:  # One bad file does not stop the others.
                failures.append({"input": str(source), "reason": str(error)})
                complain(str(error))
            step()

    if runs and as_json:
        print_json({"runs": runs, "failures": failures, "profile": layers and asdict(layers)})
    elif runs:
        _show(runs)
        if layers is not None:
            typer.echo(f"\n{layers}")
    if failures:
        raise typer.Exit(1)


def _describe(
    name: str, y: Array, file: Path | None, top: int, labels: Sequence[str] | None
) -> Report:
    finite = y[np.isfinite(y)] if y.dtype.kind in "fiub" else np.empty(0)
    return {
        "name": name,
        "shape": list(y.shape),
        "dtype": str(y.dtype),
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "not_finite": y.size - finite.size if y.dtype.kind == "f" else 0,
        "file": file and str(file),
        "top": top_classes(y, top, labels),
    }


def _check_labels(outputs: Sequence[Report], labels: Sequence[str] | None) -> None:
    """Names that are off by one, such as those with a background class, would mislead."""
    if labels is not None and not any(len(labels) in output["shape"][:2] for output in outputs):
        shapes = ", ".join(_shape(output) for output in outputs)
        raise ValueError(f"{len(labels)} labels do not fit the output of shape {shapes}")


def _shape(output: Report) -> str:
    return "x".join(map(str, output["shape"])) or "scalar"


def _show(runs: Sequence[Report]) -> None:
    summaries: list[list[str]] = []
    classes: list[list[str]] = []
    for one in runs:
        for output in one["outputs"]:
            source = typer.format_filename(one["input"])
            if output["file"] or not output["top"]:
                span = (
                    "" if output["min"] is None else f"{output['min']:.4g} to {output['max']:.4g}"
                )
                span += f" ({output['not_finite']} not finite)" if output["not_finite"] else ""
                file = typer.format_filename(output["file"] or "-")
                summaries.append([source, output["name"], _shape(output), span, file])
            source += f" {output['name']}" if len(one["outputs"]) > 1 else ""
            previous = None
            for entry in output["top"]:
                batched = len(output["shape"]) > 1 and output["shape"][0] > 1
                title = f"{source} [{entry['sample']}]" if batched else source
                label = f"{entry['index']} {entry['label'] or ''}"
                share, score = f"{entry['probability']:.1%}", f"{entry['score']:.4g}"
                classes.append([title if title != previous else "", label, share, score])
                previous = title
    if classes:
        print_table(classes, ["input", "class", "probability", "score"], text_columns=2)
    if summaries:
        print_table(summaries, ["input", "output", "shape", "values", "written to"], text_columns=5)
    first, *later = (one["seconds"] * 1e3 for one in runs)
    rest = (
        f"; the median of the other {len(later)}: {statistics.median(later):.1f} ms"
        if later
        else ""
    )
    typer.echo(f"The first run, which prepares the network: {first:.0f} ms{rest}")
