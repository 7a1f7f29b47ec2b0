"""`faltung convert`."""

from __future__ import annotations

import math
import warnings
from pathlib import Path
from typing import Annotated

import typer

from faltung.cli.options import JsonFlag, Weights, sizes
from faltung.cli.output import complain, print_json, print_table
from faltung.cli.results import protect
from faltung.feeds import describe
from faltung.formats import caffe, onnx
from faltung.graph.model import Graph
from faltung.graph.primitives import Shape
from faltung.graph.sliding import fully_convolutional
from faltung.network import load


def convert(
    model: Annotated[Path, typer.Argument(help="A Caffe prototxt or an ONNX file.")],
    output: Annotated[Path, typer.Argument(help="The ONNX file to write.")],
    weights: Weights = None,
    phase: Annotated[str | None, typer.Option(help="train or test.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fill the weights that are not given.")] = None,
    input_shape: Annotated[
        str | None, typer.Option(help="The size that dense layers are made for, as 1x3x227x227.")
    ] = None,
    sliding: Annotated[
        bool, typer.Option("--fully-convolutional", help="Turn dense layers into convolutions.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a Caffe network as ONNX, or make a classifier slide over larger images."""
    shape = None if input_shape is None else sizes(input_shape, "--input-shape")
    is_caffe = caffe.recognises(model, weights)
    if caffe.recognises(output):
        raise ValueError(f"{output} is not a name for an ONNX file: a caffemodel is --weights")
    if shape and not (is_caffe or sliding):
        raise ValueError("for an ONNX file, --input-shape needs --fully-convolutional")
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        declared = shape if is_caffe else None
        graph = load(model, weights=weights, phase=phase, seed=seed, input_shape=declared).graph
    for note in notes:
        complain(str(note.message))
    if is_caffe and graph.weights and weights is None and seed is None:
        raise ValueError("give the caffemodel with --weights, or --seed to apply the fillers")
    protect([model, weights or model], [output])
    if sliding:
        graph = fully_convolutional(graph, graph.default_shapes or _onnx_shapes(graph, shape))
    onnx.save(graph, output)

    inputs, outputs = ([*map(describe, ports)] for ports in (graph.inputs, graph.outputs))
    count = sum(math.prod(weight.shape) for weight in graph.weights.values())
    if as_json:
        print_json({"file": str(output), "inputs": inputs, "outputs": outputs, "weights": count})
        return
    print_table(
        [
            *(("input", port) for port in inputs),
            *(("output", port) for port in outputs),
            ("weights", f"{count:,}"),
            ("written to", str(output)),
        ]
    )


def _onnx_shapes(graph: Graph, first: Shape | None) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for port in graph.inputs:
        if first and not shapes:
            shapes[port.name] = first
        elif port.shape and all(isinstance(size, int) for size in port.shape[1:]):
            shapes[port.name] = tuple(n if isinstance(n, int) else 1 for n in port.shape)
        else:
            raise ValueError(f"the size of {describe(port)} is free: give --input-shape")
    return shapes
