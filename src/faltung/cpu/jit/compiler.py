"""From LLVM IR text to the address of machine code, by way of a memory cache and a disk cache."""

import contextlib
import functools
import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from faltung.cpu.jit import cache
from faltung.cpu.jit.target import LLVM_LOCK, Target


@dataclass
class Statistics:
    """Kernels that this process compiled, kernels that it loaded from disk, and the time of all."""

    compiled: int = 0
    loaded: int = 0
    seconds: float = 0.0


def _source_digest(package: Path) -> str:
    """A hash of all the Python that decides what code a key stands for."""
    paths = [
        *package.glob("cpu/**/*.py"),
        *package.glob("winograd/**/*.py"),
        *package.glob("schedule/records.py"),
        *package.glob("*.py"),
    ]
    # With no source to read, as in a frozen application, no earlier entry is known to be fresh.
    digest = hashlib.sha256(b"" if paths else os.urandom(16))
    for path in sorted(paths):
        digest.update(path.name.encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


statistics = Statistics()

# Taken at import: after an upgrade under a running process, the files are no longer its code.
_SOURCE_DIGEST = _source_digest(Path(__file__).parents[2])
_addresses: dict[tuple[str, str, Target], int] = {}

# Calls out of an object go through a table that llvmlite's memory manager reserves no room for,
# and it aborts the process unless the table fits in a writable page that the object has anyway.
_WRITABLE_PAGE = "\n@faltung.writable_page = global i8 0"


def load(name: str, key: str, target: Target, generate: Callable[[], str]) -> int:
    """The address of function `name` in the IR that `generate` returns, valid until exit.

    `key` must cover every value that the IR depends on, other than `target` and the generator's
    source. `generate` is called only if neither cache has the code. This machine must be able to
    run `target`.
    """
    identity = (name, key, target)
    if address := _addresses.get(identity):
        return address
    with LLVM_LOCK:
        if identity not in _addresses:
            start = time.perf_counter()
            _addresses[identity] = _load_or_compile(name, key, target, generate)
            statistics.seconds += time.perf_counter() - start
        return _addresses[identity]


def object_code(ir: str, target: Target) -> bytes:
    """The object file that `ir` compiles to: Mach-O for macOS and ELF elsewhere."""
    with _optimised(ir, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(ir: str, target: Target) -> str:
    """The assembly listing that `ir` compiles to."""
    with _optimised(ir, target) as (machine, module):
        return str(machine.emit_assembly(module))


def undefined_symbols(code: bytes) -> list[str]:
    """The names that an object file from `object_code` needs from outside itself."""
    names = _elf_imports(code) if code.startswith(b"\x7fELF") else _macho_imports(code)
    return sorted(set(names) - {"", "_GLOBAL_OFFSET_TABLE_"})  # The linker makes that table.


def _load_or_compile(name: str, key: str, target: Target, generate: Callable[[], str]) -> int:
    versions = (_SOURCE_DIGEST, llvmlite.__version__, llvm.llvm_version_info)
    machine = (target.isa, target.triple, target.cpu, sorted(target.features))
    disk_key = repr((name, key, versions, machine))
    if code := cache.read(disk_key):
        address = _link(name, code, target)
        statistics.loaded += 1
        return address
    code = object_code(generate(), target)
    address = _link(name, code, target)
    cache.write(disk_key, code)
    statistics.compiled += 1
    return address


@functools.cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # Without it, inline assembly aborts the process.


def _target_machine(target: Target) -> llvm.TargetMachine:
    _start_llvm()
    triple, model = target.triple, {"codemodel": "small", "reloc": "pic"}
    if "windows" in triple:
        # MCJIT needs ELF there. llvmlite asks for it itself, but only on Windows and only under
        # the default code model.
        triple, model = (triple if os.name == "nt" else f"{triple}-elf"), {}
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.baseline_cpu, features=features, opt=2, jit=True, **model
    )


@contextlib.contextmanager
def _optimised(ir: str, target: Target) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    """Parse, verify and optimise `ir`, in a context of its own so that nothing accumulates."""
    with (
        LLVM_LOCK,
        _target_machine(target) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(ir + _WRITABLE_PAGE, context) as module,
        machine.target_data as layout,
    ):
        module.triple = machine.triple
        module.data_layout = str(layout)
        module.verify()
        _run_passes(module, machine)
        yield machine, module


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Tidy IR that is already vectorised and unrolled.

    llvmlite offers neither loop-invariant code motion nor early CSE as a pass of its own, and
    level 1 is the shortest stock pipeline with both.
    """
    with llvm.create_pipeline_tuning_options(speed_level=1) as options:
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()  # Running one twice aborts the process.
            passes.run(module, builder)
            # `close` reaches an empty `_dispose` of another base class, and leaks the pipeline.
            llvm.NewPassManager._dispose(passes)
            passes.detach()


def _link(name: str, code: bytes, target: Target) -> int:
    """Map `code` into this process for good, and return the address of its function `name`.

    Each object gets an engine to itself, so the names of different kernels cannot clash.
    """
    placeholder, machine = llvm.parse_assembly(""), _target_machine(target)
    # llvmlite's memory manager keeps code and constants together, as the small code model needs.
    # Windows has the large model, and keeps llvmlite's own choice.
    use_lmm = None if os.name == "nt" else True
    with llvm.create_mcjit_compiler(placeholder, machine, use_lmm) as engine:
        engine.remove_module(placeholder)  # Otherwise the engine would compile it.
        placeholder.close()
        # MCJIT would link these to address 0 without a word.
        if missing := [s for s in undefined_symbols(code) if not llvm.address_of_symbol(s)]:
            raise RuntimeError(f"kernel {name} needs {', '.join(missing)}, which is not defined")
        with llvm.ObjectFileRef.from_data(code) as file:
            engine.add_object_file(file)
        engine.finalize_object()
        address = int(engine.get_function_address(name))
        if not address:
            raise RuntimeError(f"the generated code defines no function {name}")
        engine.detach()  # Never freed: worker threads may run the code while Python shuts down.
    return address


def _elf_imports(code: bytes) -> Iterator[str]:
    """Undefined names in a little-endian ELF64 object."""
    table, count = struct.unpack_from("<40xQ12xH", code)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[table : table + 64 * count]))
    for kind, start, size, link in sections:
        if kind == 2:  # SHT_SYMTAB, which links to the section with its names.
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if section == 0:  # SHN_UNDEF
                    yield _string_at(code, sections[link][1] + name)


def _macho_imports(code: bytes) -> Iterator[str]:
    """Undefined names in a 64-bit Mach-O object, less the underscore that the format adds."""
    (commands,) = struct.unpack_from("<16xI", code)
    position = 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, position)
        if kind == 2:  # LC_SYMTAB
            start, count, names = struct.unpack_from("<III", code, position + 8)
            for name, flags in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                if flags & 0x0E == 0:  # N_UNDF
                    yield _string_at(code, names + name).removeprefix("_")
        position += size


def _string_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
