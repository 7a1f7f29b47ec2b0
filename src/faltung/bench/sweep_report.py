"""What a sweep's figures come to, by family and as a plot. A layer counts once for each row."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from faltung.bench.shapes import FAMILIES
from faltung.files import write_whole

Report = dict[str, Any]
PLOT_FORMATS = "png", "svg"


class Match(NamedTuple):
    """Faltung's time on a layer beside that of the best peer."""

    layer: Report
    ours: float
    peer: str
    theirs: float

    @property
    def ratio(self) -> float:
        """How many times as fast Faltung is."""
        return self.theirs / self.ours


def matches(layers: Sequence[Report], kind: str) -> list[Match]:
    """The layers that both sides have a time for on a kind of input, the worst first."""
    found = []
    for layer in layers:
        peers = {name: r["seconds"] for name, r in layer["peers"].items() if "seconds" in r}
        if peers and (ours := layer["faltung"][kind].get("seconds")):
            best = min(peers, key=peers.__getitem__)
            found.append(Match(layer, ours, best, peers[best]))
    return sorted(found, key=lambda match: match.ratio)


def _by_family(layers: Sequence[Report], kind: str) -> dict[str, list[Match]]:
    rows = [match for match in matches(layers, kind) for _ in match.layer["names"]]
    groups = {name: [m for m in rows if m.layer["family"] == name] for name in FAMILIES}
    return {name: group for name, group in {**groups, "all": rows}.items() if group}


def summary(layers: Sequence[Report], kind: str) -> dict[str, Report]:
    """The speed-ups of each family, and of "all"."""
    return {
        name: {
            "count": len(group),
            "geometric_mean": statistics.geometric_mean(match.ratio for match in group),
            "total_time": sum(m.theirs for m in group) / sum(m.ours for m in group),
            "worst": group[0].ratio,
        }
        for name, group in _by_family(layers, kind).items()
    }


def plot(report: Report, path: Path) -> None:
    """Draw each layer's speed-up as a dot in its family's row, and the family's mean as a bar."""
    from matplotlib.figure import Figure

    layers, kinds = report["layers"], report["inputs"]
    names = list(dict.fromkeys(name for kind in kinds for name in _by_family(layers, kind)))
    if not names:
        raise ValueError("there is nothing to plot: no layer has a time for Faltung and a peer")
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for index, kind in enumerate(kinds):
        means, shift = summary(layers, kind), 0.36 * (index - (len(kinds) - 1) / 2)
        groups = _by_family(layers, kind)
        rows = {name: names.index(name) + shift for name in groups}
        dots = dict.fromkeys((m.ratio, rows[name]) for name in groups for m in groups[name])
        axes.plot(*zip(*dots, strict=True), ".", alpha=0.45, label=f"{kind} input")
        axes.plot([means[n]["geometric_mean"] for n in rows], [*rows.values()], "k|", ms=10, mew=2)
    limits = axes.get_xlim()
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    ticks = [t for t in (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20) if limits[0] <= t <= limits[1]]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("speed-up over the best peer on each layer; bars are geometric means")
    setup = report["setup"]
    title = f"{report['work']}: {setup['cpu']}, threads: {setup['threads']}"
    axes.set_title(title, fontsize=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with write_whole(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
