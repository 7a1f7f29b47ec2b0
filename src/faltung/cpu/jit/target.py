"""The instruction sets that kernels are compiled for, and which of them this machine runs."""

import functools
import os
import threading
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import DTypeLike

from faltung.cpu import machine

# Held round every sequence of calls into LLVM. A fork waits for it, so that no child inherits
# LLVM's state, or llvmlite's own lock, in the middle of a compile.
LLVM_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LLVM_LOCK.acquire,
        after_in_parent=LLVM_LOCK.release,
        after_in_child=LLVM_LOCK.release,
    )


@dataclass(frozen=True)
class _Level:
    """An instruction set: what a CPU must offer to run it, and the vector registers it has."""

    architecture: str
    cpu: str
    vector_bytes: int
    registers: int
    features: str
    pair_sums: str  # see `Target.pair_sums`


_SSE2 = "64bit cmov cx8 fxsr sse sse2"
_AVX2 = f"{_SSE2} sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"

# Weakest first within an architecture. Every CPU of an architecture runs its first entry.
_LEVELS = {
    "sse2": _Level("x86_64", "x86-64", 16, 16, _SSE2, "x86.sse2.pmadd.wd"),
    "avx2": _Level("x86_64", "x86-64-v3", 32, 16, _AVX2, "x86.avx2.pmadd.wd"),
    "avx512": _Level("x86_64", "x86-64-v4", 64, 32, _AVX512, "x86.avx512.pmaddw.d.512"),
    "neon": _Level("aarch64", "generic", 16, 32, "fp-armv8 neon", "aarch64.neon.addp.v4i32"),
}
_SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-darwin", "windows": "pc-windows-msvc"}

ISAS = tuple(_LEVELS)
SYSTEMS = tuple(_SYSTEMS)


@dataclass(frozen=True)
class Target:
    """A machine to compile for. `features` alone says what code may use; `cpu` only tunes it."""

    isa: str
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return _LEVELS[self.isa].vector_bytes

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return _LEVELS[self.isa].registers

    @property
    def is_x86(self) -> bool:
        return _LEVELS[self.isa].architecture == "x86_64"

    @property
    def baseline_cpu(self) -> str:
        """LLVM's name for the weakest CPU of this architecture, to which `features` are added.

        Naming the real CPU would also switch on features that a hypervisor has masked.
        """
        return _LEVELS[_isas_of(_LEVELS[self.isa].architecture)[0]].cpu

    @property
    def attributes(self) -> str:
        """IR attributes for every function: no library calls, and vectors of the full width."""
        bits = 8 * self.vector_bytes
        return (
            f'nounwind "no-builtins" "tune-cpu"="{self.cpu}" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )

    def has(self, feature: str) -> bool:
        """Whether code may use the feature that LLVM calls `feature`, such as "avx512vnni"."""
        return feature in self.features

    @property
    def pair_sums(self) -> str:
        """The intrinsic that adds neighbouring products of 16-bit numbers. x86's multiplies too."""
        return f"llvm.{_LEVELS[self.isa].pair_sums}"

    @property
    def sums_words(self) -> bool:
        """Whether one instruction multiplies pairs of 16-bit numbers and adds them to a sum."""
        return self.has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")

    @property
    def sums_bytes(self) -> bool:
        """Whether one instruction does the same for four bytes, without saturating."""
        return self.sums_words or self.has("dotprod")

    def lanes(self, dtype: DTypeLike) -> int:
        """How many elements of `dtype` fill a vector register."""
        return self.vector_bytes // np.dtype(dtype).itemsize


def host() -> Target:
    """This machine, held down to the instruction set that FALTUNG_ISA names, if that is lower."""
    return _capped(os.environ.get("FALTUNG_ISA", ""))


def runnable_isas() -> tuple[str, ...]:
    """The instruction sets that this machine runs, weakest first, whatever FALTUNG_ISA says."""
    best = _native().isa
    family = _isas_of(_LEVELS[best].architecture)
    return family[: family.index(best) + 1]


def cross(isa: str, system: str = "linux") -> Target:
    """The plainest machine with instruction set `isa` under "linux", "macos" or "windows"."""
    if isa not in _LEVELS:
        raise ValueError(f"unknown instruction set {isa!r}: choose from {', '.join(ISAS)}")
    if system not in _SYSTEMS:
        raise ValueError(f"unknown system {system!r}: choose from {', '.join(SYSTEMS)}")
    return _plain(isa, f"{_LEVELS[isa].architecture}-{_SYSTEMS[system]}")


def model_name() -> str:
    """The processor's name, for reports."""
    return machine.brand() or _native().cpu


def _isas_of(architecture: str) -> tuple[str, ...]:
    return tuple(isa for isa, level in _LEVELS.items() if level.architecture == architecture)


def _plain(isa: str, triple: str) -> Target:
    level = _LEVELS[isa]
    return Target(isa, triple, level.cpu, frozenset(level.features.split()))


@functools.cache
def _native() -> Target:
    with LLVM_LOCK:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        reported = llvm.get_host_cpu_features()
    return _identify(triple, cpu, frozenset(name for name, on in reported.items() if on))


def _identify(triple: str, cpu: str, features: frozenset[str]) -> Target:
    """The best target for a CPU. `features` is empty where LLVM could not ask for them."""
    family = _isas_of(triple.partition("-")[0].replace("arm64", "aarch64"))
    if not family:
        raise RuntimeError(f"Faltung runs on x86-64 and 64-bit Arm, not on {triple}")
    best, *stronger = (_plain(isa, triple) for isa in family)
    features |= best.features
    if cpu.startswith("apple-m"):
        features |= {"dotprod", "fullfp16"}  # Every M-series chip has these.
    for candidate in stronger:
        if candidate.features <= features:
            best = candidate
    return replace(best, cpu=cpu, features=features)


@functools.cache
def _capped(setting: str) -> Target:
    native, cap = _native(), setting.strip().lower()
    family = _isas_of(_LEVELS[native.isa].architecture)
    if cap and cap not in family:
        raise ValueError(
            f"FALTUNG_ISA={setting!r} is not an instruction set of this processor family: "
            f"choose from {', '.join(family)}"
        )
    return _plain(cap, native.triple) if cap in runnable_isas()[:-1] else native
