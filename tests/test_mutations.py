"""A damaged file runs or raises a documented error. It never crashes or hangs the process."""

import sys

import pytest
from helpers import run_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
KINDS = "onnx", "prototxt", "caffemodel", "tuning"


def run_batch(kind, seeds, folder):
    run_script(f"import mutations; mutations.run_cases({kind!r}, {seeds}, {str(folder)!r})", 280)


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files(kind, tmp_path):
    run_batch(kind, range(40), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 4000, 1000))
@pytest.mark.parametrize("kind", KINDS)
def test_many_damaged_files(kind, start, tmp_path):
    run_batch(kind, range(start, start + 1000), tmp_path)
