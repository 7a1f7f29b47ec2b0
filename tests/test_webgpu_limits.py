"""Tensors and dispatches beyond WebGPU's limits, failures of the device, and the commands."""

import json
import os

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_right,
    expected,
    normal,
    run_script,
    small_integers,
    stored_as,
)
from network_helpers import assert_matches, classifier
from webgpu_helpers import GPU, devices, use_device

import faltung as fl
from faltung.cli import main


def test_the_device_has_the_default_limits():
    limits = devices.default_device().gpu.limits
    assert limits["max-storage-buffer-binding-size"] == 128 << 20
    assert {name: limits[name] for name in devices.DEFAULT_LIMITS} == devices.DEFAULT_LIMITS


def test_an_input_larger_than_a_binding():
    x = np.random.default_rng(0).standard_normal((1, 16, 1536, 1536), np.float32)
    w = normal(3, 16, 3, 3)
    assert_close(fl.conv2d(x, w, **GPU), fl.conv2d(x, w))


@pytest.fixture
def small_limits(monkeypatch):
    limits = {
        "max_storage_buffer_binding_size": 16 << 10,
        "max_compute_workgroups_per_dimension": 9,
    }
    return use_device(monkeypatch, **limits)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("algorithm", "order", "shape"),
    [
        ("im2col", "NCHW", (1, 8, 32, 30)),
        ("im2col", "NHWC", (2, 8, 64, 32)),
        ("winograd4", "NHWC", (1, 8, 30, 30)),
    ],
)
def test_layers_are_split_to_fit(algorithm, order, shape):
    x, w = stored_as(small_integers(*shape), order), small_integers(8, 8, 3, 3)
    y = stored_as(np.full(shape, np.nan, np.float32), order)
    fl.conv2d(x, w, padding=1, algorithm=algorithm, out=y, **GPU)
    assert_right(y, expected(x, w, padding=1), algorithm)


@pytest.mark.usefixtures("small_limits")
def test_a_network_whose_tensors_cross_bindings():
    assert_matches(classifier(), {"x": normal(1, 3, 20, 20)}, fl.load(classifier(), **GPU))


@pytest.mark.usefixtures("small_limits")
def test_a_layer_that_cannot_be_split_is_refused():
    with pytest.raises(MemoryError, match="WebGPU allows 8"):
        fl.conv2d(normal(1, 256, 1, 1), normal(256, 256, 1, 1), **GPU)


def test_too_little_memory_is_an_error_that_the_device_survives(monkeypatch):
    import wgpu

    device, x = use_device(monkeypatch), small_integers(1, 1, 2, 2)

    def exhausted(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    with monkeypatch.context() as patch:
        patch.setattr(device.gpu, "create_buffer", exhausted)
        with pytest.raises(MemoryError, match="out of memory"):
            fl.conv2d(x, x, **GPU)
    assert fl.conv2d(x, x, **GPU).item() == (x * x).sum()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_or_lost_device_is_an_error():
    run_script("""
        import os, pytest
        from faltung.webgpu import device

        x = normal(1, 1, 2, 2)
        conv = fl.Conv2d(x, device="webgpu")
        conv(x)
        if not os.fork():
            try:
                conv(x)
            except OSError as error:
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
        device.lib.wgpuDeviceDestroy(device.default_device().gpu._internal)
        for call in conv, lambda x: fl.Conv2d(x, device="webgpu")(x):
            with pytest.raises(OSError, match="lost"):
                call(x)
    """)


def test_no_adapter_is_an_error(monkeypatch):
    import wgpu

    def none(**_):
        raise RuntimeError("Request adapter failed")

    monkeypatch.setattr(devices, "_opened", [])
    monkeypatch.setattr(wgpu.gpu, "request_adapter_sync", none)
    with pytest.raises(OSError, match="no usable"):
        fl.load(classifier(), **GPU)
    with pytest.raises(OSError, match="no usable"):
        fl.conv2d(normal(1, 1, 2, 2), normal(1, 1, 2, 2), **GPU)


def test_info_says_which_adapters_are_software(capsys):
    adapter = devices.default_device().info
    assert main(["info"]) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if adapter["name"] in line)
    assert ("software" in line) == adapter["software"]


@pytest.mark.parametrize("timestamps", [False, True])
def test_run_and_bench_take_a_device(timestamps, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    adapter = devices.default_device().info
    monkeypatch.setitem(adapter, "timestamps", adapter["timestamps"] and timestamps)
    model, x, y = (str(tmp_path / name) for name in ("model.onnx", "x.npy", "y.npy"))
    fl.load(classifier()).save(model)
    np.save(x, normal(1, 3, 8, 9))
    assert main(["run", model, x, "-o", y, "--profile", "--device", "webgpu"]) == 0
    assert "im2col, " in capsys.readouterr().out
    assert_close(np.load(y), fl.load(model)(np.load(x)))
    assert main(["bench", model, "--shape", "1x3x8x9", "--device", "webgpu", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["networks"]
    assert row["device_seconds"] > 0 < row["error"] < 2e-4


def test_bench_checks_tunes_and_times_a_layer(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    assert main(["bench", "gpu", "1x8x8x8,3x3,p1", "--quick", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["layers"]
    conv = fl.Conv2d(normal(8, 8, 3, 3), padding=1, algorithm="winograd", **GPU)
    assert row["winograd"]["schedule"] in conv.explain((1, 8, 8, 8))
    assert 0 < row["im2col"]["error"] < 3e-5
    monkeypatch.setattr("faltung.webgpu.plan._download", lambda _, result: result.fill(0))
    assert main(["bench", "gpu", "1x8x8x8,1x1", "--quick"]) == 1
    assert "is wrong" in capsys.readouterr().err
