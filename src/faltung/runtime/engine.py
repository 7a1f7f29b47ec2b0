"""Runs a graph: a native call for each run of traced nodes, and NumPy for any node between them."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from faltung.cpu import machine, memory
from faltung.cpu.jit.target import host
from faltung.cpu.plan import Plan
from faltung.cpu.views import View, dense_strides
from faltung.graph import cold, fusion, passes, segments
from faltung.graph.constants import Array, Constant
from faltung.graph.model import Graph, Node
from faltung.graph.primitives import Supplied
from faltung.graph.trace import Call, Tensor
from faltung.runtime.calibration import decode
from faltung.runtime.lowering import Lowering, Options, Piece
from faltung.runtime.supplies import Supplies

# Plans are kept for this many input sizes, and for this many choices of inputs and outputs.
_KEPT_PLANS = 32
_KEPT_ROUTES = 16
PROFILE_RUNS = 5

# `segments.trace_segment`, or something that adds to its calls.
Tracer = Callable[..., segments.Segment]


class Timing(NamedTuple):
    """The time of some nodes that run as one. Those that are not `native` run in NumPy."""

    nodes: tuple[str, ...]
    operation: str
    algorithm: str
    shape: tuple[int, ...]
    flops: int
    seconds: float
    native: bool


def timing(units: Sequence[fusion.Unit], algorithm: str, seconds: float) -> Timing:
    """The time of some units that ran as one."""
    nodes = list(dict.fromkeys(node for unit in units for node in unit.nodes))
    return Timing(
        tuple(node.name for node in nodes),
        " + ".join(node.op for node in nodes) or "copy of the outputs",
        algorithm,
        units[-1].output.shape if units else (),
        sum(unit.flops for unit in units),
        float(seconds),
        native=True,
    )


class Runnable(Protocol):
    """What a back end makes of a segment's units. It borrows `arena_bytes` of host memory."""

    arena_bytes: int

    def run(self, arrays: Sequence[Array], arena: int, timings: list[Timing] | None, /) -> None:
        """Read the inputs and fill the outputs, which follow them. Time the steps if asked."""


# Takes the arguments of `Lowering`.
Backend = Callable[
    [Sequence[fusion.Unit], Mapping[Tensor, View], Sequence[tuple[Tensor, View]], Options], Runnable
]


class CpuProgram:
    """Units as one native call."""

    def __init__(
        self,
        units: Sequence[fusion.Unit],
        inputs: Mapping[Tensor, View],
        outputs: Sequence[tuple[Tensor, View]],
        options: Options,
    ) -> None:
        self._options = options
        lowering = Lowering(units, inputs, outputs, options)
        self._pieces, self.arena_bytes = lowering.pieces, lowering.arena_bytes
        self._plan = self._compile(self._pieces)

    def _compile(self, pieces: Iterable[Piece]) -> Plan:
        steps = [step for piece in pieces for step in piece.steps]
        return Plan(steps, self._options.threads, self._options.target)

    def run(self, arrays: Sequence[Array], arena: int, timings: list[Timing] | None) -> None:
        """See `Runnable`."""
        if timings is not None:
            timings += self._profile([arena, *map(memory.address, arrays)])
        elif self._pieces:
            self._plan.run(arena, *map(memory.address, arrays))

    def _profile(self, addresses: list[int]) -> list[Timing]:
        """Run piece by piece, and in order, so that each finds the caches as it usually does."""
        plans = [functools.partial(self._compile([p]).run, *addresses) for p in self._pieces]
        seconds = np.median([list(map(_seconds, plans)) for _ in range(PROFILE_RUNS)], axis=0)
        pieces = zip(self._pieces, seconds, strict=True)
        return [timing(piece.units, piece.algorithm, taken) for piece, taken in pieces]


class _Feed(NamedTuple):
    """What a plan depends on of a tensor: its layout, or its `values` if they decide a shape."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    values: bytes | None


class _Segment:
    """The plan from one position in the nodes up to the next that cannot be traced."""

    def __init__(
        self,
        graph: Graph,
        nodes: tuple[Node, ...],
        outputs: tuple[str, ...],
        options: Options,
        tracer: Tracer,
        backend: Backend,
        start: int,
        feeds: tuple[_Feed, ...],
    ) -> None:
        given = {
            feed.name: Tensor(feed.shape, feed.dtype)
            if feed.values is None
            else Tensor.of(Constant.of(np.frombuffer(feed.values, feed.dtype).reshape(feed.shape)))
            for feed in feeds
        }
        traced = tracer(graph, nodes, start, dict(given), outputs)
        self.stop, self.cold, self.is_last = traced.stop, traced.cold, traced.stop == len(nodes)
        names = {tensor: name for name, tensor in given.items()}
        calls = passes.prune(traced.calls, traced.live.values())
        self._supplies = Supplies(calls, names)
        for tensor in self._supplies.tensors:
            given[names[tensor]], size = tensor, tensor.dtype.itemsize
            strides = tuple([size * step for step in dense_strides(tensor.shape)])
            feeds += (_Feed(names[tensor], tensor.shape, tensor.dtype, strides, None),)
        calls = [call for call in calls if not isinstance(call.primitive, Supplied)]
        self._passed = {n: names[t] for n, t in traced.live.items() if t in names}
        left = {n: t for n, t in traced.live.items() if n not in self._passed}
        self._constants = {n: t.constant for n, t in left.items() if t.constant is not None}
        self._made = {n: t for n, t in left.items() if t.constant is None}

        results = list(self._made.values())
        calls = passes.simplify(calls, results)
        read = {tensor for call in calls for tensor in call.inputs}
        taken = [feed for feed in feeds if feed.values is None and given[feed.name] in read]
        self._taken = [feed.name for feed in taken]
        inputs = {
            given[name]: View(slot, shape, tuple([s // dtype.itemsize for s in strides]), dtype)
            for slot, (name, shape, dtype, strides, _) in enumerate(taken, 1)
        }
        places = [
            (tensor, View(slot, tensor.shape, dense_strides(tensor.shape), tensor.dtype))
            for slot, tensor in enumerate(results, 1 + len(taken))
        ]
        _check_memory(calls)
        self._program = backend(fusion.fuse(calls, results), inputs, places, options)
        self.arena_bytes = self._program.arena_bytes

    def run(
        self,
        values: Mapping[str, Array],
        arena: int,
        timings: list[Timing] | None,
        random: np.random.Generator | None = None,
    ) -> dict[str, Array]:
        """The tensors that are still needed afterwards."""
        values = self._supplies.added_to(values, random)
        results = {name: memory.empty(t.shape, t.dtype) for name, t in self._made.items()}
        arrays = [*[values[name] for name in self._taken], *results.values()]
        self._program.run(arrays, arena, timings)
        for name, source in self._passed.items():
            results[name] = values[source]
        for name, constant in self._constants.items():
            results[name] = constant.value
        return results

    def owns(self, name: str) -> bool:
        """Whether each run makes a new array for this tensor."""
        return name in self._made


def _check_memory(calls: Iterable[Call]) -> None:
    """Refuse at once a tensor that would only run the system out of memory later."""
    limit = machine.memory_bytes()
    for call in calls:
        if (size := math.prod(call.output.shape) * call.output.dtype.itemsize) > limit:
            raise MemoryError(
                f"{call.node}: a tensor of shape {call.output.shape} takes {size / 1e9:,.0f} GB, "
                f"and this machine has {limit / 1e9:,.0f}"
            )


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


class _Route:
    """The nodes between some given tensors and some outputs, with their recent plans."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        tracer: Tracer,
        backend: Backend,
        given: tuple[str, ...],
        outputs: tuple[str, ...],
    ) -> None:
        weights = {name: value for name, value in graph.weights.items() if name not in given}
        self.graph = graph = dataclasses.replace(graph, weights=weights)
        nodes = segments.dequantizing_late(segments.needed(graph, outputs, given))
        self.parameters = segments.parameters(nodes, weights)
        # These caches take no lock, which a fork could leave held.
        plan = functools.partial(_Segment, graph, nodes, outputs, options, tracer, backend)
        self.segments: defaultdict[int, Callable[[int, tuple[_Feed, ...]], _Segment]] = defaultdict(
            lambda: functools.lru_cache(_KEPT_PLANS)(plan)
        )

    def describe(self, name: str, array: Any) -> _Feed:
        if type(array) is not np.ndarray:  # A sequence or the like, which only NumPy nodes read.
            return _Feed(name, (), np.dtype(object), (), None)
        if name in self.parameters and not array.dtype.hasobject:
            return _Feed(name, array.shape, array.dtype, (), array.tobytes())
        return _Feed(name, array.shape, array.dtype, array.strides, None)


class Engine:
    """Runs one graph, for any inputs and outputs and from any number of threads."""

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        algorithm: str = "auto",
        tracer: Tracer = segments.trace_segment,
        backend: Backend = CpuProgram,
    ) -> None:
        options = Options(host(), machine.thread_count(threads), algorithm, decode(graph))
        self.threads = options.threads
        self._route = functools.lru_cache(_KEPT_ROUTES)(
            functools.partial(_Route, graph, options, tracer, backend)
        )
        self._arenas: list[tuple[Array, int]] = []

    def run(
        self,
        feeds: Mapping[str, Array],
        outputs: tuple[str, ...],
        random: np.random.Generator | None = None,
    ) -> list[Array]:
        """New C-contiguous arrays of the named tensors. A feed may stand in for any tensor.

        Dropout masks are drawn from `random`, by default a fresh generator.
        """
        return self._run(feeds, outputs, None, random)

    def profile(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> list[Timing]:
        """The median times of a few runs, in order."""
        timings: list[Timing] = []
        self._run(feeds, outputs, None)
        self._run(feeds, outputs, timings)
        return timings

    def _run(
        self,
        feeds: Mapping[str, Array],
        outputs: tuple[str, ...],
        timings: list[Timing] | None,
        random: np.random.Generator | None = None,
    ) -> list[Array]:
        route, position = self._route(tuple(feeds), outputs), 0
        values = {name: _computable(array) for name, array in feeds.items()}
        try:
            arena, address = self._arenas.pop()
        except IndexError:
            arena, address = np.empty(0, np.uint8), 0
        try:
            while True:
                described = tuple(map(route.describe, values, values.values()))
                segment = route.segments[position](position, described)
                if segment.arena_bytes > arena.nbytes:
                    arena = memory.pages(segment.arena_bytes)
                    address = memory.address(arena)
                values, position = segment.run(values, address, timings, random), segment.stop
                if segment.cold is not None:
                    values |= _run_cold(route.graph, segment.cold, values, timings)
                elif segment.is_last:
                    break
        finally:
            self._arenas.append((arena, memory.address(arena) if arena.size else 0))
        if len(outputs) == 1 and segment.owns(outputs[0]):
            return [values[outputs[0]]]
        return [
            values[name] if segment.owns(name) and name not in outputs[:i] else _copy(values[name])
            for i, name in enumerate(outputs)
        ]


def _copy(value: Any) -> Any:
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value


def _computable(value: Any) -> Any:
    """An array that kernels can read, with float16 as float32. Sequences are left as they are."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype == np.float16:
        return np.asarray(value, np.float32)
    return value if type(value) is np.ndarray and value.flags.aligned else np.array(value)


def _run_cold(
    graph: Graph, node: Node, values: Mapping[str, Array], timings: list[Timing] | None
) -> dict[str, Array]:
    names = filter(None, node.inputs)
    arrays = {n: values[n] if n in values else _computable(graph.weights[n].value) for n in names}
    start = time.perf_counter()
    results = cold.evaluate(node, arrays)
    if timings is not None:
        seconds, shape = time.perf_counter() - start, getattr(results[0], "shape", ())
        timings.append(Timing((node.name,), node.op, "NumPy", shape, 0, seconds, native=False))
    return {n: _computable(result) for n, result in zip(node.outputs, results, strict=False) if n}
