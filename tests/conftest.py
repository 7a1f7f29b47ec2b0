import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from faltung.cpu.jit.target import runnable_isas

# The same examples on every run. There is no deadline, since an example may compile kernels.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Set up the environment, which pytest-xdist's workers and the tests' processes inherit."""
    # The idle threads of PyTorch and of NumPy's BLAS would spin on the other worker's core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Keep the tests' kernels out of the user's cache, unless a cache was named on purpose.
    if "FALTUNG_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="faltung-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["FALTUNG_CACHE_DIR"] = folder.name


@pytest.fixture(params=runnable_isas())
def isa(request, monkeypatch):
    """Run the test under each instruction set that this machine has."""
    monkeypatch.setenv("FALTUNG_ISA", request.param)
    return request.param
