"""The machine code of every kernel, for every instruction set and system. Nothing here runs it."""

import functools
import importlib
import inspect
import pkgutil
import re

import numpy as np
import pytest
from families import FAMILIES
from foreign import executor_ir, kernels_of, named

import faltung as fl
from faltung.cpu import executor, kernels
from faltung.cpu.checksum import Checksum
from faltung.cpu.jit import compiler
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.target import ISAS, SYSTEMS, cross
from faltung.cpu.jit.values import FLOAT32

# Systems differ only in calling convention and object format, so x86's sets take one each. Windows
# gets the widest vectors, since it saves the most registers and limits the frame.
MACHINES = [
    ("sse2", "macos"),
    ("avx2", "linux"),
    ("avx512+avx512vnni", "windows"),
    *(("neon+dotprod", system) for system in SYSTEMS),
]
TILED = {"direct", "winograd", "repair", "matmul", "direct_gradient", "multiply_tiles"}
STACK_VECTOR = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b[qds]\d+, \[sp")
PRODUCT = re.compile(r"\b(vfmadd\w+ps|mulps|fmla)\b")
ANY_PRODUCT = re.compile(rf"{PRODUCT.pattern}|pmaddwd|vpdp|sdot|smull")


def every_call():
    for family in FAMILIES.values():
        family()
    Checksum([64], 1)([0])
    # Only tensors beyond the last cache are fetched ahead. These pages are never touched.
    fl.conv2d(
        np.empty((1, 4096, 4096, 16), np.float32),
        np.ones((16, 16, 1, 1), np.float32),
        layout="NHWC",
    )


@functools.cache
def functions(name, system):
    """The first form of each kernel, and all forms of the direct one, which has the most code."""
    found = {}
    for function in kernels_of(every_call, named(name, system)):
        product = dict(function.signature).get("product")
        kind = function.kernel.__name__ == "direct" and product[3:4] + product[-1:]
        found.setdefault((function.kernel, kind), function)
    return list(found.values())


@functools.cache
def listing(function):
    return compiler.assembly(function.generate(), function.target)


def imports(assembly):
    """The symbols that a listing calls, jumps to or takes the address of, but does not define."""
    used = re.findall(r"(?m)^\s+(?:callq|jmp|bl|b|movabsq)\s+[*$]?([A-Za-z_.][\w.$]*)", assembly)
    used += re.findall(r":got:([\w.$]+)", assembly)
    return set(used) - set(re.findall(r"(?m)^([\w.$]+):", assembly))


def largest_frame(assembly):
    """An upper bound on any function's frame: all it pushes and reserves, and its realignment."""
    frames = []
    for body in re.split(r"(?m)^\w+:", assembly):
        taken = re.findall(r"(?:subq\s+\$|andq\s+\$-|addq\s+\$-)(\d+), %rsp", body)
        taken += re.findall(r"\[sp, #-(\d+)\]!", body)
        reserved = re.findall(r"sub\s+\w+, sp, #(\d+)(, lsl #12)?", body)
        taken += [int(count) << 12 * bool(shifted) for count, shifted in reserved]
        frames.append(sum(map(int, taken)) + 8 * body.count("pushq"))
    return max(frames)


def inner_loops(assembly, product):
    """The loops of one basic block that multiply."""
    blocks = re.findall(r"(?ms)^(\.?LBB\w+):(.*?)(?=^\.?L|\Z)", assembly)
    loops = [body[: body.index(f"{label}\n")] for label, body in blocks if f"{label}\n" in body]
    return [loop for loop in loops if product.search(loop)]


def tile_loops(assembly, product=PRODUCT):
    """Those that also fetch weights ahead."""
    return [loop for loop in inner_loops(assembly, product) if re.search("prefetch|prfm", loop)]


def is_kernel(function):
    """Whether a function takes a builder, a region, and nothing else by position."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p.annotation for p in parameters if p.kind != p.KEYWORD_ONLY]
    return positional == ["Builder", "Region"] and len(parameters) > 2


@pytest.mark.parametrize(("name", "system"), MACHINES)
def test_the_calls_cover_every_kernel(name, system):
    """A new kernel needs a call in `families`."""
    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    written = {
        function
        for module in modules
        for _, function in inspect.getmembers(
            importlib.import_module(module.name), inspect.isfunction
        )
        if is_kernel(function)
    }
    assert written == {function.kernel for function in functions(name, system)}


@pytest.mark.parametrize(("name", "system"), MACHINES)
def test_kernels_have_no_imports_or_large_frames(name, system):
    for function in functions(name, system):
        assert not imports(listing(function)), function.name
        assert largest_frame(listing(function)) < 4096, function.name


@pytest.mark.parametrize(("name", "system"), MACHINES)
def test_inner_loops_spill_no_vectors(name, system):
    for function in functions(name, system):
        kernel, loops = function.kernel.__name__, inner_loops(listing(function), ANY_PRODUCT)
        # A register tile comes twice: whole, and with one row fewer.
        least = 2 if kernel in TILED else kernel == "planar"
        assert len(loops) >= least, kernel
        if (kernel, name) == ("planar", "sse2"):
            continue  # Five rows of taps spill one weight, but share far more loads than that adds.
        for loop in loops if least else []:
            assert not STACK_VECTOR.search(loop), f"{kernel}: {loop}"


def test_arm_has_taller_tiles_and_multiplies_by_element():
    direct = next(f for f in functions("neon+dotprod", "linux") if f.kernel.__name__ == "direct")
    loop = max(tile_loops(listing(direct)), key=len)
    assert len(re.findall(r"fmla\s.*\.s\[0\]", loop)) == loop.count("fmla") == 9 * 3


@pytest.mark.parametrize(("name", "system"), MACHINES)
def test_the_checks_notice_imports_spills_and_large_frames(name, system):
    k = Builder(named(name, system), "crowded", 1)
    cells, lanes = k.parameters[0].cast(FLOAT32), k.lanes(FLOAT32)
    vectors = [(cells + i * lanes).load(lanes) for i in range(320)]
    k.call_void("elsewhere")
    for i, vector in enumerate(vectors):
        (cells + i * lanes).store(vector)
    assembly = compiler.assembly(k.module(), k.target)
    assert "elsewhere" in {symbol.lstrip("_") for symbol in imports(assembly)}
    assert STACK_VECTOR.search(assembly)
    # Windows leaves a large frame to a function of its own.
    assert "__chkstk" in imports(assembly) or largest_frame(assembly) >= 4096


@pytest.mark.parametrize("function", [executor.lead, executor.follow])
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", ISAS)
def test_the_executor_compiles_for_every_system(name, system, function):
    target = cross(name, system)
    ir = executor_ir(function, target)
    assert compiler.undefined_symbols(compiler.object_code(ir, target)) == []
    assert largest_frame(compiler.assembly(ir, target)) < 4096


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_clock_on_arm_is_open_to_user_space(system):
    """The cycle counter, PMCCNTR_EL0, traps there; without any clock, Ctrl-C would have to wait."""
    target = cross("neon", system)
    assembly = compiler.assembly(executor_ir(executor.lead, target), target)
    assert set(re.findall(r"mrs\s+\w+, (\w+)", assembly.lower())) == {"cntvct_el0", "fpcr"}
