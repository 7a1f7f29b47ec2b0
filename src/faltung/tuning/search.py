"""`tune`: shares a time budget among layers, and records the quickest schedule of each."""

from __future__ import annotations

import copy
import math
import numbers
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faltung import terminal
from faltung.conv import Conv2d, one_shot
from faltung.conv.arrays import Array
from faltung.conv.geometry import shape_argument
from faltung.cpu import machine, memory
from faltung.cpu.convolution import Convolution
from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.convolution.choosing import book, noting_keys
from faltung.cpu.jit.target import host
from faltung.feeds import suggestion
from faltung.network import Network
from faltung.notation import format_workload
from faltung.schedule import Schedule, choose
from faltung.schedule.nearby import tunable
from faltung.schedule.tuned import Key, Winner
from faltung.tuning.trials import Trials

InputShape = Sequence[int] | Mapping[str, Sequence[int]] | None

# A smaller gain could be noise, and would cost the kernels and packed weights that layers share.
_LEAST_GAIN = 1.03
# A layer that is begun may take this long, which is enough to compile a few kernels.
_LEAST_SECONDS = 1.5
_SEARCH_SHARE = 0.8
_FINALISTS, _FINAL_ROUNDS = 3, 12
# Weights that are this many times the last cache are as cold as any.
_COLD_CACHES, _MOST_COLD_BYTES = 2, 256 << 20


class TunedLayer(NamedTuple):
    """The outcome for a workload that a model runs `uses` times."""

    layer: str
    uses: int
    tried: int
    default: str
    default_seconds: float
    winner: str
    seconds: float


@dataclass(frozen=True)
class Tuning:
    """The layers that were tuned, the notation of those that were `skipped`, and the file."""

    layers: tuple[TunedLayer, ...]
    skipped: tuple[str, ...]
    path: Path

    def __str__(self) -> str:
        rows = [
            [
                *(row.layer, row.default, row.winner, str(row.uses), str(row.tried)),
                *(f"{seconds * 1e3:.3f}" for seconds in (row.default_seconds, row.seconds)),
                f"{row.default_seconds / row.seconds:.2f}x",
            ]
            for row in self.layers
        ]
        headings = (
            "layer",
            "default",
            "winner",
            "uses",
            "tried",
            "default\nms",
            "winner\nms",
            "gain",
        )
        count = f"Tuned {len(rows)} of {len(rows) + len(self.skipped)} distinct float convolutions"
        if not rows:
            return f"{count}."
        return f"{terminal.table_text(rows, headings, 3)}\n{count}. The records are in {self.path}"


def tune(
    model: Network | Conv2d,
    input_shape: InputShape = None,
    seconds: float = 60,
    *,
    progress: bool = True,
) -> Tuning:
    """Time the schedules of a model's float convolutions, and use the quickest from now on.

    Args:
        model: A network or a layer whose `algorithm` is "auto". It is timed with its own threads.
        input_shape: Of a layer's input, in its layout. For a network, that of its first input or
            shapes by name; the default is what it declares.
        seconds: The budget, compiling included. The costliest layers come first. A model's first
            call and a trial that has begun are not cut short.
        progress: Shows a bar if standard error is a terminal.

    Raises:
        OSError: The records cannot be written.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be positive and finite, not {seconds}")
    deadline, target = time.perf_counter() + float(seconds), host()
    uses, threads = _layers(model, input_shape)
    records, cpu = book(target), describe_cpu(target)
    records.save({})  # A folder that cannot be written should not cost the whole budget.
    costs = {
        key: count * min(choose(*key[:2], cpu, "auto", key.rectified).estimates.values())
        for key, count in uses.items()
    }
    cold = _cold_memory(uses) if isinstance(model, Network) else None
    tuned, skipped = [], []
    try:
        with terminal.progress("Tuning", len(costs), shown=progress) as advance:
            for key in sorted(costs, key=costs.__getitem__, reverse=True):
                left, name = deadline - time.perf_counter(), format_workload(key.workload)
                share = left * costs[key] / (sum(costs.values()) or 1)
                del costs[key]
                outcome = None
                if left > 0:
                    allowed = min(max(share, _LEAST_SECONDS), left)
                    outcome = _contest(key, threads, cold, allowed)
                if outcome:
                    default, tried, winner = outcome
                    records.save({key: winner})
                    before = _label(default), winner.default_seconds
                    after = _label(winner.schedule), winner.seconds
                    tuned.append(TunedLayer(name, uses[key], tried, *before, *after))
                else:
                    skipped.append(name)
                advance()
    finally:  # What was recorded before an interruption counts too.
        one_shot.forget_plans()
        model._forget_plans()
    return Tuning(tuple(tuned), tuple(skipped), records.path)


def _layers(model: Network | Conv2d, input_shape: InputShape) -> tuple[Counter[Key], int]:
    """The keys that a new plan of the model looks up, and its thread count."""
    if isinstance(model, Conv2d):
        options = model.__getstate__()[0]._asdict()
    elif isinstance(model, Network):
        options = model.options
    else:
        raise TypeError(f"tune takes a Network or a Conv2d, not a {type(model).__name__}")
    for name, needed in ("algorithm", "auto"), ("device", "cpu"):
        if options[name] != needed:
            raise ValueError(f"only {name}={needed!r} can be tuned, not {options[name]!r}")
    with noting_keys() as keys:
        if isinstance(model, Conv2d):
            copy.copy(model).explain(shape_argument(input_shape, "input_shape"))
        else:
            Network(model.graph, **options).run(_feeds(model, input_shape))
    return Counter(k for k in keys if k.workload.batch), machine.thread_count(options["threads"])


def _feeds(net: Network, input_shape: InputShape) -> dict[str, Array]:
    ports = {port.name: port for port in net.inputs}
    if not isinstance(input_shape, Mapping):
        input_shape = {} if input_shape is None else dict.fromkeys([*ports][:1], input_shape)
    for name in input_shape.keys() - ports:
        raise ValueError(f"there is no input named {name!r}{suggestion(name, ports)}")
    feeds = {}
    for name, port in ports.items():
        fixed = port.shape is not None and all(isinstance(size, int) for size in port.shape)
        if name not in input_shape and not fixed:
            raise ValueError(f"the input {name!r} has no fixed shape, so one must be given")
        shape = shape_argument(input_shape.get(name, port.shape), "input_shape")
        feeds[name] = np.zeros(shape, port.dtype)
    return feeds


def _cold_memory(uses: Counter[Key]) -> Array:
    """As many bytes as a pass through a network reads of weights."""
    sizes = (
        count * Convolution(key.workload, key.dtype, host(), "auto", key.rectified).packed_bytes
        for key, count in uses.items()
    )
    return memory.pages(min(sum(sizes), _COLD_CACHES * machine.caches().l3, _MOST_COLD_BYTES))


def _contest(
    key: Key, threads: int, cold: Array | None, seconds: float
) -> tuple[Schedule, int, Winner] | None:
    """The default, the number of schedules tried, and the winner, if there was time for any."""
    start = time.perf_counter()
    families = tunable(key.workload, key.dtype, describe_cpu(host()), key.rectified)
    default, recorded = next(iter(families)), book(host()).find(key)
    trials = Trials(key, threads, cold)

    def order() -> Iterator[Schedule]:
        yield from filter(None, (default, recorded, *families))
        for schedule in sorted(families, key=lambda s: trials.seconds.get(s, math.inf))[:2]:
            yield from families[schedule]

    tried, longest = set(), 0.0
    for schedule in order():
        began = time.perf_counter()
        if began + longest > start + _SEARCH_SHARE * seconds:
            break
        if schedule not in tried:
            tried.add(schedule)
            trials.add(schedule)
            trials.time([schedule] * 2)
            trials.keep([default, *trials.quickest(_FINALISTS)])
            longest = max(longest, time.perf_counter() - began)
    if len(tried) < 2 or default not in trials.seconds:
        return None

    # The finalists take turns, so that a slow spell of the machine does not decide.
    finalists = dict.fromkeys([default, *trials.quickest(_FINALISTS)])
    for _ in range(_FINAL_ROUNDS):
        if time.perf_counter() > start + seconds:
            break
        trials.time(finalists)
    times, (best,) = trials.seconds, trials.quickest(1)
    if times[best] * _LEAST_GAIN > times[default]:
        best = default
    return default, len(tried), Winner(best, times[best], times[default])


def _label(schedule: Schedule) -> str:
    depth = f", depth {schedule.depth}" * bool(schedule.depth)
    return f"{schedule}, {schedule.tile.rows}x{schedule.tile.vectors}{depth}"
