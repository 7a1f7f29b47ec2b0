import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import faltung as fl
from faltung import reference
from faltung.bench.layer import FrameGraph, random_parameters
from faltung.cli import main
from faltung.conv import one_shot
from faltung.cpu.convolution import Convolution, choosing
from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.jit.target import host
from faltung.notation import format_workload, parse_workload
from faltung.schedule import Cpu, Schedule, tuned
from faltung.schedule.nearby import tunable
from faltung.schedule.records import Tile, Transform
from faltung.schedule.tuned import Book, Key, TuningWarning, Winner
from faltung.tuning import search, trials

FLOAT = np.dtype(np.float32)
AVX2 = Cpu(32, 16, 32 << 10, 512 << 10)
KEY = Key(parse_workload("1x64x56x56,3x3,p1"), FLOAT)
OTHER = Key(parse_workload("1x64x56x56,k256,1x1"), FLOAT, True)
WINOGRAD = Schedule("winograd", Tile(6, 2), 64, (Transform(4, 3), Transform(4, 3)))
POINTWISE = parse_workload("1x16x9x9,k16,1x1")
# Users have files like this one. It must stay readable as long as FORMAT is 1.
FORMAT_1 = """{"format": 1, "records": [
{"cpu": "Some CPU", "isa": "avx2", "dtype": "float32", "workload": "1x64x56x56,k64,3x3,p1",
 "input": "dense", "schedule": {"algorithm": "winograd", "tile": {"rows": 6, "vectors": 2},
 "depth": 64, "transforms": [{"m": 4, "r": 3}, {"m": 4, "r": 3}]},
 "seconds": 0.0004, "default_seconds": 0.0005}
]}"""
(RECORD,) = json.loads(FORMAT_1)["records"]


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """A folder of records for one test, beside the shared kernel cache."""
    monkeypatch.setattr(tuned, "folder", lambda: tmp_path)
    yield tmp_path
    one_shot.forget_plans()


@pytest.fixture
def im2col_wins(monkeypatch):
    """A clock under which only the default's sibling is quick, and no neighbours to compile."""

    def fake(self, schedules):
        for schedule in set(schedules) & self.seconds.keys():
            self.seconds[schedule] = 1e-9 if schedule.algorithm == "im2col" else 1e-6

    monkeypatch.setattr(trials.Trials, "time", fake)
    monkeypatch.setattr(search, "tunable", lambda *key: {s: [] for s in tunable(*key)})


def open_book(folder, text=None):
    if text is not None:
        (folder / "some-cpu-avx2.v1.json").write_text(text)
    return Book(folder, "Some CPU", "avx2", AVX2)


def default_winner(key):
    return Winner(next(iter(tunable(key.workload, key.dtype, AVX2, key.rectified))), 1, 1)


def pointwise_layer():
    w, bias = random_parameters(POINTWISE, seed=0)
    return fl.Conv2d(w, bias, layout="NHWC"), w, bias


def test_format_1_is_read_and_written(records):
    assert open_book(records, FORMAT_1).find(KEY) == WINOGRAD
    book = open_book(records / "new")
    book.save({KEY: Winner(WINOGRAD, 0.0004, 0.0005)})
    assert json.loads(book.path.read_text()) == json.loads(FORMAT_1)


def test_a_record_serves_only_its_own_processor_type_and_input(records):
    book = open_book(records, FORMAT_1)
    assert book.find(KEY._replace(rectified=True)) is None
    assert book.find(KEY._replace(dtype=np.dtype(np.float64))) is None
    assert book.find(KEY._replace(workload=replace(KEY.workload, batch=2))) is None
    assert Book(records, "Another CPU", "avx2", AVX2).find(KEY) is None
    assert Book(records, "Some CPU", "sse2", AVX2).find(KEY) is None


def test_records_are_in_the_data_folder_unless_a_cache_is_named(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    assert tuned.folder() == tmp_path / "tuning"
    monkeypatch.delenv("FALTUNG_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_data_dir", lambda *_: tmp_path / "data")
    assert tuned.folder() == tmp_path / "data" / "tuning"


@pytest.mark.parametrize(
    "bad",
    [
        7,
        {},
        RECORD | {"cpu": "Another CPU"},
        RECORD | {"dtype": ["float32"]},
        RECORD | {"workload": "1x64x56"},
        RECORD | {"schedule": None},
        RECORD | {"schedule": RECORD["schedule"] | {"tile": {"rows": 600, "vectors": 2}}},
        RECORD | {"schedule": RECORD["schedule"] | {"transforms": [{"m": 14, "r": 3}] * 2}},
    ],
)
def test_a_bad_record_is_ignored_with_a_warning_and_kept(records, bad):
    def use():
        book = open_book(records, json.dumps({"format": 1, "records": [bad]}))
        assert book.find(KEY) is None
        book.save({KEY: Winner(WINOGRAD, 1, 2)})
        return book

    with pytest.warns(TuningWarning, match="ignoring"):
        book = use()
    assert book.find(KEY) == WINOGRAD
    assert json.loads(book.path.read_text())["records"][0] == bad


@pytest.mark.parametrize(
    "text", ["", FORMAT_1[:-9], "[]", "[" * 10**5, FORMAT_1.replace("1", "2", 1)], ids=len
)
def test_an_unreadable_file_is_set_aside(records, text):
    with pytest.warns(TuningWarning, match="the whole file"):
        book = open_book(records, text)
    assert book.find(KEY) is None
    with pytest.warns(TuningWarning, match="unreadable"):
        book.save({KEY: Winner(WINOGRAD, 1, 2)})
    assert [path.read_text() for path in records.glob("*.unreadable")] == [text]
    assert open_book(records).find(KEY) == WINOGRAD


def test_writers_merge_and_a_new_winner_replaces_the_old(records):
    open_book(records, FORMAT_1)
    keys = [OTHER._replace(workload=replace(OTHER.workload, batch=n)) for n in range(1, 9)]
    books = {key: open_book(records) for key in (*keys, KEY)}
    with ThreadPoolExecutor(len(books)) as pool:
        list(pool.map(lambda key: books[key].save({key: default_winner(key)}), books))
    book = open_book(records)
    assert all(book.find(key) == default_winner(key).schedule for key in books)
    assert len(json.loads(book.path.read_text())["records"]) == len(books)


@pytest.mark.parametrize("layer", ["2x70x7x6,k150,1x1", "1x24x9x11,k40,3x3,p1"])
def test_the_neighbours_of_the_default_give_right_answers(layer):
    key = Key(parse_workload(layer), FLOAT, True)
    families = tunable(key.workload, FLOAT, describe_cpu(host()), True)
    neighbours = next(iter(families.values()))
    runs = trials.Trials(key, 2, cold=np.zeros(1 << 20, np.uint8))
    for schedule in neighbours:
        runs.add(schedule)
    runs.time(neighbours)
    assert len({schedule.tile for schedule in neighbours}) > 1
    assert all(np.isfinite(runs.seconds[schedule]) for schedule in neighbours)


@pytest.mark.usefixtures("im2col_wins")
def test_a_tuned_layer_and_later_ones_use_the_winner():
    conv, w, bias = pointwise_layer()
    shape = POINTWISE.input_shape
    assert "tuned" not in conv.explain(shape)
    result = fl.tune(conv, shape)
    assert [(row.default[:6], row.winner[:6]) for row in result.layers] == [("direct", "im2col")]
    choosing._book.cache_clear()
    for layer in conv, pointwise_layer()[0]:
        assert "algorithm       im2col\ntuned" in layer.explain(shape)
    assert "tuned" not in fl.Conv2d(w, layout="NHWC", algorithm="direct").explain(shape)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    right = reference.conv2d(POINTWISE, x, w.transpose(0, 2, 3, 1), bias)
    np.testing.assert_allclose(conv(x), right, atol=1e-5)


@pytest.mark.usefixtures("im2col_wins")
def test_a_quick_wrong_schedule_does_not_win(monkeypatch):
    steps = Convolution.steps

    def one_pixel_wrong(self, x, w, packed, y, epilogue, threads):
        if self.choice.schedule.algorithm == "im2col":
            x = x._replace(storage=x.storage.copy())
            x.storage.reshape(-1)[40 * 16] += 0.01
        return steps(self, x, w, packed, y, epilogue, threads)

    monkeypatch.setattr(Convolution, "steps", one_pixel_wrong)
    (row,) = fl.tune(pointwise_layer()[0], POINTWISE.input_shape).layers
    assert (row.tried, row.winner) == (2, row.default)


@pytest.fixture
def model(tmp_path):
    graph, wide = FrameGraph(), replace(POINTWISE, out_channels=32)
    y = graph.add("Relu", [graph.conv(POINTWISE, *random_parameters(POINTWISE, 0), "x")])
    graph.conv(wide, *random_parameters(wide, 1), y)
    (path := tmp_path / "net.onnx").write_bytes(graph.finish((1, 16, 9, 9)).SerializeToString())
    return path


@pytest.mark.usefixtures("im2col_wins")
def test_a_network_is_tuned_costliest_layer_first_and_keeps_its_answer(model):
    net, x = fl.load(model), np.random.default_rng(0).standard_normal((1, 16, 9, 9), np.float32)
    before = net(x)
    result = fl.tune(net, x.shape)
    assert [row.layer for row in result.layers] == ["1x16x9x9,k32,1x1", "1x16x9x9,k16,1x1"]
    assert [r["input"] for r in json.loads(result.path.read_text())["records"]] == ["relu", "dense"]
    assert "direct" not in str(net.profile(x))
    np.testing.assert_allclose(net(x), before, atol=1e-5)


@pytest.mark.usefixtures("im2col_wins")
def test_layers_beyond_the_budget_are_skipped(model, monkeypatch):
    now, add = [0.0], trials.Trials.add

    def slow(self, schedule):
        now[0] += schedule not in self.seconds
        add(self, schedule)

    monkeypatch.setattr(trials.Trials, "add", slow)
    monkeypatch.setattr(search, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(search, "_LEAST_SECONDS", 10)
    result = fl.tune(fl.load(model), seconds=2)
    assert [row.layer for row in result.layers] == ["1x16x9x9,k32,1x1"]
    assert result.skipped == (format_workload(POINTWISE),)
    assert now[0] == 2


@pytest.mark.usefixtures("im2col_wins")
def test_the_command_takes_a_file_or_a_layer(model, capsys):
    assert main(["tune", str(model), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["layers"]) == 2
    assert main(["tune", "1x16x9x9,1x1"]) == 0
    assert "Tuned 1 of 1" in capsys.readouterr().out
    assert main(["tune", str(model), "--shape", "1x3x9x9"]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_bad_arguments_are_refused():
    conv, w, _ = pointwise_layer()
    shape = POINTWISE.input_shape
    for seconds in 0, -1, np.nan, np.inf:
        with pytest.raises(ValueError, match="seconds"):
            fl.tune(conv, shape, seconds)
    with pytest.raises(TypeError, match="seconds"):
        fl.tune(conv, shape, "60")
    with pytest.raises(TypeError, match="Network or a Conv2d"):
        fl.tune(w, shape)
    with pytest.raises((TypeError, ValueError), match="input_shape"):
        fl.tune(conv)
    with pytest.raises(ValueError, match="auto"):
        fl.tune(fl.Conv2d(w, algorithm="direct"), shape)
