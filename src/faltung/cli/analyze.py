"""`faltung analyze`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated

import typer

from faltung.analysis import Analysis, TensorInfo, input_size_for
from faltung.analysis.chain import EXAMPLE, parse_chain
from faltung.analysis.report import flops
from faltung.analysis.sizes import SIDES
from faltung.analysis.tracking import both
from faltung.analysis.walk import declared_shape
from faltung.cli import analyze_page
from faltung.cli.options import Algorithm, JsonFlag, sizes
from faltung.cli.output import Report, print_json, print_table
from faltung.cli.results import protect
from faltung.conv.options import one_of
from faltung.files import write_whole
from faltung.formats import caffe, onnx
from faltung.graph.gradients import backward_calls
from faltung.graph.model import Graph
from faltung.graph.primitives import Shape
from faltung.schedule import ALGORITHMS

_CHAIN_SHAPE = 1, 3, 224, 224


def analyze(
    model: Annotated[Path | None, typer.Argument(help="An ONNX or prototxt file.")] = None,
    layers: Annotated[
        str | None, typer.Option(help=f'In place of a model, a chain such as "{EXAMPLE}".')
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]NxCxHxW", help="An input's shape; by default as declared."),
    ] = None,
    output_size: Annotated[
        str | None, typer.Option(metavar="HxW", help="Find the input size that gives this one.")
    ] = None,
    tensor: Annotated[
        str | None, typer.Option(metavar="NAME", help="For --output-size; by default the output.")
    ] = None,
    phase: Annotated[str | None, typer.Option(help="Of a prototxt: train or test.")] = None,
    backward: Annotated[bool, typer.Option("--backward", help="List the backward pass.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write a page with the graph drawn.")] = None,
    algorithm: Algorithm = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Show each tensor's shape, cost and receptive field. Nothing is compiled or run."""
    if (model is None) == (layers is None):
        raise ValueError("give either a model or --layers")
    if tensor and not output_size:
        raise ValueError("--tensor needs --output-size")
    given = {
        name: sizes(text, "--shape") for name, _, text in (s.rpartition("=") for s in shape or ())
    }
    graph = _graph(model, layers, phase, given)
    if "" in given and graph.inputs:
        given[graph.inputs[0].name] = given.pop("")
    elif layers and not given:
        given = {graph.inputs[0].name: _CHAIN_SHAPE}
    report: Report = {}
    if output_size:
        wanted, name = sizes(output_size, "--output-size", 2), tensor or graph.outputs[0].name
        needs = input_size_for(graph, (wanted[0], wanted[-1]), name)
        report = {"input_size_for": {"tensor": name, "output": (wanted * 2)[:2], "input": needs}}
    # With no shape to analyse, the size that was found is the whole answer.
    if report and not given and any(declared_shape(graph, p) is None for p in graph.inputs):
        if html or backward:
            raise ValueError("--html and --backward need a --shape for this model")
        print_json(report) if as_json else typer.echo("\n".join(_notes(report)))
        return

    analysis = Analysis(graph, given, one_of(algorithm, "algorithm", ALGORITHMS))
    report |= {"flops": analysis.flops, "parameters": analysis.parameters}
    report["tensors"] = [_tensor(info) for info in analysis.values()]
    if analysis.misfits and analysis.image_axes:
        report["nearest_sizes"] = dict(zip(SIDES, analysis.nearest_sizes(), strict=True))
    if backward:
        report["backward"] = _backward(graph, analysis)
    tables: list[analyze_page.Table] = [(_HEADINGS, [_row(info) for info in analysis.values()], 4)]
    if backward:
        tables.append((_BACKWARD, [_backward_row(step) for step in report["backward"]], 3))
    if html:
        protect([model] if model else [], [html])
        title = typer.format_filename(model.name) if model else str(layers)
        with write_whole(html) as file:
            page = analyze_page.page(title, analysis, _notes(report), tables)
            file.write(page.encode("utf-8", "replace"))
    if as_json:
        print_json(report)
        return
    for headings, rows, text_columns in () if html else tables:
        print_table(rows, headings, text_columns=text_columns)
        typer.echo()
    typer.echo("\n".join(_notes(report)))


def _graph(
    model: Path | None, layers: str | None, phase: str | None, shapes: dict[str, Shape]
) -> Graph:
    """The graph, even if some of its nodes could not be run."""
    if model and caffe.recognises(model):
        if "" in shapes and len(shapes) > 1:
            raise ValueError("with several of --shape, each needs its NAME=")
        phase = phase and one_of(phase, "--phase", ("train", "test"))
        return caffe.load(model, phase=phase, input_shape=shapes.get("", shapes or None))
    if phase:
        raise ValueError("--phase is for prototxt files")
    if model:
        return onnx.load(model)
    if len(shape := next(iter(shapes.values()), _CHAIN_SHAPE)) != 4:
        raise ValueError("--layers takes a --shape of NxCxHxW")
    return parse_chain(layers or "", shape[1])


def _tensor(info: TensorInfo) -> Report:
    plain = "name", "operator", "layer", "inputs", "shape", "flops", "parameters", "bytes"
    report = {key: getattr(info, key) for key in (*plain, "traffic", "intensity", "algorithm")}
    field = info.receptive_field
    return report | {
        "dtype": None if info.dtype is None else str(info.dtype),
        "receptive_field": field
        and {
            "size": field.size,
            "stride": [s if isinstance(s, int) else float(s) for s in field.stride],
            "padding": field.padding,
            "whole": field.whole,
        },
        "misfit": info.misfit and info.misfit._asdict(),
    }


def _shape(shape: Shape | None) -> str:
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


_HEADINGS = (
    *("tensor", "operator", "algorithm", "edge", "shape", "FLOPs", "weights", "bytes"),
    *("FLOP/B", "field/stride/pad"),
)
_BACKWARD = "backward of", "operator", "steps", "shape", "FLOPs"


def _row(info: TensorInfo) -> list[str]:
    return [
        *(info.name, info.operator, info.algorithm or "", str(info.misfit or "")),
        _shape(info.shape),
        *(analyze_page.count(n) if n else "" for n in (info.flops, info.parameters, info.bytes)),
        f"{info.intensity:.1f}" if info.flops else "",
        str(info.receptive_field or "unknown"),
    ]


def _backward(graph: Graph, analysis: Analysis) -> list[Report]:
    """The calls that each node adds, in the order in which they run."""
    calls = backward_calls(graph, analysis.input_shapes).calls
    steps = []
    for node, group in itertools.groupby(calls, lambda call: call.node):
        some = list(group)
        kinds = [getattr(c.primitive, "function", type(c.primitive).__name__) for c in some]
        listed = [
            {"primitive": k, "shape": c.output.shape} for k, c in zip(kinds, some, strict=True)
        ]
        steps.append(
            {"layer": node.name, "operator": node.op, "calls": listed, "flops": flops(some)}
        )
    return steps


def _backward_row(step: Report) -> list[str]:
    kinds = ", ".join(dict.fromkeys(call["primitive"] for call in step["calls"]))
    cost = analyze_page.count(step["flops"]) if step["flops"] else ""
    return [step["layer"], step["operator"], kinds, _shape(step["calls"][-1]["shape"]), cost]


def _notes(report: Report) -> list[str]:
    notes = []
    if "flops" in report:
        totals = map(analyze_page.count, (report["flops"], report["parameters"]))
        notes.append("In all: {} FLOPs and {} weights.".format(*totals))
        if unknown := sum(tensor["shape"] is None for tensor in report["tensors"]):
            notes.append(f"That leaves out the tensors of unknown shape: {unknown}.")
    if "backward" in report:
        total = analyze_page.count(sum(step["flops"] for step in report["backward"]))
        notes.append(f"The backward pass: {total} FLOPs.")
    for side, nearest in report.get("nearest_sizes", {}).items():
        found = " or ".join(map(str, dict.fromkeys(filter(None, nearest)))) or "none nearby"
        notes.append(f"Input {side} at which no layer discards or pads implicitly: {found}.")
    if needs := report.get("input_size_for"):
        notes.append(
            f"An output of {both(needs['output'])} at {needs['tensor']!r} needs an input of "
            f"{both(needs['input'])}."
        )
    return notes
