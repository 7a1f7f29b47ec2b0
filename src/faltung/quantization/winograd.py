"""Choose calibrated Winograd's tile for each layer, within a bound on the network's error."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from faltung.cpu.convolution.calibrated import Calibration, input_ranges, widest
from faltung.graph.model import Graph, Node
from faltung.graph.operators import OPERATORS
from faltung.graph.primitives import Conv
from faltung.graph.trace import Tensor, Trace
from faltung.network import Network
from faltung.quantization.samples import Samples
from faltung.runtime.calibration import KEY, TILES, encode
from faltung.schedule import UnservedError
from faltung.terminal import Progress
from faltung.workload import Workload

# The promise is twice the exact path's error. The rest is left for inputs beyond the samples.
ALLOWED_GROWTH = 1.8
# With fewer channels, the transforms cost more than the products that they save.
_FEWEST_CHANNELS = 16
# Few, because each layer and tile is tried in a whole network.
_RANKING_RUNS = 4

Choice = dict[str, Calibration]


def with_calibrations(graph: Graph, choice: Mapping[str, Calibration]) -> Graph:
    """The graph with metadata that asks for these calibrations."""
    added = {KEY: encode(graph, choice)} if choice else {}
    return dataclasses.replace(graph, metadata={**graph.metadata, **added})


def _candidates(graph: Graph) -> dict[Node, tuple[Node, Node]]:
    """The convolutions that could gain, each with the nodes that dequantize x and w."""
    sources = {node.outputs[0]: node for node in graph.nodes if node.op == "DequantizeLinear"}
    found = {}
    for node in graph.nodes:
        if node.op == "Conv" and all(name in sources for name in node.inputs[:2]):
            x, w = (sources[name] for name in node.inputs[:2])
            _, channels, *kernel = graph.weights[w.inputs[0]].shape
            dense = set(node.attributes.get("strides", ())) <= {1}
            if dense and len(kernel) == 2 and min(kernel) > 1 and channels >= _FEWEST_CHANNELS:
                found[node] = x, w
    return found


def _workload(node: Node, *shapes: tuple[int, ...]) -> Workload:
    trace = Trace()
    trace.node = node
    OPERATORS["Conv"].expand(trace, node, [Tensor(shape, np.dtype(np.float32)) for shape in shapes])
    return next(call.primitive.workload for call in trace.calls if isinstance(call.primitive, Conv))


def _calibrate(
    net: Network, samples: Samples, runs: Sequence[int], progress: Progress
) -> dict[tuple[str, int], tuple[Calibration, float]]:
    """By layer and tile: the calibration, and the operations that it saves over direct."""
    candidates, weights = _candidates(net.graph), net.graph.weights
    names = list({x.inputs[0]: None for x, _ in candidates.values()})
    offers: dict[tuple[str, int], tuple[Calibration, float]] = {}
    with progress("Calibrating Winograd", len(runs)) as advance:
        for index in runs:
            tensors = net.run(samples[index], names)
            for node, (x, w) in candidates.items():
                image, zero_point = tensors[x.inputs[0]], np.uint8(weights[x.inputs[2]].value)
                workload = _workload(node, image.shape, weights[w.inputs[0]].shape)
                for tile in TILES:
                    try:
                        ranges = input_ranges(workload, np.moveaxis(image, 1, 3), zero_point, tile)
                    except UnservedError:
                        continue
                    if (key := (node.name, tile)) in offers:
                        ranges = widest([ranges, offers[key][0].ranges])
                    saved = workload.flops * (1 - ((tile + 2) / (3 * tile)) ** 2)
                    offers[key] = Calibration(tile, ranges, zero_point), saved
            advance()
    return offers


def choose_tiles(
    net: Network,
    samples: Samples,
    runs: Sequence[int],
    distance: Callable[[Graph, Sequence[int]], float],
    progress: Progress,
) -> Choice:
    """Calibrations for the exact quantized `net`, whose joint error was measured to be in bounds.

    `distance` gives a graph's error on some of the samples' `runs`.
    """
    # Ranges look better on the runs that they came from, so every other run is held back.
    fitted, held = runs[::2], runs[1::2] or runs
    graph, offers = net.graph, _calibrate(net, samples, fitted, progress)
    few = held[:: -(-len(held) // _RANKING_RUNS)]
    base, price = distance(graph, few) ** 2, {}
    with progress("Trying tiles", len(offers)) as advance:
        for (name, tile), (calibration, saved) in offers.items():
            alone = distance(with_calibrations(graph, {name: calibration}), few)
            # Independent errors add in squares.
            price[name, tile] = max(alone**2 - base, 0), saved
            advance()

    def error_for_gain(key: tuple[str, int]) -> tuple[float, int]:
        """A larger tile is a step from the smaller, or a jump past it if that is cheaper."""
        (error, saved), smaller = price[key], price.get((key[0], key[1] // 2), (0, 0))
        return max((error - smaller[0]) / (saved - smaller[1]), error / saved), key[1]

    order = sorted(offers, key=error_for_gain)

    def first(count: int) -> Choice:
        return {key[0]: offers[key][0] for key in sorted(order[:count])}

    limits = [(part, ALLOWED_GROWTH * distance(graph, part)) for part in (held, fitted)]
    good, bad = 0, len(order) + 1
    with progress("Choosing tiles", len(order).bit_length()) as advance:
        while bad - good > 1:
            middle = (good + bad) // 2
            trial = with_calibrations(graph, first(middle))
            within = all(distance(trial, part) <= limit for part, limit in limits)
            good, bad = (middle, bad) if within else (good, middle)
            advance()
    return first(good)
