"""What a float network's tensors look like on the samples, and the scales that follow from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from faltung.graph.constants import Array
from faltung.network import Network
from faltung.quantization.layers import Layer
from faltung.quantization.samples import Samples

# A percentile is found to within 1/32 of a step of the full range.
_BINS = 8192
# Products of two scales stay far above float32's smallest normal number.
SMALLEST_SCALE = 1e-15


class Grid(NamedTuple):
    """A uint8 `q` stands for `(q - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.uint8

    @staticmethod
    def covering(low: float, high: float) -> Grid:
        """The finest grid that holds this range, with zero on it exactly for padding's sake."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max((high - low) / 255, SMALLEST_SCALE) if high > low else 1 / 255
        return Grid(np.float32(scale), np.uint8(round(-low / scale)))


class Statistics:
    """The range of each tensor, and the mean of each channel that goes into each layer."""

    def __init__(self, net: Network, samples: Samples, tensors: Collection[str]) -> None:
        self._net, self._samples = net, samples
        made = [name for node in net.graph.nodes for name in node.outputs]
        # In order, so that an error names the first tensor that is wrong.
        self._names = [n for n in (*(p.name for p in net.inputs), *made) if n in tensors]
        self.ranges = dict.fromkeys(self._names, (0.0, 0.0))
        self.means: dict[str, Array] = {}

    def _runs(self, advance: Callable[[], None]) -> Iterator[dict[str, Array]]:
        for index in range(len(self._samples)):
            yield self._net.run(self._samples[index], self._names)
            advance()

    def measure(self, layers: Mapping[str, Layer], advance: Callable[[], None]) -> None:
        """Find the extremes and the means."""
        counts: defaultdict[str, int] = defaultdict(int)
        for tensors in self._runs(advance):
            for name, x in tensors.items():
                low, high = self.ranges[name]
                low, high = float(x.min(initial=low)), float(x.max(initial=high))
                if not np.isfinite(high - low):
                    raise ValueError(f"tensor {name!r} is not finite on the calibration samples")
                self.ranges[name] = low, high
            for name, layer in layers.items():
                x = tensors[layer.node.inputs[0]]
                channels = x.ndim - 1 if layer.node.op == "MatMul" else 1
                total = x.sum(tuple(a for a in range(x.ndim) if a != channels), np.float64)
                self.means[name] = self.means.get(name, 0) + total
                counts[name] += x.size // len(total)
        self.means = {name: total / max(counts[name], 1) for name, total in self.means.items()}

    def clip(self, percentile: float, advance: Callable[[], None]) -> None:
        """Narrow each end of each range to this percentile of the values, by a histogram."""
        counts = {name: np.zeros(_BINS, np.int64) for name in self._names}
        for tensors in self._runs(advance):
            for name, x in tensors.items():
                low, high = self.ranges[name]
                if high - low > SMALLEST_SCALE:
                    bins = ((x.ravel() - low) * (_BINS / (high - low))).astype(np.intp)
                    counts[name] += np.bincount(bins.clip(0, _BINS - 1), minlength=_BINS)
        for name, histogram in counts.items():
            (low, high), spare = self.ranges[name], histogram.sum() * (1 - percentile / 100)
            below, above = (np.sum(h.cumsum() <= spare) for h in (histogram, histogram[::-1]))
            step = (high - low) / _BINS
            # Of a tensor that is nearly all zeros, the percentiles would leave nothing.
            if below + above < _BINS - 2:
                self.ranges[name] = float(low + below * step), float(high - above * step)

    def grids(self, groups: Mapping[str, str]) -> dict[str, Grid]:
        """For each group of tensors, the grid that covers all of them."""
        ends: defaultdict[str, list[float]] = defaultdict(list)
        for name, group in groups.items():
            ends[group] += self.ranges[name]
        return {group: Grid.covering(min(found), max(found)) for group, found in ends.items()}
