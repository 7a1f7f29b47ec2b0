"""One-channel image filters, which OpenCV can run too."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from faltung.bench import contest
from faltung.bench.engines import Engine
from faltung.bench.layer import Layer
from faltung.bench.model import Options, Runner
from faltung.bench.race import Entrant
from faltung.notation import format_workload
from faltung.workload import Axis, Workload


class OpenCv(Engine[Layer]):
    """`filter2D`, which is a cross-correlation too."""

    title = "OpenCV"
    packages = ("opencv-python",)

    def prepare(self, model: Layer) -> Runner:
        import cv2

        cv2.setNumThreads(self.options.threads)
        image = model.input()[0, 0]
        same = partial(cv2.filter2D, ddepth=-1, borderType=cv2.BORDER_CONSTANT)
        steps = [partial(same, kernel=w[0, 0], delta=float(b[0])) for w, b in model._parameters()]
        return Runner(lambda: [model._apply(steps, image)[None, None]])


def check_filter(workload: Workload) -> None:
    """Raise ValueError unless `filter2D` computes this layer."""
    axes = (Axis(a.size, a.kernel).same(lower=True) for a in (workload.height, workload.width))
    if workload != Workload(1, 1, 1, 1, *axes):
        name = format_workload(workload)
        raise ValueError(f"{name} is not a filter that keeps its size, such as 1x1x512x512,5x5,p2")


def against_opencv(options: Options, peers: Collection[str]) -> contest.Contest:
    """The usual peers, and OpenCV if there are any and it is installed."""
    usual = contest.against_peers(options, peers)
    if not (peers and OpenCv.version()):
        return usual
    ratio = contest.Ratio(f"over {OpenCv.title}", usual.entrants[0].name, (OpenCv.title,))
    entrants = *usual.entrants, Entrant(OpenCv.title, OpenCv, options)
    return replace(usual, entrants=entrants, ratios=(*usual.ratios, ratio))
