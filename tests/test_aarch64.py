"""The AArch64 kernels and executor, run under QEMU and compared with the reference."""

import os
import platform
import shutil

import pytest
from families import FAMILIES, INTEGER_FAMILIES
from foreign import TOOLS, Emulator
from helpers import assert_close

# A Cortex-A53 has nothing beyond the first version of the architecture.
PROCESSORS = {"neon": "cortex-a53", "neon+dotprod": "neoverse-n1"}
CASES = [(family, "neon") for family in FAMILIES]
CASES += [(family, "neon+dotprod") for family in INTEGER_FAMILIES]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("on Arm, all other tests run these kernels")
    if not all(map(shutil.which, TOOLS)):
        give_up = pytest.fail if os.environ.get("FALTUNG_REQUIRE_QEMU") else pytest.skip
        give_up("needs Debian's qemu-user and binutils-aarch64-linux-gnu")
    return Emulator(tmp_path_factory.mktemp("aarch64"))


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_family_matches_the_reference(emulator, family, name):
    with emulator.running(name, PROCESSORS[name]):
        results, references, bound = FAMILIES[family]()
    for actual, wanted in zip(results, references, strict=True):
        assert_close(actual, wanted, bound)
