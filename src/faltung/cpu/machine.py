"""What the operating system says of this machine: cores to use, cache sizes, processor name."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import sys
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

MAX_THREADS = 256

_ROOT = Path("/")


class Caches(NamedTuple):
    """Data cache sizes in bytes. `l1` and `l2` are for one core; `l3` is shared.

    The defaults, for systems that do not tell, are modest for a desktop processor.
    """

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


def thread_count(requested: int | None = None) -> int:
    """How many threads to compute with, at most MAX_THREADS.

    The first of these that is given decides: `requested`, FALTUNG_NUM_THREADS, OMP_NUM_THREADS,
    and the cores that affinity and the container's CPU quota allow.
    """
    if requested is None:
        count = _thread_setting() or min(_usable_cores(), _quota(_ROOT))
    elif isinstance(requested, bool) or not isinstance(requested, int | np.integer):
        raise TypeError(f"threads must be an integer or None, not {requested!r}")
    elif (count := int(requested)) < 1:
        raise ValueError(f"threads must be at least 1, not {count}")
    return min(count, MAX_THREADS)


@functools.cache
def caches() -> Caches:
    """The data caches of the first core (on Apple Silicon, of a performance core)."""
    sizes = _macos_caches() if sys.platform == "darwin" else _linux_caches(_ROOT)
    return Caches(**{level: size for level, size in sizes.items() if size})


def memory_bytes() -> float:
    """The physical memory, or infinity on Windows, which refuses what it cannot commit."""
    if sys.platform == "win32":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def brand() -> str:
    """The processor's name as its maker gives it, or "" if the system does not tell."""
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    if sys.platform == "win32":
        return platform.processor()
    found = re.search(r"^model name\s*: (.+)", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return found[1].strip() if found else ""


def _thread_setting() -> int | None:
    for name in ("FALTUNG_NUM_THREADS", "OMP_NUM_THREADS"):
        if text := os.environ.get(name, "").strip():
            # OpenMP takes a count for each level of nesting, outermost first.
            count = text.partition(",")[0].strip() if name == "OMP_NUM_THREADS" else text
            if not count.isdecimal() or int(count) < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {text!r}")
            return int(count)
    return None


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _quota(root: Path) -> int:
    """The tightest CPU quota of this process's control groups, rounded up to whole cores."""
    cores = MAX_THREADS
    pattern = r"^\d+:([^:]*):/(.*)"
    for controllers, group in re.findall(pattern, _read(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers:  # Version 2.
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # An ancestor's quota binds too, and a container may see its own group as the top one.
        for level in (group, *PurePosixPath(group).parents):
            folder = root / "sys/fs/cgroup" / mount / level
            text = " ".join(_read(folder / file) for file in files)
            if limit := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", text):  # Not "max" or -1.
                cores = min(cores, math.ceil(int(limit[1]) / int(limit[2])))
    return cores


def _linux_caches(root: Path) -> dict[str, int]:
    sizes = {}
    for index in root.glob("sys/devices/system/cpu/cpu0/cache/index*"):
        level, size = f"l{_read(index / 'level')}", re.fullmatch(r"(\d+)K", _read(index / "size"))
        if size and level in Caches._fields and _read(index / "type") != "Instruction":
            sizes[level] = int(size[1]) << 10
    return sizes


def _macos_caches() -> dict[str, int]:
    def number(name: str) -> int:
        value = _sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}")
        return int.from_bytes(value, sys.byteorder)

    # On Apple Silicon a cluster of cores shares its second level, and no third is reported.
    l2 = number("l2cachesize")
    return {
        "l1": number("l1dcachesize"),
        "l2": l2 // (number("cpusperl2") or 1),
        "l3": number("l3cachesize") or l2,
    }


def _sysctl(name: str) -> bytes:
    """The raw value of a macOS system variable; empty if there is none."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    call = ctypes.CDLL(None).sysctlbyname
    failed = call(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _read(path: Path) -> str:
    """The text of a system file; empty if this system lacks or hides it."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
