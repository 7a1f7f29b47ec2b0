"""`faltung tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from faltung.bench.layer import conv_arguments, random_parameters
from faltung.bench.model import Options
from faltung.cli.options import JsonFlag, Threads, Weights, sizes
from faltung.cli.output import print_json
from faltung.conv import Conv2d
from faltung.cpu.machine import thread_count
from faltung.network import load
from faltung.notation import EXAMPLE, parse_workload
from faltung.tuning import search


def tune(
    model: Annotated[
        str, typer.Argument(help=f"An ONNX file, a Caffe prototxt, or a layer such as {EXAMPLE}.")
    ],
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NxCxHxW", help="A network's input shape. Repeat for more inputs."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="The time budget.")] = 60,
    weights: Weights = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the schedules of each convolution, and keep the quickest for this processor."""
    shapes = [sizes(text, "--shape") for text in shape or ()]
    if model[:1].isdigit() and "," in model and not Path(model).exists():
        if shapes or weights:
            raise ValueError("--shape and --weights are for networks")
        workload = parse_workload(model)
        arguments = conv_arguments(workload, Options(thread_count(threads)))
        layer = Conv2d(*random_parameters(workload, seed=0), **arguments)
        result = search.tune(layer, workload.input_shape, seconds)
    else:
        net = load(model, threads=threads, weights=weights)
        if len(shapes) > len(net.inputs):
            raise ValueError(f"there are {len(shapes)} shapes for {len(net.inputs)} inputs")
        names = (port.name for port in net.inputs)
        result = search.tune(net, dict(zip(names, shapes, strict=False)), seconds)
    if as_json:
        layers = [layer._asdict() for layer in result.layers]
        print_json({"layers": layers, "skipped": result.skipped, "path": str(result.path)})
    else:
        typer.echo(str(result))
