"""`quantize`: from a float network and samples to a QDQ network and its report."""

from __future__ import annotations

import dataclasses
import numbers
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from faltung import terminal
from faltung.conv.options import one_of
from faltung.feeds import suggestion
from faltung.graph.model import Graph
from faltung.network import Network
from faltung.quantization import winograd as calibrated
from faltung.quantization.calibration import Statistics
from faltung.quantization.errors import Distances, isolated
from faltung.quantization.layers import Layer, find_layers
from faltung.quantization.placement import Placement, place
from faltung.quantization.preparation import prepare
from faltung.quantization.report import LayerReport, Report
from faltung.quantization.rewriting import rewrite
from faltung.quantization.samples import Samples

PERCENTILE = 99.999
METHODS = "minmax", "percentile"
WINOGRAD = "exact", "calibrated"
# Errors are measured on at most this many runs, by when they have settled.
_REPORT_RUNS = 32

KeepFloat = str | Iterable[str] | int | float


class QuantizedNetwork(Network):
    """A network that `quantize` made. The `report` is not saved with it."""

    def __init__(self, graph: Graph, report: Report, **options: Any) -> None:
        super().__init__(graph, **options)
        self.report = report


def quantize(
    net: Network,
    samples: Iterable[Any],
    *,
    method: str = "minmax",
    percentile: float = PERCENTILE,
    winograd: str = "exact",
    keep_float: KeepFloat = (),
    quantize_outputs: bool = False,
    progress: bool = True,
) -> QuantizedNetwork:
    """A new network with uint8 activations and int8 weights, which saves as a standard QDQ file.

    Args:
        net: A float32 network, which is left as it is.
        samples: Typical inputs, read once: arrays, with or without a batch axis, or for several
            inputs tuples or dicts of them.
        method: Whether a tensor's range is its extremes ("minmax") or cut at a "percentile".
        percentile: The share of values that each end of a range keeps, for that method.
        winograd: "calibrated" allows lossy 8-bit Winograd, up to twice the error of "exact".
        keep_float: Layers to leave in float32: their names; or an int, for so many with the
            largest own error; or a float, for those whose own error is above it.
        quantize_outputs: Also round the tensors that only lead to the outputs.
        progress: Show bars if standard error is a terminal.

    Raises:
        ValueError: The samples are empty or not finite, or there is no layer to quantize.
    """
    if not isinstance(net, Network):
        raise TypeError(f"net must be a Network, as from faltung.load, not {type(net).__name__}")
    one_of(method, "method", METHODS)
    one_of(winograd, "winograd", WINOGRAD)
    if winograd == "calibrated" and net.options["algorithm"] != "auto":
        raise ValueError(
            'calibrated Winograd needs a network that was loaded with algorithm="auto"'
        )
    if not isinstance(percentile, numbers.Real) or not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, not {percentile!r}")
    graph = prepare(net.graph)
    if not (layers := find_layers(graph)):
        raise ValueError("the network has no convolution or dense layer with float32 weights")
    for name, layer in layers.items():
        if not all(np.isfinite(a).all() for a in (layer.weights, layer.bias) if a is not None):
            raise ValueError(f"the weights of layer {name!r} are not finite")
    keep = _checked(keep_float, layers)

    def bars(description: str, total: int) -> Any:
        return terminal.progress(description, total, shown=progress)

    with tempfile.TemporaryFile() as file:
        job = _Job(graph, Samples(graph, samples, file), net.options, bars, quantize_outputs)
        job.calibrate(percentile if method == "percentile" else None)
        own = job.own_errors()
        if isinstance(keep, int):
            keep = set(sorted(own, key=lambda name: -own[name])[:keep])
        elif isinstance(keep, float):
            keep = {name for name, error in own.items() if error > keep}
        return job.finish(own, keep, lossy=winograd == "calibrated")


def _checked(keep: KeepFloat, layers: Mapping[str, Layer]) -> set[str] | int | float:
    if isinstance(keep, bool) or not isinstance(keep, Iterable | numbers.Real):
        raise TypeError(f"keep_float must be names, a count or an error, not {keep!r}")
    if not isinstance(keep, Iterable):
        if not keep >= 0:
            raise ValueError(f"keep_float must be at least 0, not {keep}")
        return int(keep) if isinstance(keep, numbers.Integral) else float(keep)
    names = [keep] if isinstance(keep, str) else list(keep)
    for name in names:
        if name not in layers:
            raise ValueError(f"there is no layer named {name!r} to keep{suggestion(name, layers)}")
    return set(names)


class _Job:
    """The steps of one call, with what they share."""

    def __init__(
        self,
        graph: Graph,
        samples: Samples,
        options: Mapping[str, Any],
        progress: terminal.Progress,
        quantize_outputs: bool,
    ) -> None:
        self._graph, self._samples, self._progress = graph, samples, progress
        self._options, self._quantize_outputs = {**options, "device": "cpu"}, quantize_outputs
        self._layers, self._float = find_layers(graph), self._network(graph)
        self._everything = self._place(set())
        self._results = {n: self._everything.outputs(x.node)[0] for n, x in self._layers.items()}
        self._outputs = [p.name for p in graph.outputs if p.dtype and p.dtype.kind == "f"]
        # Without a float output, such as after ArgMax, the last layer stands in.
        self._outputs = self._outputs or list(self._results.values())[-1:]
        self._runs = samples.spread(_REPORT_RUNS)
        tensors = {*self._everything.groups, *self._results.values()}
        self._statistics = Statistics(self._float, samples, tensors)

    def _network(self, graph: Graph) -> Network:
        return Network(graph, **self._options)

    def _place(self, keep: set[str]) -> Placement:
        return place(self._graph, keep, quantize_outputs=self._quantize_outputs)

    def calibrate(self, percentile: float | None) -> None:
        with self._progress("Calibrating", len(self._samples) * (2 if percentile else 1)) as step:
            self._statistics.measure(self._layers, step)
            if percentile:
                self._statistics.clip(percentile, step)

    def own_errors(self) -> dict[str, float]:
        statistics, placement = self._statistics, self._everything
        grids = statistics.grids(placement.groups)
        graph, feeds = isolated(self._graph, placement, grids, statistics.means)
        net, distances = self._network(graph), Distances(self._results.values())
        names = sorted(
            {*self._results.values(), *(x.node.inputs[0] for x in self._layers.values())}
        )
        with self._progress("Measuring each layer", len(self._runs)) as advance:
            for index in self._runs:
                right = self._float.run(self._samples[index], names)
                distances.add(net.run(feeds(right)), right)
                advance()
        return {name: distances[result] for name, result in self._results.items()}

    def _compare(self, graph: Graph, names: list[str], runs: Iterable[int]) -> Distances:
        net, distances = self._network(graph), Distances(names)
        for feeds in map(self._samples.__getitem__, runs):
            distances.add(net.run(feeds, names), self._float.run(feeds, names))
        return distances

    def _distance(self, graph: Graph, runs: Iterable[int]) -> float:
        return self._compare(graph, self._outputs, runs).overall(self._outputs)

    def finish(self, own: Mapping[str, float], keep: set[str], *, lossy: bool) -> QuantizedNetwork:
        statistics, placement = self._statistics, self._place(keep)
        grids = statistics.grids(placement.groups)
        graph = exact = rewrite(self._graph, placement, grids, statistics.means)
        choice = {}
        if lossy:
            net = self._network(exact)
            choice = calibrated.choose_tiles(
                net, self._samples, self._runs, self._distance, self._progress
            )
            graph = calibrated.with_calibrations(exact, choice)
        names = sorted({*self._results.values(), *self._outputs})
        distances = self._compare(graph, names, self._runs)
        rows = [
            LayerReport(
                name,
                layer.node.op,
                name not in keep,
                own[name],
                distances[self._results[name]],
                choice[name].tile if name in choice else None,
            )
            for name, layer in self._layers.items()
        ]
        error = distances.overall(self._outputs)
        report = Report(tuple(rows), error, self._distance(exact, self._runs) if choice else error)
        if lossy:
            report = self._timed(report, exact, graph)
        return QuantizedNetwork(graph, report, **self._options)

    def _timed(self, report: Report, exact: Graph, graph: Graph) -> Report:
        before, after = (self._network(g).profile(self._samples[0]) for g in (exact, graph))
        layers = tuple(
            dataclasses.replace(
                row,
                exact_seconds=sum(step.seconds for step in before if row.name in step.nodes),
                seconds=sum(step.seconds for step in after if row.name in step.nodes),
            )
            for row in report
        )
        return Report(layers, report.error, report.exact_error, before.seconds, after.seconds)
