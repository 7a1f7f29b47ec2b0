"""The gradients of a network: checks a request, and keeps its plans while the weights change."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from faltung.conv.arrays import Array, TensorLike
from faltung.feeds import Request, Slot, convert
from faltung.graph.gradients import (
    LOSS,
    Backward,
    differentiable,
    gradient_name,
    losses_of,
    seed_name,
)
from faltung.graph.model import Graph
from faltung.runtime.engine import Engine

# Each request has an arena of its own, as large as all that its backward pass reads.
_KEPT_REQUESTS = 8

Names = tuple[str, ...]


class Gradients(dict[str, Array]):
    """Gradients by tensor name. `loss` is None if the caller supplied the output gradients."""

    loss: float | None = None


class _Planned:
    """The engine of one request, and the `weights` that it is fed with on every run."""

    def __init__(
        self,
        graph: Graph,
        make_engine: Callable[..., Engine],
        fed: Names,
        wrt: Names | None,
        targets: Names,
        rebound: Names,
    ) -> None:
        self.wrt = differentiable(graph, fed) if wrt is None else wrt
        wanted = *(targets or losses_of(graph)), *self.wrt
        request = Request(graph, fed, wanted)
        self.slots: list[tuple[str, Slot]] = request.slots
        self.floats = np.promote_types(request.floats or np.float32, np.float32)
        self.backward = Backward(graph, fed, self.wrt, targets)
        names = dict.fromkeys((*self.backward.wrt, *rebound))
        self.weights = [name for name in names if name in graph.weights and name not in fed]
        self.engine = make_engine(self.backward.graph, tracer=self.backward.trace)


class Differentiator:
    """Computes gradients for a graph and its later versions, which differ only in their weights.

    A weight that is differentiated, or has been rebound, is an input of the plans. Only the others
    are folded and packed ahead, so a training loop never plans again.
    """

    def __init__(self, graph: Graph, threads: int | None, algorithm: str) -> None:
        self._weights = graph.weights
        make_engine = functools.partial(Engine, threads=threads, algorithm=algorithm)
        self._plan = functools.lru_cache(_KEPT_REQUESTS)(
            functools.partial(_Planned, graph, make_engine)
        )

    def __call__(
        self,
        graph: Graph,
        feeds: Mapping[str, TensorLike],
        output_grads: Mapping[str, TensorLike] | None,
        wrt: Iterable[str] | str | None,
        seed: int | np.random.Generator | None,
    ) -> Gradients:
        """As `Network.gradients`, with the weights of this `graph`."""
        for label, arrays in ("feeds", feeds), ("output_grads", output_grads):
            if not isinstance(arrays, Mapping) and (arrays is not None or label == "feeds"):
                raise TypeError(
                    f"{label} must map names to arrays, not be a {type(arrays).__name__}"
                )
        if output_grads is not None and not output_grads:
            raise ValueError("output_grads is empty: leave it out to start from the loss")
        names = (
            None if wrt is None else tuple(dict.fromkeys([wrt] if isinstance(wrt, str) else wrt))
        )
        plan = functools.partial(self._plan, tuple(feeds), names, tuple(output_grads or ()))
        planned = plan(())
        changed = {name for name, now in graph.weights.items() if now is not self._weights[name]}
        if rebound := changed.difference(planned.weights, feeds):
            planned = plan(tuple(sorted(rebound)))

        values: dict[str, Any] = dict(feeds)
        for name, slot in planned.slots:
            values[name] = slot(values[name])
        values |= {name: graph.weights[name].value for name in planned.weights}
        for name, dy in (output_grads or {}).items():
            values[seed_name(name)] = convert(dy, planned.floats, f"output_grads[{name!r}]")
        outputs, random = planned.backward.outputs, np.random.default_rng(seed)
        results = dict(zip(outputs, planned.engine.run(values, outputs, random), strict=True))

        gradients = Gradients()
        for name in planned.wrt:
            if (gradient := results.get(gradient_name(name))) is None:
                like = values[name] if name in values else graph.weights[name]
                if like.dtype.kind != "f":
                    raise TypeError(
                        f"tensor {name!r} has the type {like.dtype}, and so no gradient"
                    )
                gradient = np.zeros(like.shape, np.promote_types(like.dtype, np.float32))
            gradients[name] = gradient
        if LOSS in results:
            gradients.loss = float(results[LOSS])
        return gradients
