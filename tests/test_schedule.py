"""Choosing a schedule and cutting it into work items. Nothing here compiles or runs a kernel."""

import dataclasses
import heapq
import itertools
import math

import numpy as np
import pytest
from real_layers import NETWORKS

from faltung.cpu import machine
from faltung.cpu.convolution import Convolution, describe_cpu
from faltung.cpu.jit.target import ISAS, cross
from faltung.notation import parse_workload
from faltung.regions import ceil_div
from faltung.schedule import Cpu, choose, cost
from faltung.schedule.choice import ERROR_BOUND, for_one_use
from faltung.schedule.partition import panel_ranges

FLOAT = np.dtype(np.float32)
LARGE = [
    "1x64x224x224,3x3,p1",
    "8x256x56x56,3x3,p1",
    "1x256x56x56,k128,1x1",
    "1x3x512x512,k64,7x7,s2,p3",
    "1x96x224x224,3x3,p1,g96",
    "4x96x130x130,3x3,p2,d2",
]
ODD = [
    "1x1x1x1,1x1",
    "1x512x7x7,3x3,p1",
    "3x38x17x5,k140,5x3,s2x1,p4:0,g2",
    "1x19x9x300,k57,3x3,s2,p1,g19",
    "70x8x3x3,3x3,p9,d7",
]


@pytest.fixture(params=ISAS)
def target(request, monkeypatch):
    """Each instruction set, with the same caches on every host."""
    caches = machine.caches()._replace(l1=32 << 10, l2=1 << 20)
    monkeypatch.setattr(machine, "caches", lambda: caches)
    describe_cpu.cache_clear()
    yield cross(request.param)
    describe_cpu.cache_clear()


def schedule_of(text, target, algorithm="auto"):
    return choose(parse_workload(text), FLOAT, describe_cpu(target), algorithm).schedule


def regions_of(text, target, threads, algorithm="auto"):
    return Convolution(parse_workload(text), FLOAT, target, algorithm).algorithm.regions(threads)


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_work_items_cover_the_output_once(target, threads):
    for text in LARGE + ODD:
        for algorithm in "auto", "direct", "im2col", *["winograd"] * (",1x1" not in text):
            regions = regions_of(text, target, threads, algorithm)
            for ranges, size in zip(regions, parse_workload(text).output_shape, strict=True):
                assert [i for span in ranges for i in range(*span)] == list(range(size)), text
                assert all(start < stop for start, stop in ranges), text


@pytest.mark.parametrize("threads", [2, 7, 64])
def test_large_layers_keep_two_thirds_of_the_threads_busy(target, threads):
    for text in LARGE:
        items = regions_of(text, target, threads).items
        rounds = -(-items // threads)
        assert 3 * items >= 2 * rounds * threads, f"{text} has {items} items"


def shares(algorithm, threads):
    """Each thread's modelled cycles, when the first that is free takes the next item."""
    load, tile, steps = algorithm.load, algorithm.schedule.tile, (1, *algorithm.period)
    costs = load.costs._replace(least_units=tile.rows - 1 if algorithm.schedule.depth else 0)
    each = load.units / math.prod(map(ceil_div, algorithm.workload.output_shape, steps))
    totals = [0] * threads
    for box in itertools.product(*algorithm.regions(threads)):
        *sizes, outputs = (stop - start for start, stop in box)
        units = each * math.prod(map(ceil_div, sizes, steps))
        cycles = costs.of(units, ceil_div(outputs, algorithm.panel_outputs))
        heapq.heapreplace(totals, totals[0] + cycles)
    return totals


@pytest.mark.parametrize("network", NETWORKS)
def test_real_networks_at_batch_one_split_well_for_64_threads(target, network):
    layers = [Convolution(parse_workload(t), FLOAT, target, "auto") for t in NETWORKS[network]]
    alone, together = ([shares(layer.algorithm, n) for layer in layers] for n in (1, 64))
    finish = sum(map(max, together))
    assert sum(map(sum, together)) >= 0.7 * 64 * finish
    # Small items repeat transforms and the reading of weights, so balance alone proves little.
    assert sum(map(sum, alone)) >= 32 * finish


def test_a_tiny_layer_wakes_no_workers(target):
    assert regions_of("1x8x4x4,3x3,p1", target, 64).items == 1


def test_no_panel_spans_two_groups():
    assert panel_ranges(2, 20, 16, 9) == [(0, 16), (16, 20), (20, 36), (36, 40)]
    assert panel_ranges(3, 20, 16, 2) == [(0, 36), (36, 60)]


def test_the_choice_follows_neither_history_nor_threads(target, monkeypatch):
    def choices(texts, threads):
        monkeypatch.setenv("FALTUNG_NUM_THREADS", threads)
        choose.cache_clear()
        return {text: schedule_of(text, target) for text in texts}

    assert choices(LARGE + ODD, "1") == choices((LARGE + ODD)[::-1], "64")


@pytest.mark.parametrize(
    "layer",
    [
        "64x{}x{},3x3,p1",
        "512x{}x{},3x3,p1",
        "96x{}x{},3x3,p1,g96",
        "64x{}x{},3x3,s2,p1",
        "64x{}x{},5x5,p2",
    ],
)
def test_a_layer_has_few_size_classes(target, layer):
    sizes = [*range(1, 30, 2), 56, 224, 1000]
    texts = (f"{n}x{layer.format(h, w)}" for n in (1, 8) for h in sizes for w in sizes)
    classes = {schedule_of(text, target) for text in texts}
    assert len(classes) <= 5
    if layer.endswith("3x3,p1"):
        names = [str(schedule).removesuffix(" skipping zeros") for schedule in classes]
        assert len(set(names)) == len(names)
        assert set(names) <= {"direct", *(f"winograd F({m},3)" for m in (2, 3, 4, 6))}


@pytest.mark.parametrize(
    ("text", "algorithm"),
    [
        ("1x128x112x112,3x3,p1", "winograd"),
        ("1x96x65x65,3x3,p2,d2", "winograd"),
        ("1x256x56x56,k64,1x1", "direct"),
        ("1x96x56x56,3x3,p1,g96", "depthwise"),
    ],
)
def test_common_layers_get_their_algorithm(target, text, algorithm):
    assert schedule_of(text, target).algorithm == algorithm


def test_only_a_tile_that_is_named_may_break_the_error_bound():
    """A very large first cache makes the sums in registers long, and so less accurate."""
    cpu = dataclasses.replace(describe_cpu(cross("avx2")), l1_bytes=1 << 20)
    workload = parse_workload("1x4096x96x96,k64,3x3,p1")
    for algorithm, within in ("auto", True), ("winograd", True), ("winograd6", False):
        schedule = choose(workload, FLOAT, cpu, algorithm).schedule
        assert (cost.relative_error(schedule, 4) <= ERROR_BOUND) == within


def test_winograd_refuses_what_it_cannot_serve(target):
    with pytest.raises(ValueError, match="save no products"):
        schedule_of("1x8x9x9,2x2,s2", target, "winograd")
    with pytest.raises(ValueError, match="too widely"):
        schedule_of("1x8x9000x9000,3x3,d4000", target, "winograd")


def test_weights_that_are_packed_on_every_call_get_a_smaller_tile_only_if_large():
    cpu, dtype = Cpu(64, 32, 48 << 10, 1 << 20), np.dtype(np.float32)
    tiles = {}
    for channels in 64, 512:
        workload = parse_workload(f"1x{channels}x28x28,3x3,p1")
        kept = choose(workload, dtype, cpu)
        once = for_one_use(kept, workload, dtype.itemsize, cpu)
        tiles[channels] = [choice.schedule.transforms[0].m for choice in (kept, once)]
    assert tiles[64][0] == tiles[64][1]
    assert tiles[512][0] > tiles[512][1]
