"""`faltung info`."""

from __future__ import annotations

import platform
from typing import Any

import llvmlite.binding as llvm

import faltung
from faltung.bench.engines import installed_peers
from faltung.cli.options import JsonFlag
from faltung.cli.output import print_json, print_table
from faltung.cpu import machine
from faltung.cpu.jit import cache, target


def describe_setup(threads: int | None = None) -> dict[str, Any]:
    """The versions, hardware and settings that decide what runs and how fast."""
    return {
        "version": faltung.__version__,
        "python": platform.python_version(),
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        "cpu": target.model_name(),
        "isa": target.host().isa,
        "runnable_isas": list(target.runnable_isas()),
        "threads": machine.thread_count(threads),
        "cache_bytes": machine.caches()._asdict(),
        "cache_directory": str(cache.directory()),
        "peers": installed_peers(),
    }


def info(as_json: JsonFlag = False) -> None:
    """Show the version, the CPU as Faltung sees it, and the installed peers."""
    setup = describe_setup()
    if as_json:
        print_json(setup)
        return
    caches = (f"{level.upper()} {size >> 10} KiB" for level, size in setup["cache_bytes"].items())
    peers = (f"{name} {version}" for name, version in setup["peers"].items())
    print_table(
        [
            ("Faltung", f"{setup['version']} (Python {setup['python']}, LLVM {setup['llvm']})"),
            ("CPU", setup["cpu"]),
            ("Instruction set", f"{setup['isa']} (of {', '.join(setup['runnable_isas'])})"),
            ("Threads", str(setup["threads"])),
            ("Data caches", ", ".join(caches)),
            ("Kernel cache", setup["cache_directory"]),
            ("Peers", ", ".join(peers) or "none"),
        ]
    )
