import json
import subprocess
import sys

import pytest

import faltung
from faltung.cli import main

LAYER = "1x16x24x24,k16,3x3,p1"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        return main(arguments), *capsys.readouterr()

    return run


def test_info_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("FALTUNG_NUM_THREADS", "5")
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-m", "faltung", "info", "--json"])
    setup = json.loads(output)
    assert (setup["version"], setup["threads"]) == (faltung.__version__, 5)
    assert setup["cache_directory"].startswith(str(tmp_path))
    assert setup["isa"] in setup["runnable_isas"]
    assert setup["peers"]["torch"].startswith("2.")


def test_a_table_shows_text_as_it_is(run, monkeypatch, tmp_path):
    folder = tmp_path / "[bold]x[" / "red]" / ("long" * 40)
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(folder))
    status, output, _ = run("info")
    assert status == 0
    assert str(folder) in output


def test_bench_reports_a_layer_beside_a_peer(run):
    options = "--peers", "onnxruntime", "--algorithm", "winograd2", "--threads", "1"
    status, output, _ = run("bench", LAYER, *options, "--rounds", "2", "--json")
    assert status == 0
    report = json.loads(output)
    (layer,) = report["layers"]
    assert (layer["layer"], layer["flops"]) == (LAYER, 2 * 24 * 24 * 16 * 16 * 9)
    assert report["setup"]["threads"] == 1
    assert list(layer["engines"]) == ["Faltung", "ORT"]
    assert list(layer["ratios"]) == list(report["geometric_means"]) == ["over ORT"]
    ours = layer["engines"]["Faltung"]
    assert "winograd" in ours["algorithm"]
    assert 0 < ours["error"] <= 3e-5
    assert len(ours["rounds"]) == 2


@pytest.mark.parametrize(
    ("suite", "heading"), [("layouts", "NCHW"), ("oneshot", "Faltung NCHW"), ("latency", "cold")]
)
def test_a_suite_s_measurement_applies_to_any_layer(run, suite, heading):
    status, output, errors = run("bench", suite, LAYER, "--peers", "none", "--rounds", "1")
    assert (status, errors) == (0, "")
    assert heading in output
    assert output.count(LAYER) == 1


def test_a_layer_that_faltung_cannot_do_fails_the_run_but_not_the_other_layers(run):
    options = "--algorithm", "winograd4", "--peers", "none", "--rounds", "1"
    status, output, errors = run("bench", LAYER, "1x16x24x24,1x1", *options)
    assert status == 1
    assert "winograd" in output
    assert errors.startswith("faltung: Faltung on 1x16x24x24,k16,1x1: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Missing command"),
        (["bnch"], "No such command"),
        (["bench"], "Missing argument"),
        (["bench", "resnet"], "resnet50"),
        (["bench", "1x8x8"], "NxCxHxW"),
        (["bench", "1x8x8x8,3x3,g3"], "groups"),
        (["bench", "0x8x8x8,3x3"], "empty batch"),
        (["bench", "1x8x8x8,3x3,p-1"], "negative"),
        (["bench", "1x9999x9999999x9999999,1x1"], "allocate"),
        (["bench", "latency", "oneshot"], "choose one"),
        (["bench", LAYER, "--peers", "caffe"], "unknown peer 'caffe'"),
        (["bench", LAYER, "--threads", "0"], "--threads"),
        (["bench", LAYER, "--rounds", "many"], "--rounds"),
        (["bench", LAYER, "--algorithm", "fft"], "fft"),
    ],
)
def test_a_mistake_is_one_line_on_standard_error(run, arguments, message):
    status, output, errors = run(*arguments)
    assert status != 0
    assert output == ""
    (line,) = errors.splitlines()
    assert message in line


@pytest.mark.parametrize("name", ["FALTUNG_ISA", "FALTUNG_NUM_THREADS"])
def test_a_bad_setting_is_one_line_on_standard_error(run, monkeypatch, name):
    monkeypatch.setenv(name, "plenty")
    status, _, errors = run("info")
    assert status == 1
    (line,) = errors.splitlines()
    assert name in line
