"""`faltung info`."""

from __future__ import annotations

import importlib.util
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


def _adapters() -> list[dict[str, Any]] | None:
    if not importlib.util.find_spec("wgpu"):
        return None
    from faltung.webgpu.device import adapters

    return adapters()


def adapter_line(adapter: dict[str, Any]) -> str:
    """A WebGPU adapter in a few words."""
    return f"{adapter['name']} on {adapter['backend']}" + ", only software" * bool(
        adapter["software"]
    )


def info(as_json: JsonFlag = False) -> None:
    """Show the version, the CPU as Faltung sees it, WebGPU adapters and the installed peers."""
    adapters = _adapters()
    setup: dict[str, Any] = {**describe_setup(), "adapters": adapters}
    if as_json:
        print_json(setup)
        return
    caches = (f"{level.upper()} {size >> 10} KiB" for level, size in setup["cache_bytes"].items())
    peers = (f"{name} {version}" for name, version in setup["peers"].items())
    none = "needs the webgpu extra" if adapters is None else "no adapter"
    print_table(
        [
            ("Faltung", f"{setup['version']} (Python {setup['python']}, LLVM {setup['llvm']})"),
            ("CPU", setup["cpu"]),
            ("Instruction set", f"{setup['isa']} (of {', '.join(setup['runnable_isas'])})"),
            ("Threads", str(setup["threads"])),
            ("Data caches", ", ".join(caches)),
            ("Kernel cache", setup["cache_directory"]),
            *(("WebGPU", line) for line in list(map(adapter_line, adapters or ())) or [none]),
            ("Peers", ", ".join(peers) or "none"),
        ]
    )
