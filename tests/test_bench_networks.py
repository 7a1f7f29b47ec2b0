import json

import numpy as np
import onnx
import pytest
import torch

from faltung.bench import networks, store
from faltung.bench.engines import installed_peers
from faltung.bench.network import WholeNetwork, count_flops
from faltung.bench.networks import modules
from faltung.cli import main

TWO_WAY = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N, 4, H, W] z, float[1, 2, 1, 1] a) => (float[N, 2, H, W] y, float[N, 2, 1, 1] b)
<float[2, 4, 1, 1] w = {1, 2, 3, 4, -5, 6, -7, 8}>
{ c = Conv<kernel_shape = [1, 1]>(z, w)  y = Mul(c, a)  b = GlobalMaxPool(c) }"""


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(TWO_WAY), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("mobilenetv2", 3_504_872),
        ("efficientnet_b0", 5_288_548),
        ("convnext_atto", 3_695_520),
        ("vgg16", 14_714_688),
    ],
)
def test_a_network_has_as_many_parameters_as_the_original(name, parameters):
    assert sum(p.numel() for p in modules.module(name).parameters()) == parameters


@pytest.mark.parametrize("name", ["unet", "unet_bilinear", "upscaler", "csp", "mobilenetv2"])
def test_a_module_keeps_its_scale_trains_and_folds(name):
    x, network = torch.from_numpy(networks.noise((2, 3, 64, 96))), modules.module(name)
    y = network(x)
    assert 0.1 < y.square().mean().sqrt() < 10
    y.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    folded = modules.fold_batch_norms(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    assert (folded(x) - y).abs().max() < 2e-4 * y.abs().max()


def test_a_file_computes_what_its_module_does_and_can_have_free_sizes():
    network = WholeNetwork.find("unet_bilinear", [(2, 3, 16, 24)])
    x = network.inputs()["x"]
    y = modules.module("unet_bilinear").double()(torch.from_numpy(x).double()).detach().numpy()
    free = WholeNetwork(
        networks.onnx_file("unet_bilinear", (1, 3, 8, 8), dynamic=True), network.ports
    )
    for each in (network, free):
        np.testing.assert_allclose(each.expected()[0], y, atol=2e-5 * np.abs(y).max())


def test_operations_are_counted_as_published():
    assert count_flops(onnx.load(networks.onnx_file("unet"))) == pytest.approx(24.1e9, rel=3e-3)


def test_every_engine_runs_a_file_with_several_inputs_and_outputs(model, capsys):
    assert main(["bench", model, "--shape", "1x4x9x7", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["networks"]
    assert report["failures"] == []
    assert (row["network"], row["flops"]) == (f"{model} 1x4x9x7 1x2x1x1", 2 * 9 * 7 * 4 * 2)
    assert row["engines"].pop("PyTorch")["seconds"] is None
    assert len(row["engines"]) == len(installed_peers())
    assert all(result["error"] < 1e-6 and result["seconds"] for result in row["engines"].values())


def test_a_named_network_races_pytorch_at_any_size(capsys):
    arguments = "--shape", "2x3x16x24", "--peers", "torch", "--rounds", "1"
    assert main(["bench", "unet_bilinear", *arguments]) == 0
    output, errors = capsys.readouterr()
    assert errors == ""
    (row,) = [line for line in output.splitlines() if "unet_bilinear 2x3x16x24" in line]
    assert row.rstrip().endswith("x")


def test_latency_of_a_network(tmp_path, capsys):
    single = TWO_WAY.replace(", float[1, 2, 1, 1] a", "").replace("(c, a)", "(c, c)")
    onnx.save(onnx.parser.parse_model(single), path := tmp_path / "single.onnx")
    assert main(["bench", "latency", str(path), "--shape", "1x4x64x64", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["networks"]
    assert row["new_size_kernels"] is not None
    assert (row["ncnn_memory_bytes"] is not None) == ("ncnn" in installed_peers())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MODEL", "give --shape"),
        ("MODEL --shape 4x9x7", "4 axes"),
        ("MODEL --shape 1x4x0x7", "--shape"),
        ("MODEL --shape 1x5x9x7", "cannot run"),
        ("MODEL --shape 1 --shape 1 --shape 1", "3 shapes"),
        ("MODEL 3x3", "choose one"),
        ("3x3 --shape 1x3x8x8", "for networks"),
        ("missing.onnx", "missing.onnx"),
        ("unet:trained", "resnet50"),
        ("unet --shape 1x3x20x20", "cannot take"),
    ],
)
def test_a_mistake_is_one_line(model, capsys, arguments, message):
    assert main(["bench", *(model if word == "MODEL" else word for word in arguments.split())]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_store_keeps_whole_entries_and_drops_old_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))

    def fill(folder):
        (folder / "file").write_bytes(b"12345")

    with pytest.raises(ZeroDivisionError):
        store.stored("a", lambda folder: [fill(folder), 1 / 0])
    assert not any((tmp_path / "models").iterdir())
    first = store.stored("a", fill)
    assert store.stored("a", pytest.fail) == first
    monkeypatch.setattr(store, "MAX_BYTES", 4)
    assert [store.stored("b", fill)] == list(first.parent.iterdir())
