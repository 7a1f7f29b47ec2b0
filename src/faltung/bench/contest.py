"""Who races whom, and the ratios that sum up the results."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from faltung.bench.engines import PEERS, Autograd, Faltung, Mnn, Ncnn, PyTorch
from faltung.bench.gradients import Gradient
from faltung.bench.layer import Layer
from faltung.bench.model import Options
from faltung.bench.race import Entrant, Result, Task
from faltung.notation import format_workload
from faltung.workload import Workload


@dataclass(frozen=True)
class Ratio:
    """How many times as fast one entrant is as the best of some others."""

    name: str
    subject: str
    rivals: tuple[str, ...]

    def of(self, results: Mapping[str, Result]) -> float | None:
        """The ratio on one task, or None if either side has no time."""
        own = results[self.subject].seconds
        others = [seconds for name in self.rivals if (seconds := results[name].seconds)]
        return min(others) / own if own and others else None


@dataclass(frozen=True)
class Contest:
    """Entrants, of which the first is described in detail, and the ratios between them."""

    entrants: tuple[Entrant, ...]
    ratios: tuple[Ratio, ...]


def against_peers(options: Options, peers: Collection[str]) -> Contest:
    """A prepared layer against the direct engines, and against those that have Winograd."""
    ours = Entrant(Faltung.title, Faltung, options)
    others = [Entrant(peer.title, peer, options) for name, peer in PEERS.items() if name in peers]
    direct = tuple(other.name for other in others if other.engine not in (Mnn, Ncnn))
    winograd = tuple(other.name for other in others if other.engine in (Mnn, Ncnn))
    ratios = [
        Ratio(f"over {' '.join(rivals)}", ours.name, rivals)
        for rivals in (direct, winograd)
        if rivals
    ]
    return Contest((ours, *others), tuple(ratios))


def between_layouts(options: Options) -> Contest:
    """A prepared layer with NCHW input and output against the same with NHWC."""
    nhwc = Entrant("NHWC", Faltung, replace(options, layout="NHWC"))
    nchw = Entrant("NCHW", Faltung, replace(options, layout="NCHW"))
    return Contest((nhwc, nchw), (Ratio("NHWC over NCHW", nhwc.name, (nchw.name,)),))


def between_threads(options: Options, threads: int) -> Contest:
    """Some threads against one."""
    many = Entrant(f"{threads} threads", Faltung, replace(options, threads=threads))
    one = Entrant("1 thread", Faltung, replace(options, threads=1))
    return Contest((many, one), (Ratio(f"over {one.name}", many.name, (one.name,)),))


def one_shot(options: Options, peers: Collection[str]) -> Contest:
    """`conv2d`, which packs the weights in every call, against PyTorch's, in both layouts."""
    entrants: list[Entrant] = []
    ratios = []
    for layout in ("NHWC", "NCHW"):
        unprepared = replace(options, layout=layout, prepared=False)
        ours, theirs = (Entrant(f"{e.title} {layout}", e, unprepared) for e in (Faltung, PyTorch))
        entrants.append(ours)
        if "torch" in peers:
            entrants.append(theirs)
            ratios.append(Ratio(f"over {theirs.name}", ours.name, (theirs.name,)))
    return Contest(tuple(entrants), tuple(ratios))


def against_autograd(
    options: Options, peers: Collection[str], layouts: Collection[str] = ("NHWC", "NCHW")
) -> Contest:
    """Faltung in each of the `layouts` against PyTorch in whichever suits it better."""
    formats = replace(options, layout="NHWC"), replace(options, layout="NCHW")
    ours, theirs = (
        [Entrant(f"{engine.title} {each.layout}", engine, each) for each in formats]
        for engine in (Faltung, Autograd)
    )
    ours = [entrant for entrant in ours if entrant.options.layout in layouts]
    if "torch" not in peers:
        return Contest(tuple(ours), ())
    rivals = tuple(entrant.name for entrant in theirs)
    ratios = (Ratio(f"{e.options.layout} over {Autograd.title}", e.name, rivals) for e in ours)
    return Contest((*ours, *theirs), tuple(ratios))


def layer_task(workload: Workload, relu: bool = False) -> Task:
    """The task of one forward convolution."""
    name = _task_name(workload)
    full, frame = Layer.framed(workload, relu)
    checked = Layer(workload, relu=relu)
    return Task(name, workload.flops, checked, full, frame, full.copies - frame.copies)


def gradient_task(workload: Workload, *, of_weights: bool) -> Task:
    """The task of one gradient of a layer."""
    gradient = Gradient(workload, of_weights)
    return Task(_task_name(workload), workload.flops, gradient, gradient)


def _task_name(workload: Workload) -> str:
    """The notation of a layer that every engine can be timed on."""
    name = format_workload(workload)
    if not workload.batch:
        raise ValueError(f"{name}: an empty batch leaves nothing to time")
    if any(min(axis.before, axis.after) < 0 for axis in (workload.height, workload.width)):
        raise ValueError(f"{name}: the padding cannot be negative")
    return name


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are present, or None if there are none."""
    present = [value for value in values if value is not None]
    return statistics.geometric_mean(present) if present else None
