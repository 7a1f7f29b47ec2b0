"""Thread counts, cache sizes and aligned memory."""

import os
import sys

import numpy as np
import pytest

from faltung.cpu import machine, memory

MIB = 1 << 20


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A machine with 16 usable cores, and a function that writes its system files."""
    monkeypatch.delenv("FALTUNG_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine, "caches", machine.caches.__wrapped__)

    def write(folder, files):
        for name, text in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return write


def test_thread_count_takes_the_most_specific_setting(system, monkeypatch):
    assert machine.thread_count() == 16
    monkeypatch.setenv("OMP_NUM_THREADS", "4,2")
    monkeypatch.setenv("FALTUNG_NUM_THREADS", "")
    assert machine.thread_count() == 4
    monkeypatch.setenv("FALTUNG_NUM_THREADS", " 3 ")
    assert machine.thread_count() == 3
    assert machine.thread_count(np.int64(20)) == 20
    monkeypatch.setenv("FALTUNG_NUM_THREADS", "100000")
    assert machine.thread_count() == machine.thread_count(10**30) == machine.MAX_THREADS


@pytest.mark.parametrize("name", ["FALTUNG_NUM_THREADS", "OMP_NUM_THREADS"])
@pytest.mark.parametrize("text", ["0", "-1", "many", "2.5", ",2", "²"])
def test_a_bad_thread_setting_is_named(system, monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name} .* not '{text}'"):
        machine.thread_count()


@pytest.mark.parametrize("requested", [0, -2, 2.0, "2", True, np.array(2.5), np.array([1, 2])])
def test_a_bad_thread_argument_is_refused(requested):
    with pytest.raises(ValueError if type(requested) is int else TypeError, match="threads must"):
        machine.thread_count(requested)


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "300 100", "pod/job/cpu.max": "800 100"}, 3),
        ("0::/pod/job", {"pod/cpu.max": "800 100", "pod/job/cpu.max": "500 100"}, 5),
        ("5:memory:/\n4:cpu,cpuacct:/docker/hidden\n0::/", version_1(200000), 2),
        ("4:cpu:/", version_1(-1), 16),
        ("4:cpuset:/", version_1(200000), 16),
    ],
)
def test_thread_count_follows_the_container_quota(system, groups, files, threads):
    system("proc/self", {"cgroup": groups})
    system("sys/fs/cgroup", files)
    assert machine.thread_count() == threads


def test_linux_reports_data_caches_and_defaults_fill_the_gaps(system, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    listed = [(1, "Data", 48), (1, "Instruction", 64), (2, "Unified", 1024), (4, "Unified", 9)]
    for index, (level, kind, size) in enumerate(listed):
        files = {"level": level, "type": kind, "size": f"{size}K"}
        system(f"sys/devices/system/cpu/cpu0/cache/index{index}", files)
    system("proc", {"cpuinfo": "model\t\t: 2\nmodel name\t: Some CPU @ 3GHz\nflags\t: fpu"})
    assert machine.caches() == (48 << 10, MIB, machine.Caches().l3)
    assert machine.brand() == "Some CPU @ 3GHz"


def test_a_cluster_of_apple_cores_shares_its_second_level(system, monkeypatch):
    values = {
        "hw.l1dcachesize": 64 << 10,
        "hw.perflevel0.l1dcachesize": 128 << 10,
        "hw.perflevel0.l2cachesize": 12 * MIB,
        "hw.perflevel0.cpusperl2": 4,
    }
    raw = {name: value.to_bytes(4, sys.byteorder) for name, value in values.items()}
    monkeypatch.setattr(machine, "_sysctl", lambda name: raw.get(name, b""))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert machine.caches() == (128 << 10, 3 * MIB, 12 * MIB)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, "float64"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 5, 7), (2, 300, 301)])
def test_empty_is_aligned_and_contiguous(shape, dtype):
    for array in [memory.empty(shape, dtype) for _ in range(8)]:
        assert (array.shape, array.dtype, array.ctypes.data % 64) == (shape, dtype, 0)
        assert array.flags.carray


def test_arrays_may_have_no_elements():
    assert memory.empty((0, 3), np.float32).shape == (0, 3)
    assert memory.pages(0).shape == (0,)


def test_address_works_for_every_view():
    x = np.zeros((4, 6), np.float32)
    read_only, unaligned = np.broadcast_to(x[1], (2, 6)), x.view(np.uint8)[0, 1:9].view(np.float32)
    for view in (x, x[1:], x.T, x[::-1, ::2], x[2:2], x.view(">f4"), read_only, unaligned):
        assert memory.address(view) == view.__array_interface__["data"][0]


@pytest.mark.parametrize("nbytes", [1, 5000, MIB - 1, MIB, 2 * MIB, 2 * MIB + 1, 4 * MIB - 1])
def test_pages_are_zeroed_aligned_and_writable(nbytes):
    for _ in range(2):  # The second block is likely to reuse the memory of the first.
        block = memory.pages(nbytes)
        assert (block.shape, block.dtype) == ((nbytes,), np.uint8)
        assert block.ctypes.data % (2 * MIB if nbytes >= MIB else 64) == 0
        assert not block.any()
        block.fill(255)
        del block


@pytest.mark.parametrize("nbytes", [1 << 60, 1 << 70])
def test_pages_that_cannot_be_had_raise_memory_error(nbytes):
    with pytest.raises(MemoryError, match="cannot allocate"):
        memory.pages(nbytes)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_share_pages():
    block = memory.pages(MIB)
    block[0] = 7
    if (child := os.fork()) == 0:
        block[1] = 1
        os._exit(int(block[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert block[1] == 0


def test_a_large_block_is_reused_only_once_no_view_of_it_is_left():
    first = memory.empty((3, 1 << 20), np.float32)
    first[:] = 1
    where, view = memory.address(first), first[1:].T[::2]
    del first
    second = memory.empty((3, 1 << 20), np.float32)
    second[:] = 2
    assert (view == 1).all()
    del view
    assert memory.address(memory.empty((3, 1 << 20), np.float32)) == where
