import json
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from faltung import reference
from faltung.bench import choices, sweep, sweep_report
from faltung.bench.filters import OpenCv
from faltung.bench.layer import Layer
from faltung.bench.model import Options
from faltung.bench.pooled import PooledGradient, PooledInt8Layer, PooledLayer
from faltung.bench.shapes import family, read_shapes
from faltung.bench.suites import SUITES
from faltung.bench.worker import WorkerError
from faltung.cli import main
from faltung.notation import format_workload, parse_workload
from faltung.tuning import sampling

HEADER = (
    "source,name,n,c,h,w,k,r,s,stride_h,stride_w,"
    "pad_top,pad_left,pad_bottom,pad_right,dil_h,dil_w,groups\n"
)
SMALL = "a,small,1,32,48,48,64,1,1,1,1,0,0,0,0,1,1,1\n"
AWKWARD = parse_workload("2x16x11x9,k24,3x2,s2x1,p0:1x2,d1x2,g2")
OPTIONS = Options(threads=1)


@pytest.fixture
def shapes(tmp_path):
    (path := tmp_path / "shapes.csv").write_text(HEADER + SMALL * 2)
    return path


def test_rows_are_merged_cut_and_selected(shapes):
    large = "b,large,64,64,56,56,64,3,3,1,1,1,1,1,1,1,1,1\n"
    odd = "b,odd,2,16,11,9,24,3,2,2,1,0,2,1,2,1,2,2\n"
    huge = "b,huge,8,512,99,99,512,3,3,1,1,0,0,0,0,1,1,1\n"
    shapes.write_text(HEADER + SMALL + large + SMALL + odd + huge)
    found = read_shapes(shapes)
    assert [(s.rows, s.workload.batch) for s in found] == [
        ((0, 2), 1),
        ((1,), 6),
        ((3,), 2),
        ((4,), 1),
    ]
    assert found[2].workload == AWKWARD
    assert [s.names for s in read_shapes(shapes, every=2, match="b ")] == [
        ("b large",),
        ("b huge",),
    ]
    assert [s.names for s in read_shapes(shapes, match="grouped")] == [("b odd",)]


def test_the_shared_file_has_601_layers():
    path = Path(__file__).parents[2] / "shared/data/shapes/conv_shapes.csv"
    if not path.exists():
        pytest.skip("needs the file of shapes")
    assert sum(len(shape.rows) for shape in read_shapes(path)) == 601


@pytest.mark.parametrize(
    ("suite", "names"),
    {
        "large-kernels": {"5x5 and larger"},
        "dilated": {"dilated"},
        "asymmetric": {"1xN and Nx1"},
        "grouped": {"grouped"},
        "small-maps": {"3x3 small map, batch 1", "3x3 small map, batch 16+"},
        "strided": {"3x3 stride 2"},
        "mobilenetv2-layers": {"first layers", "depthwise", "1x1"},
    }.items(),
)
def test_suites_hold_their_families(suite, names):
    assert set(map(family, SUITES[suite])) == names


def test_samples_agree_with_the_reference():
    random = np.random.default_rng(0)
    sizes = AWKWARD.input_shape, AWKWARD.weight_shape, AWKWARD.output_shape, 24
    x, w, dy, bias = map(random.standard_normal, sizes)
    for right, sample in (
        (reference.conv2d(AWKWARD, x, w, bias), sampling.forward(AWKWARD, x, w, bias)),
        (reference.conv_transpose2d(AWKWARD, dy, w), sampling.input_gradient(AWKWARD, dy, w)),
        (reference.conv2d_grad_weight(AWKWARD, x, dy), sampling.weight_gradient(AWKWARD, x, dy)),
    ):
        assert sampling.error(right, sample) < 1e-14
        assert sampling.error(right * 1.01, sample) > 1e-3
        right.flat[5] = np.nan
        assert np.isnan(sampling.error(right, sample))


@pytest.mark.parametrize(
    "work",
    [
        PooledLayer(AWKWARD, relu=True),
        PooledInt8Layer(AWKWARD),
        PooledGradient(AWKWARD, of_weights=False, relu=True),
        PooledGradient(AWKWARD, of_weights=True),
    ],
)
def test_each_kind_of_work_tells_right_from_wrong(work):
    (y,) = work.to_faltung(OPTIONS).run()
    assert work.error(y) <= work.tolerance < work.error(np.roll(y, 1, axis=1))


def test_the_peers_int8_graph_is_the_quantized_float_one():
    model, layer = PooledInt8Layer(AWKWARD).to_onnx(), PooledLayer(AWKWARD)
    model.opset_import[0].version = 19  # The first whose quantizers have reference operators.
    (y,) = ReferenceEvaluator(model).run(None, layer.inputs())
    np.testing.assert_allclose(y, layer.expected()[0].clip(-4, 4), atol=0.1)


def test_opencv_computes_the_same_filter():
    pytest.importorskip("cv2")
    layer = Layer(parse_workload("1x1x20x30,5x5,p2"))
    np.testing.assert_allclose(OpenCv(OPTIONS).prepare(layer).run(), layer.expected(), atol=1e-5)


def test_a_summary_counts_a_layer_once_a_row_against_its_best_peer():
    def layer(rows, ours, *peers):
        results = [{"seconds": s} if s else {"failure": "hung"} for s in (ours, *peers)]
        sides = {"faltung": {"dense": results[0]}, "peers": dict(enumerate(results[1:]))}
        return {"names": [""] * rows, "family": "1x1", **sides}

    layers = [layer(2, 1, 9, 4, None), layer(1, 4, 2, 3), layer(1, None, 1), layer(1, 1, None)]
    assert sweep_report.summary(layers, "dense")["1x1"] == pytest.approx(
        {"count": 3, "geometric_mean": 2, "total_time": 10 / 6, "worst": 0.5}
    )


def test_a_lost_worker_costs_one_figure(shapes, monkeypatch):
    def call(_, function, entrant, job, *rest):
        if function is sweep._overhead:
            return 0.5
        if function is sweep._prepare:
            return {}
        if job.timed.relu:
            raise WorkerError("crashed")
        return 3 * job.copies, 0

    monkeypatch.setattr(sweep.Worker, "call", call)
    with sweep.Sweep(
        "forward", ["relu", "dense"], sweep.entrants("forward", OPTIONS, []), 9
    ) as run:
        ((layer,),) = run.run(read_shapes(shapes), 1, lambda: None)
    assert layer["faltung"] == {"relu": {"failure": "crashed"}, "dense": {"seconds": 2.5}}


def test_a_sweep_is_saved_and_drawn_again(shapes, capsys):
    saved, plot = shapes.with_name("sweep.json"), shapes.with_name("sweep.svg")
    options = "--peers", "onnxruntime", "--rounds", "1", "--output", str(saved), "--json"
    assert main(["bench", "sweep", str(shapes), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads(saved.read_text())
    (layer,) = report["layers"]
    assert (layer["names"], list(layer["faltung"])) == (["a small"] * 2, ["dense", "relu"])
    layer["peers"]["ORT"] = {"seconds": 2 * layer["faltung"]["dense"]["seconds"]}
    saved.write_text(json.dumps(report))
    assert main(["bench", "sweep", str(saved), "--plot", str(plot)]) == 0
    assert "2.00x" in capsys.readouterr().out
    assert "relu input" in plot.read_text()


def test_choices_lists_each_candidate_and_both_halves(shapes, capsys):
    assert main(["bench", "choices", str(shapes), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (layer,) = report["layers"]
    assert layer["layer"] == format_workload(read_shapes(shapes)[0].workload)
    times = [candidate["seconds"] for candidate in layer["candidates"]]
    assert len(times) > 1
    assert layer["behind"] == times[0] / min(times) - 1
    halves = choices.summary([{"rows": [0, 1], "behind": 0.5}, {"rows": [2], "behind": 0}])
    assert [list(half.values()) for half in halves.values()] == [[2, 0.25, 0.5], [1, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("a,b\n1,2\n", "sweep CSV", "no column"),
        (HEADER + SMALL[:20], "sweep CSV", "line 2"),
        (HEADER + SMALL, "sweep CSV --match none", "no layer"),
        (HEADER + SMALL, "sweep CSV --work back", "--work"),
        (HEADER + SMALL, "sweep CSV --plot a.gif", "--plot"),
        (HEADER + SMALL, "choices CSV --work int8", "--work"),
        ("[1]", "sweep JSON", "results of a sweep"),
        ("", "sweep", "one file"),
        ("", "3x3 --every 2", "sweep"),
        ("", "vgg16 --relu", "--relu"),
        ("", "filters 3x3", "not a filter"),
        ("", "scaling --threads 1", "two threads"),
    ],
    ids=range(12),
)
def test_a_mistake_is_one_line(tmp_path, capsys, text, words, message):
    files = {kind: tmp_path / f"file.{kind}" for kind in ("CSV", "JSON")}
    for path in files.values():
        path.write_text(text)
    assert main(["bench", *(str(files.get(word, word)) for word in words.split())]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
