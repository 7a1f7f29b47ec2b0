"""What the WebGPU tests share. With FALTUNG_REQUIRE_WEBGPU set, having no adapter is a failure."""

import os

import pytest

GPU = {"device": "webgpu"}

try:
    from faltung.webgpu import device as devices

    devices.default_device()
except (ImportError, OSError) as error:
    if os.environ.get("FALTUNG_REQUIRE_WEBGPU"):
        raise
    pytest.skip(f"no WebGPU adapter: {error}", allow_module_level=True)


def use_device(monkeypatch, **limits):
    """Run on a device of its own, with some limits below the standard's."""
    lowered = {name.replace("_", "-"): value for name, value in limits.items()}
    device = devices.Device({**devices.DEFAULT_LIMITS, **lowered})
    monkeypatch.setattr(devices, "_opened", [device])
    return device
