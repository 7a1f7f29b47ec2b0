"""Targets, the compiler and its disk cache."""

import ctypes
import errno
import os
import stat
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from faltung.cpu.jit import cache, compiler, target

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX processes and permissions")
LINUX = "x86_64-unknown-linux-gnu"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FALTUNG_ISA", raising=False)


def loop_ir(machine, body, element="float"):
    """`f(p, n)` replaces each of n vectors `%x` at `p` by the `%y` that `body` computes."""
    vector = f"<{machine.lanes(np.float32)} x {element}>"
    return f"""
    define void @f(ptr %p, i64 %n) {machine.attributes} {{
      %counter = alloca i64
      store i64 0, ptr %counter
      br label %loop
    loop:
      %i = load i64, ptr %counter
      %at = getelementptr inbounds {vector}, ptr %p, i64 %i
      %x = load {vector}, ptr %at, align 4
      {body.replace("VECTOR", vector)}
      store {vector} %y, ptr %at, align 4
      %next = add nsw i64 %i, 1
      store i64 %next, ptr %counter
      %more = icmp slt i64 %next, %n
      br i1 %more, label %loop, label %done
    done:
      ret void
    }}"""


SQUARE_PLUS_3 = "%y = call VECTOR @llvm.fmuladd(VECTOR %x, VECTOR %x, VECTOR splat (float 3.0))"


def constant(value, key=None):
    """Load and call a function that returns `value`."""
    ir = f"define i32 @f() {{ ret i32 {value} }}"
    address = compiler.load("f", key or uuid.uuid4().hex, target.host(), lambda: ir)
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)()


def python(script):
    """Run `script` in a fresh process that has this module as `jit`, and return its words."""
    prelude = f"import runpy, types; jit = types.SimpleNamespace(**runpy.run_path({__file__!r}))\n"
    result = subprocess.run(
        [sys.executable, "-c", prelude + script], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def only_entry():
    (path,) = cache.directory().iterdir()
    return path


def test_isa_setting_is_a_cap_read_on_each_call(monkeypatch):
    native = target.host()
    *lower, best = target.runnable_isas()
    for isa in lower:
        monkeypatch.setenv("FALTUNG_ISA", isa.upper())
        assert (target.host().isa, target.host().features) == (isa, target.cross(isa).features)
    monkeypatch.setenv("FALTUNG_ISA", best)
    assert target.host() == native


def test_bad_names_are_refused(monkeypatch):
    for setting in ("avx3", "neon" if target.host().is_x86 else "avx2"):
        monkeypatch.setenv("FALTUNG_ISA", setting)
        with pytest.raises(ValueError, match=f"FALTUNG_ISA='{setting}'"):
            target.host()
    with pytest.raises(ValueError, match="instruction set 'mmx'"):
        target.cross("mmx", "linux")
    with pytest.raises(ValueError, match="system 'dos'"):
        target.cross("avx2", "dos")
    with pytest.raises(RuntimeError, match="riscv64"):
        target._identify("riscv64-unknown-linux-gnu", "generic", frozenset())


@pytest.mark.parametrize(
    ("triple", "features", "isa"),
    [
        (LINUX, target.cross("avx512").features, "avx512"),
        (LINUX, target.cross("avx512").features - {"avx512bw"}, "avx2"),
        (LINUX, target.cross("avx2").features - {"fma"}, "sse2"),
        (LINUX, frozenset(), "sse2"),
        ("arm64-apple-darwin24.1.0", frozenset(), "neon"),
    ],
)
def test_a_cpu_gets_the_best_isa_that_it_has_in_full(triple, features, isa):
    assert target._identify(triple, "generic", features).isa == isa


def test_features_that_a_hypervisor_masks_are_not_used():
    machine = target._identify(LINUX, "znver5", target.cross("sse2").features)
    listing = compiler.assembly(loop_ir(machine, SQUARE_PLUS_3), machine)
    assert "\tmulps" in listing


def test_wide_vectors_stay_whole_on_cpus_that_prefer_narrow_ones():
    machine = target._identify(LINUX, "skylake-avx512", target.cross("avx512").features)
    listing = compiler.assembly(loop_ir(machine, SQUARE_PLUS_3), machine)
    assert "%zmm" in listing
    assert "%ymm" not in listing


@pytest.mark.parametrize("system", target.SYSTEMS)
@pytest.mark.parametrize("isa", target.ISAS)
def test_every_target_compiles_and_its_imports_are_seen(isa, system):
    machine = target.cross(isa, system)

    def imports(body):
        return compiler.undefined_symbols(compiler.object_code(loop_ir(machine, body), machine))

    assert imports(SQUARE_PLUS_3) == []
    assert imports("%y = fadd VECTOR zeroinitializer, zeroinitializer") == []  # No memset.
    assert imports("%y = call VECTOR @llvm.exp(VECTOR %x)") == ["expf"]


@pytest.mark.parametrize(("isa", "fused"), [("avx2", "\tvfmadd"), ("neon", "\tfmla")])
def test_only_fmuladd_is_fused_and_loops_stay_rolled(isa, fused):
    machine = target.cross(isa)
    apart = "%t = fmul VECTOR %x, %x\n%y = fadd VECTOR %t, %x"
    assert compiler.assembly(loop_ir(machine, SQUARE_PLUS_3), machine).count(fused) == 1
    assert fused not in compiler.assembly(loop_ir(machine, apart), machine)


@pytest.mark.parametrize("isa", target.runnable_isas())
@pytest.mark.parametrize(
    ("body", "meaning"),
    [(SQUARE_PLUS_3, lambda x: x * x + 3), ("%y = call VECTOR @llvm.floor(VECTOR %x)", np.floor)],
    ids=["constant", "library call on sse2"],
)
def test_loaded_code_runs(isa, body, meaning, monkeypatch):
    monkeypatch.setenv("FALTUNG_ISA", isa)
    machine = target.host()
    address = compiler.load("f", body, machine, lambda: loop_ir(machine, body))
    x = np.arange(3 * machine.lanes(np.float32), dtype=np.float32) / 4
    expected = meaning(x)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)(x.ctypes.data, 3)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("ir", "message"),
    [
        ("define void @f() { nonsense }", "parsing error"),
        ("define i32 @f() { %a = add i32 %a, 1\nret i32 %a }", "reference their own value"),
        ("define void @g() { ret void }", "no function f"),
        ("declare void @absent()\ndefine void @f() { call void @absent()\nret void }", "absent"),
    ],
)
def test_faulty_ir_raises_and_is_not_cached(ir, message):
    with pytest.raises(RuntimeError, match=message):
        compiler.load("f", ir, target.host(), lambda: ir)
    assert constant(5, key=ir) == 5


def test_code_may_hold_helpers_tables_and_inline_assembly():
    ir = """
    @table = constant [2 x i32] [i32 11, i32 22]
    define i32 @helper(i32 %i) noinline {
      call void asm sideeffect "nop", ""()
      %at = getelementptr i32, ptr @table, i32 %i
      %value = load i32, ptr %at
      ret i32 %value
    }
    define i32 @f(i32 %i) {
      %value = call i32 @helper(i32 %i)
      ret i32 %value
    }"""
    address = compiler.load("f", ir, target.host(), lambda: ir)
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)(1) == 22


def test_each_pipeline_is_freed(monkeypatch):
    manager, freed = compiler.llvm.NewPassManager, []
    dispose = manager._dispose
    monkeypatch.setattr(manager, "_dispose", lambda self: freed.append(dispose(self)))
    constant(1)
    assert len(freed) == 1


def test_concurrent_first_calls_compile_once():
    before, key = compiler.statistics.compiled, uuid.uuid4().hex
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(constant, [7] * 4, [key] * 4)) == [7] * 4
    assert compiler.statistics.compiled == before + 1


def test_another_process_loads_from_disk():
    key = uuid.uuid4().hex
    constant(1, key)
    script = f"print(jit.constant(2, {key!r}), jit.compiler.statistics.loaded)"
    assert python(script) == ["1", "1"]


@pytest.mark.parametrize("change", ["source", "llvm", "damage"])
def test_stale_or_damaged_code_is_compiled_again(change, monkeypatch):
    monkeypatch.setattr(compiler, "_addresses", {})
    constant(1, "key")
    compiler._addresses.clear()
    if change == "source":
        monkeypatch.setattr(compiler, "_SOURCE_DIGEST", "edited")
    elif change == "llvm":
        monkeypatch.setattr(compiler.llvm, "llvm_version_info", (99, 0, 0))
    else:
        os.truncate(only_entry(), 200)
    assert constant(2, "key") == 2


def test_source_digest_follows_every_generator_file(tmp_path):
    digests = {compiler._source_digest(tmp_path), compiler._source_digest(tmp_path)}
    for name in ("cpu/a.py", "cpu/kernels/b.py", "winograd/c.py", "activations.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        for text in ("x = 1", "x = 2"):
            (tmp_path / name).write_text(text)
            digests.add(compiler._source_digest(tmp_path))
    assert len(digests) == 10
    assert compiler._source_digest(tmp_path) in digests


def fork_during_a_compile():
    """The exit code of a child that compiles, forked while another thread is compiling."""
    started, forking = threading.Event(), threading.Event()

    def generate():
        started.set()
        forking.wait()
        return "define void @f() { ret void }"

    threading.Thread(target=compiler.load, args=("f", "slow", target.host(), generate)).start()
    started.wait()
    os.register_at_fork(before=forking.set)
    if os.fork() == 0:
        threading.Timer(30, os._exit, [1]).start()
        os._exit(ThreadPoolExecutor(1).submit(constant, 42).result())
    return os.waitstatus_to_exitcode(os.wait()[1])


@posix
def test_a_forked_child_and_its_parent_can_both_compile():
    assert python("print(jit.fork_during_a_compile(), jit.constant(3))") == ["42", "3"]


def test_a_thread_may_run_generated_code_while_python_exits():
    script = """
import ctypes, gc, threading
ir = "define void @f(ptr %p) { br label %a\\na: store volatile i8 1, ptr %p\\nbr label %a }"
spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
    jit.compiler.load("f", "spin", jit.target.host(), lambda: ir))
flag = ctypes.c_byte()
gc.collect()
threading.Thread(target=spin, args=(ctypes.byref(flag),), daemon=True).start()
while not flag.value:
    pass
print("spinning")
"""
    assert python(script) == ["spinning"]


def test_any_damage_to_an_entry_is_a_miss():
    cache.write("key", b"line\r\n\x1aend")
    assert cache.read("key") == b"line\r\n\x1aend"
    path = only_entry()
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            assert cache.read("key") is None


def test_an_entry_under_another_name_is_a_miss():
    cache.write("key", b"code")
    only_entry().rename(cache._path("other"))
    assert cache.read("other") is None


@posix
def test_the_cache_is_private_under_any_umask():
    previous = os.umask(0)
    try:
        cache.write("key", b"code")
    finally:
        os.umask(previous)
    paths = (only_entry(), cache.directory(), cache.directory().parent)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o700, 0o700]


@posix
@pytest.mark.parametrize("fault", ["group", "world", "folder", "owner", "link", "pipe"])
def test_entries_that_others_could_have_written_are_a_miss(fault, tmp_path, monkeypatch):
    cache.write("key", b"code")
    path, user = only_entry(), os.geteuid()
    {
        "group": lambda: path.chmod(0o620),
        "world": lambda: path.chmod(0o602),
        "folder": lambda: path.parent.chmod(0o777),
        "owner": lambda: monkeypatch.setattr(os, "geteuid", lambda: user + 1),
        "link": lambda: path.symlink_to(path.rename(tmp_path / "elsewhere")),
        "pipe": lambda: (path.unlink(), os.mkfifo(path, 0o600)),
    }[fault]()
    assert cache.read("key") is None


@pytest.mark.parametrize(
    ("call", "code"), [("tempfile.mkstemp", errno.EROFS), ("pathlib.Path.replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_cache_still_serves_and_keeps_no_litter(call, code, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    cache.write("key", b"code")
    monkeypatch.setattr(call, fail)
    monkeypatch.setattr(os, "utime", fail)
    assert constant(9) == 9
    assert cache.read("key") == b"code"
    assert only_entry() == cache._path("key")


def test_a_cache_folder_that_cannot_exist_is_harmless(monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(Path(__file__, "cache")))
    assert constant(9) == 9


@posix
def test_readers_see_whole_entries_while_others_write():
    versions = [bytes([i]) * 50_000 for i in range(4)]

    def write_and_read(data):
        cache.write("key", data)
        return cache.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions * 25)) <= set(versions)


def test_eviction_takes_the_least_recently_used_and_only_our_own(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 32_000)
    cache.write("favourite", bytes(1000))
    foreign = [cache.directory() / name for name in ("notes.txt", "my.kernel")]
    for path in foreign:
        path.write_bytes(bytes(50_000))
        os.utime(path, (0, 0))
    for i in range(1, 100):
        cache.write(str(i), bytes(1000))
        os.utime(cache._path(str(i)), (i, i))
        if i == 10:
            os.utime(cache._path("favourite"), (0, 0))
            cache.read("favourite")
        assert sum(path.stat().st_size for path in cache.directory().iterdir()) <= 132_000
    assert all(path.exists() for path in foreign)
    kept = [key for key in ("favourite", "1", "60", "80", "99") if cache.read(key)]
    assert kept == ["favourite", "80", "99"]
