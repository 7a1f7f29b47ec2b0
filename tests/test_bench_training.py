"""The benchmarks of gradients, of training steps and of compiled networks."""

import json

import pytest
import torch
from helpers import assert_close

from faltung.bench.gradients import Gradient
from faltung.bench.model import Options
from faltung.bench.networks.smooth import Smooth
from faltung.cli import main
from faltung.notation import parse_workload


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("of_weights", [False, True])
@pytest.mark.parametrize("padding", ["p1", "p2:1x0:3"])
def test_both_engines_compute_the_gradient_that_is_expected(padding, of_weights, layout):
    work = Gradient(parse_workload(f"2x16x19x16,k24,3x5,s2x1,{padding},d1x2,g2"), of_weights)
    for prepare in work.to_faltung, work.on_torch:
        assert_close(*prepare(Options(1, layout=layout)).run(), *work.expected())


def report(capsys, arguments):
    assert main(["bench", *arguments.split(), "--rounds", "1", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_gradient_is_timed_in_both_formats_at_the_batch_asked_for(capsys):
    (row,) = report(capsys, "grad-weight 1x16x12x12,3x3 --batch 3 --peers none")["layers"]
    assert row["layer"].startswith("3x16x12x12")
    assert list(row["engines"]) == ["Faltung NHWC", "Faltung NCHW"]


@pytest.mark.slow
def test_a_training_step_is_checked_and_its_memory_measured(capsys):
    (row,) = report(capsys, "training unet --shape 2x3x32x32")["networks"]
    assert len(row["engines"]) == 4
    for result in row["engines"].values():
        assert 0 < result["error"] < 2e-3
        assert result["memory_bytes"] > 3 * 4 * 7e6  # weights, gradients and momentum


def test_the_checked_network_has_no_corners():
    x = torch.linspace(-8, 8, 64).reshape(1, 1, 8, 8)
    with Smooth():
        rectified = [f(x.clone()) for f in (torch.nn.ReLU(), torch.nn.ReLU6(), torch.relu_)]
        pooled = torch.nn.MaxPool2d(3, 2, 1)(x)
    assert all(y.equal(torch.nn.functional.silu(x)) for y in rectified)
    assert pooled.equal(torch.nn.functional.avg_pool2d(x, 3, 2, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("training 1x8x9x9,3x3", "only the named networks"),
        ("compiled ppocr_det", "only the named networks"),
        ("training model.onnx", "only the named networks"),
        ("training resnet18 --shape 2x4x32x32", "cannot train resnet18"),
        ("training --algorithm direct", "no --algorithm"),
        ("training --batch 2", "--batch is for layers"),
        ("grad-input resnet18", "choose one kind"),
        ("grad-input grad-weight", "choose one"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
