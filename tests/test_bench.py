import os
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from faltung.bench import contest
from faltung.bench.engines import PEERS, Engine, Faltung, installed_peers
from faltung.bench.layer import Layer
from faltung.bench.model import Options, Runner
from faltung.bench.race import Entrant, Result, _conclude, race
from faltung.bench.suites import SUITES
from faltung.bench.worker import Worker, WorkerError
from faltung.notation import format_workload, parse_workload
from faltung.workload import Axis, Workload

CHAINED = parse_workload("1x16x24x24,3x3,p1")
AWKWARD = parse_workload("2x16x37x32,k24,3x5,s2x1,p0:1x2,d1x2,g2")
OPTIONS = Options(threads=1)

axes = st.builds(
    Axis,
    size=st.integers(30, 300),
    kernel=st.integers(1, 7),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 3),
    before=st.integers(-2, 3),
    after=st.integers(-2, 3),
)


def test_notation_gives_each_field_its_meaning():
    assert parse_workload("2x64x56x40,k128,3x5,s2x1,p0:1x2,d1x3,g4") == Workload(
        2, 64, 128, 4, Axis(56, 3, 2, 1, 0, 1), Axis(40, 5, 1, 3, 2, 2)
    )
    assert format_workload(parse_workload("1x8x9x9, p1, 3x3, s1, g1")) == "1x8x9x9,k8,3x3,p1"


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), axes, axes)
def test_notation_round_trips(batch, inputs, outputs, groups, height, width):
    workload = Workload(batch, inputs * groups, outputs * groups, groups, height, width)
    assert parse_workload(format_workload(workload)) == workload


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "NxCxHxW"),
        ("8x9x9,3x3", "NxCxHxW"),
        ("1x8x9x9", "kernel size"),
        ("1x8x9x9,3x3,q1", "'q1'"),
        ("1x8x9x9,3x3,s1x2x3", "'s1x2x3'"),
        ("1x8x9x9,3x3,s1,s2", "stride twice"),
        ("1x8x9x9,3x3,g3", "groups"),
        ("1x8x2x2,3x3", "kernel spans"),
    ],
)
def test_bad_notation_says_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        parse_workload(text)


def test_suites_hold_the_distinct_layers_of_their_networks():
    # ResNet-50 has 23 distinct convolutions, of which 4 are 3x3 with stride 1.
    assert len(SUITES["resnet50-layers"]) == 19
    assert len(SUITES["mobilenetv2-layers"]) == 30
    assert parse_workload("1x1024x14x14,k2048,1x1,s2") in SUITES["resnet50-layers"]
    assert parse_workload("1x576x14x14,3x3,s2,p1,g576") in SUITES["mobilenetv2-layers"]


@pytest.mark.parametrize("workload", [CHAINED, AWKWARD], ids=format_workload)
def test_a_frame_is_the_timed_graph_with_fewer_copies(workload):
    full, frame = Layer.framed(workload)
    operators = []
    for layer in (full, frame):
        model = layer.to_onnx()
        onnx.checker.check_model(model, full_check=True)
        operators.append(sorted(node.op_type for node in model.graph.node))
        weights = [tensor.raw_data for tensor in model.graph.initializer]
        assert len(set(weights)) == len(weights)
    assert operators[0] == sorted(operators[1] + ["Conv"] * (full.copies - frame.copies))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("prepared", [True, False])
def test_faltung_runs_the_same_chain_as_the_peers(layout, prepared):
    chain = Layer(CHAINED, copies=3)
    (expected,) = ReferenceEvaluator(chain.to_onnx()).run(None, {"x": chain.input()})
    (y,) = chain.to_faltung(replace(OPTIONS, layout=layout, prepared=prepared)).run()
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def run_race(workloads, entrants):
    tasks = [contest.layer_task(workload) for workload in workloads]
    return race(tasks, entrants, rounds=1, time_limit=120, advance=lambda: None)


@pytest.mark.parametrize("name", PEERS)
def test_each_peer_computes_the_layer_in_float32(name):
    if name not in installed_peers():
        pytest.skip(f"{name} is not installed")
    for row in run_race([CHAINED, AWKWARD], [Entrant(name, PEERS[name], OPTIONS)]):
        # Only a right answer is timed.
        assert len(row[name].rounds) == 1, row[name].failure
    # No engine has Winograd for the last layer, and 16-bit floats would give 1e-3.
    assert row[name].error < 1e-5


class Unreliable(Engine):
    """Right on 16 output channels, wrong on 24, and dead on 8."""

    def prepare(self, model):
        channels = model.workload.out_channels
        if channels == 8:
            os._exit(3)
        runner = model.to_faltung(self.options)
        return Runner(lambda: [runner.run()[0] * (1.01 if channels == 24 else 1)])


def test_a_failing_peer_loses_only_the_layers_that_it_fails_on():
    workloads = [CHAINED, replace(CHAINED, out_channels=8), replace(CHAINED, out_channels=24)]
    entrants = [Entrant("ours", Faltung, OPTIONS), Entrant("peer", Unreliable, OPTIONS)]
    right, dead, wrong = run_race(workloads, entrants)
    assert len(right["peer"].rounds) == 1
    assert dead["peer"].failure == "crashed with exit code 3"
    assert wrong["peer"].failure == "wrong answer: error 1.0e-02 is above 5e-03"
    assert wrong["peer"].seconds is None
    assert not wrong["peer"].rounds
    assert all(row["ours"].error <= 3e-5 for row in (right, dead, wrong))


def test_a_worker_survives_errors_and_is_replaced_after_a_hang():
    with Worker(time_limit=120) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerError, match="invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first
        worker.time_limit = 0.1
        with pytest.raises(WorkerError, match="no answer"):
            worker.call(time.sleep, 1000)
        worker.time_limit = 120
        assert worker.call(os.getpid) != first


def test_a_time_is_the_best_round_less_the_frame_for_one_copy():
    result = Result(rounds=[(12.0, 2.0), (10.0, 3.0)])
    _conclude(result, copies=4)
    assert result.seconds == 2.0


def test_ratios_take_the_best_rival_that_has_a_time():
    times = {"Faltung": 2, "PyTorch": 8, "ORT": 6, "OpenVINO": None, "MNN": None, "ncnn": None}
    results = {name: Result(seconds) for name, seconds in times.items()}
    assert [ratio.of(results) for ratio in contest.against_peers(OPTIONS, PEERS).ratios] == [
        3,
        None,
    ]
    assert contest.geometric_mean([2, None, 8]) == pytest.approx(4)
    assert contest.geometric_mean([None]) is None
