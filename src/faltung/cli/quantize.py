"""`faltung quantize`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from faltung import quantization
from faltung.cli import image_options, results
from faltung.cli.images import Array
from faltung.cli.inputs import blame, find_jobs, input_ports, read_job
from faltung.cli.options import JsonFlag, Threads, Weights
from faltung.cli.output import print_json, progress
from faltung.feeds import Request
from faltung.network import load


def quantize(
    model: Annotated[Path, typer.Argument(help="A float32 ONNX file, or a Caffe prototxt.")],
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="[NAME=]PATH...", help="Typical inputs, as for `faltung run`."),
    ],
    weights: Weights = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default MODEL.int8.onnx, which must be new."),
    ] = None,
    method: Annotated[
        Literal["minmax", "percentile"], typer.Option(help="How a tensor's range is found.")
    ] = "minmax",
    percentile: Annotated[
        float | None, typer.Option(help="For that method, in place of 99.999.")
    ] = None,
    winograd: Annotated[
        Literal["exact", "calibrated"], typer.Option(help="Calibrated allows twice the error.")
    ] = "exact",
    keep_float: Annotated[
        list[str] | None, typer.Option(metavar="LAYER", help="Leave in float32. Repeatable.")
    ] = None,
    keep_worst: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Leave the N worst layers in float32.")
    ] = None,
    keep_above: Annotated[
        float | None,
        typer.Option(min=0, metavar="ERROR", help="Leave those whose own error is above, as 0.05."),
    ] = None,
    quantize_outputs: Annotated[
        bool, typer.Option("--quantize-outputs", help="Round the last layers' results too.")
    ] = False,
    resize: image_options.Resize = None,
    crop: image_options.Crop = None,
    bgr: image_options.Bgr = False,
    scale: image_options.Scale = None,
    mean: image_options.Mean = None,
    std: image_options.Std = None,
    imagenet: image_options.ImageNet = False,
    layout: image_options.InputLayout = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Quantize a network to 8 bits, and show each layer's error."""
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
    keeps = [keep for keep in (keep_float or None, keep_worst, keep_above) if keep is not None]
    if len(keeps) > 1:
        raise ValueError("choose one of --keep-float, --keep-worst and --keep-above")
    if percentile is not None and method != "percentile":
        raise ValueError("--percentile needs --method percentile")
    network = load(model, threads=threads, weights=weights)
    ports = input_ports(network.graph)
    target = output or model.with_suffix(".int8.onnx")
    if output is None and target.exists():
        raise ValueError(f"{target} exists: name it with --output to replace it")
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"{target} is not a file in an existing folder")
    jobs = find_jobs(inputs, ports)
    files = (path for job in jobs for path in job.values())
    results.protect({model, weights or model, *files}, [target])

    def samples() -> Iterator[dict[str, Array]]:
        with progress("Reading", len(jobs)) as step:
            for job in jobs:
                feeds = read_job(job, ports, images)
                with blame(source := next(iter(job.values()))):
                    for name, slot in Request(network.graph, tuple(feeds), ()).slots:
                        feeds[name] = slot(feeds[name])
                if not all(np.isfinite(x).all() for x in feeds.values() if x.dtype.kind == "f"):
                    raise ValueError(f"{source} holds NaN or infinity")
                yield feeds
                step()

    quantized = quantization.quantize(
        network,
        samples(),
        method=method,
        percentile=quantization.PERCENTILE if percentile is None else percentile,
        winograd=winograd,
        keep_float=keeps[0] if keeps else (),
        quantize_outputs=quantize_outputs,
    )
    quantized.save(target)
    if as_json:
        print_json({"output": str(target), "samples": len(jobs), **asdict(quantized.report)})
    else:
        typer.echo(f"{quantized.report}\nWritten to {typer.format_filename(target)}")
