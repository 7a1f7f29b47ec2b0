"""Takes the public calls to another processor: to list their kernels, or to run them under QEMU."""

import contextlib
import functools
import mmap
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from faltung.conv import call
from faltung.cpu import executor, memory, plan
from faltung.cpu.executor import Job, Seat
from faltung.cpu.jit import compiler, target
from faltung.cpu.jit.builder import Builder
from faltung.cpu.linkage import BOX_WORDS

TOOLS = ASSEMBLER, LINKER, QEMU = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"
# The guest shares an address space with QEMU, whose own memory lies where this process's does.
SHIFT = 1 << 46
STACK_BYTES = 1 << 16

# System calls: 222 is mmap, 220 clone, 124 sched_yield and 94 exit_group. Waiting for a lock only
# yields, which the executor must bear as it does any early wake-up.
START = """
.macro map address, size, offset  // shared and fixed, from standard input
    ldr x0, =\\address; ldr x1, =\\size; mov x2, 3; mov x3, 0x11; mov x4, 0; ldr x5, =\\offset
    mov x8, 222; svc 0
.endm
.macro hire seat, stack  // a thread that shares memory, files and signal handlers
    ldr x19, =\\seat; ldr x0, =0x50f00; ldr x1, =\\stack; mov x8, 220; svc 0
    cbz x0, worker
.endm
.text
worker: mov x0, x19; b follow
acquire: mov x8, 124; svc 0
release: ret
run: ldr x0, =job; ldr x1, =program; ldr x2, =buffers; bl lead
    mov x3, 0; cbnz x0, run
    mov x8, 94; svc 0
.global _start
_start:
"""


class Foreign(target.Target):
    """Equal to no target of this machine, so the two never share a cached plan."""


def named(name, system="linux"):
    """A target such as "neon+dotprod"."""
    isa, *features = name.split("+")
    plain = target.cross(isa, system)
    return Foreign(isa, plain.triple, plain.cpu, plain.features | set(features))


def executor_ir(function, machine):
    k = Builder(machine, function.__name__, 4)
    function(k)
    return k.module()


@contextlib.contextmanager
def _plans_for(machine, run):
    """Plans are made for `machine`, and handed to `run(program, threads, addresses)`."""

    def keep(self, steps, thread_count, _target=None):
        self.program = plan.StepTable(steps, machine)
        self.threads = min(thread_count, self.program.most_items)
        self.scratch_bytes = self.program.scratch_bytes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "_capped", lambda _: machine)
        patch.setattr(plan.Plan, "__init__", keep)
        patch.setattr(plan.Plan, "run", lambda self, *at: run(self.program, self.threads, at))
        yield


def kernels_of(calls, machine):
    """The native functions that `calls()` would run on a machine."""
    programs = []
    with _plans_for(machine, lambda program, *_: programs.append(program)):
        calls()
    return list(dict.fromkeys(f for program in programs for f in program.functions.values()))


class Emulator:
    """Runs each plan as a static AArch64 program, with the real executor and its workers.

    Every array whose address was taken goes into a file, which the program maps.
    """

    def __init__(self, folder):
        self._folder, self._symbols = Path(folder), {}
        self._arrays = weakref.WeakValueDictionary()
        for function in executor.lead, executor.follow:
            self._compile(function.__name__, executor_ir(function, named("neon")), named("neon"))

    def _compile(self, symbol, ir, machine):
        (self._folder / f"{symbol}.o").write_bytes(compiler.object_code(ir, machine))

    def _symbol(self, function):
        if function not in self._symbols:
            symbol = f"kernel{len(self._symbols)}"
            ir = function.generate().replace(f"@{function.name}(", f"@{symbol}(")
            self._compile(symbol, ir, function.target)
            self._symbols[function] = symbol
        return self._symbols[function]

    def _noted(self, address, array):
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._arrays[id(owner)] = owner
        return address(array)

    @contextlib.contextmanager
    def running(self, name, cpu):
        """Within this, calls run the kernels for a named target on one of QEMU's processors."""
        run = functools.partial(self._run, cpu)
        with _plans_for(named(name), run), pytest.MonkeyPatch.context() as patch:
            noted = functools.partial(self._noted, memory.address)
            for module in memory, call:
                patch.setattr(module, "address", noted)
            yield

    def _source(self, program, threads, addresses, mappings):
        words = list(program.words)
        for at, function in program.functions.items():
            words[at] = self._symbol(function)
        job = [0] * (Job.SEATS + threads * Seat.WORDS)
        job[Job.ACQUIRE], job[Job.RELEASE] = "acquire", "release"
        code, areas = [f"map {start - SHIFT}, {size}, {at}" for start, size, at in mappings], []
        for number in range(threads):
            seat = Job.SEATS + number * Seat.WORDS
            job[seat + Seat.JOB : seat + Seat.MEMORY + 1] = "job", number, f"scratch{number}"
            code += [f"hire job+{8 * seat}, scratch{number}"] * (number > 0)
            # A stack grows down from the scratch, which is full of NaN but for box 0.
            areas.append(f".skip {STACK_BYTES}; .balign 64; scratch{number}:")
            areas.append(f".skip {8 * BOX_WORDS}; .fill {program.scratch_bytes}, 1, 255")
        buffers = [-SHIFT, 0, *(address - SHIFT for address in addresses)]
        tables = {"program": words, "job": job, "buffers": buffers}
        data = [f"{name}: .quad {', '.join(map(str, table))}" for name, table in tables.items()]
        return "\n".join(
            [START, *code, f"mov x3, {threads}; b run", ".data; .balign 64", *data, *areas, ""]
        )

    def _tool(self, *command, **options):
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, timeout=60, check=False, **options
        )
        assert done.returncode == 0, f"{command[0]}: {done.returncode}, {done.stderr.decode()}"

    def _run(self, cpu, program, threads, addresses):
        arrays = sorted((a for a in self._arrays.values() if a.size), key=byte_bounds)
        mappings, places, end = [], [], 0  # Arrays that share a page share a mapping.
        for low, high in map(byte_bounds, arrays):
            if not mappings or low >= mappings[-1][0] + mappings[-1][1]:
                mappings.append([low - low % mmap.PAGESIZE, 0, end])
            start, size, at = mappings[-1]
            mappings[-1][1] = max(size, high - start + -high % mmap.PAGESIZE)
            places.append(at + low - start)
            end = at + mappings[-1][1]

        source = self._source(program, threads, addresses, mappings)
        self._tool(ASSEMBLER, "-o", "start.o", input=source.encode())
        names = {"start", "lead", "follow", *map(self._symbol, program.functions.values())}
        self._tool(LINKER, "--allow-multiple-definition", *(f"{name}.o" for name in sorted(names)))
        with tempfile.TemporaryFile(dir=self._folder) as file:
            image = np.memmap(file, np.uint8, "w+", shape=end)
            copies = [
                np.ndarray(
                    a.shape, a.dtype, image, at + a.ctypes.data - byte_bounds(a)[0], a.strides
                )
                for a, at in zip(arrays, places, strict=True)
            ]
            for array, copy in zip(arrays, copies, strict=True):
                copy[...] = array
            self._tool(QEMU, "-cpu", cpu, "a.out", stdin=file)
            for array, copy in zip(arrays, copies, strict=True):
                if array.flags.writeable:
                    array[...] = copy
