"""`faltung quantize`, and the work that `faltung bench int8` times."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from network_helpers import classifier
from PIL import Image

import faltung as fl
from faltung.bench import int8
from faltung.bench.model import Options
from faltung.cli import main
from faltung.notation import parse_workload


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    for name in "images", "nothing":
        Path(name).mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (3, 12, 12, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"images/{index}.png")
    np.save("nan.npy", np.full((3, 12, 12), np.nan, np.float32))
    Path("broken.png").write_text("text")


@pytest.fixture
def quantize(capsys):
    return lambda *words: (main(["quantize", "model.onnx", *words]), *capsys.readouterr())


def test_a_table_and_a_file_that_is_not_replaced_unasked(quantize):
    status, out, err = quantize("images")
    assert (status, err) == (0, "")
    assert "own error" in out
    assert np.int8 in [w.dtype for w in fl.load("model.int8.onnx").weights.values()]
    assert "exists" in quantize("images")[2]


def test_json_and_options(quantize):
    options = "--json", "--keep-float", "d", "--scale", "2", "--method", "percentile"
    report = json.loads(quantize("images", "-o", "q.onnx", *options)[1])
    assert [layer["quantized"] for layer in report["layers"]] == [True, False, True]
    assert report["samples"] == 3
    assert fl.load("q.onnx").weights["x.scale"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "holds no images"),
        (["images", "nan.npy"], "nan.npy holds NaN"),
        (["images", "broken.png"], "broken.png: not an image"),
        (["images", "-o", "model.onnx"], "will not be overwritten"),
        (["images", "-o", "absent/q.onnx"], "existing folder"),
        (["images", "--keep-worst", "1", "--keep-float", "d"], "choose one"),
        (["images", "--percentile", "99"], "needs --method"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(quantize, words, message):
    status, out, err = quantize(*words)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert not Path("model.int8.onnx").exists()


def test_bench_checks_a_quantized_network_beside_float32_and_a_peer(capsys):
    options = "--shape", "1x3x12x12", "--peers", "onnxruntime", "--rounds", "1", "--json"
    assert main(["bench", "int8", "model.onnx", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    errors = {name: row["error"] for name, row in report["networks"][0]["engines"].items()}
    assert not report["failures"]
    assert errors["float32"] < 1e-5 < errors["Faltung"] < 0.03
    assert errors["ORT"] > 1e-5


@pytest.mark.parametrize("text", ["1x16x12x12,3x3,p1", "1x3x12x12,k16,3x3,s2", "1x3x9x9,3x3,p1"])
def test_a_benchmark_layer_is_right_and_wholly_quantized(text):
    task = int8.layer_task(parse_workload(text))
    (right,), (y,) = task.checked.expected(), task.checked.to_faltung(Options(1)).run()
    assert 1e-3 < task.error(y, right) < task.tolerance < task.error(y[:, ::-1], right)
    for work in task.timed, task.frame:
        work.to_faltung(Options(1)).run()
        nodes = onnx.load(work.onnx_file()).graph.node
        dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        assert all(dequantized.issuperset(n.input) for n in nodes if n.op_type == "Conv")
