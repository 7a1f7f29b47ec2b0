"""What a prepared layer keeps, and how calls live with threads, forks and signals."""

import copy
import os
import pickle
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import EXACT, TILES, assert_close, expected, fact, normal, run_script
from numpy.testing import assert_array_equal

import faltung as fl
from faltung.cpu.jit import compiler
from faltung.cpu.jit.target import runnable_isas
from faltung.notation import parse_workload


def kernels_in_memory():
    return compiler.statistics.compiled + compiler.statistics.loaded


def test_a_layer_keeps_its_parameters_and_a_one_shot_call_does_not():
    x, w, bias, alpha = normal(1, 16, 9, 9), normal(16, 16, 3, 3), normal(16), normal(16, seed=1)
    options = {"activation": "prelu", "alpha": alpha}
    conv, before = fl.Conv2d(w, bias, **options), fl.conv2d(x, w, bias, **options)
    for array in w, bias, alpha:
        array[...] *= -2
    assert_close(fl.conv2d(x, w, bias, **options), expected(x, w, bias, **options))
    assert_array_equal(conv(x), before)


def test_each_result_belongs_to_the_caller():
    x, conv = normal(1, 16, 9, 9), fl.Conv2d(normal(16, 16, 3, 3))
    first, second = conv(x), conv(x)
    first *= -1
    assert_array_equal(conv(x), second)
    assert_array_equal(first, -second)


def test_a_pickle_holds_the_layer_but_nothing_of_the_machine(monkeypatch):
    x, w, bias = normal(1, 16, 9, 9), normal(16, 16, 3, 3), normal(16)
    options = {"padding": "same", "activation": "prelu", "alpha": 0.5}
    conv = fl.Conv2d(w, bias, **options)
    fresh, y = pickle.dumps(conv), conv(x)
    assert pickle.dumps(conv) == fresh
    assert_array_equal(copy.deepcopy(conv)(x), y)
    monkeypatch.setenv("FALTUNG_ISA", runnable_isas()[0])
    assert_close(pickle.loads(fresh)(x), expected(x, w, bias, **options))


@pytest.mark.skipif(len(runnable_isas()) < 2, reason="needs two instruction sets")
def test_a_layer_keeps_its_instruction_set_when_the_environment_changes(monkeypatch):
    monkeypatch.setenv("FALTUNG_ISA", runnable_isas()[0])
    w = normal(16, 16, 3, 3)
    conv = fl.Conv2d(w)
    conv(normal(1, 16, 9, 9))
    monkeypatch.setenv("FALTUNG_ISA", runnable_isas()[1])
    for x in normal(1, 16, 9, 9), normal(1, 16, 10, 9), normal(2, 16, 40, 40):
        assert_close(conv(x), expected(x, w))
    assert fact(conv.explain((1, 16, 7, 7)), "kernels").endswith(runnable_isas()[0])


def test_explain_names_the_workload_the_choice_and_its_rivals():
    conv = fl.Conv2d(normal(64, 64, 3, 3), padding=1, layout="NHWC")
    text = conv.explain((2, 56, 40, 64))
    assert parse_workload(fact(text, "workload")) == parse_workload("2x64x56x40,k64,3x3,p1")
    assert fact(text, "algorithm").startswith("winograd F(")
    assert re.search("direct( skipping zeros)?: an estimated", text)  # By instruction set.
    assert fact(conv.explain((1, 8, 8, 64), np.float64), "kernels").startswith("float64")
    assert "OIHW (64, 64, 3, 3) on NHWC" in repr(conv)


@pytest.mark.parametrize("algorithm", [*EXACT, *TILES])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_scratch_does_not_grow_with_the_image(algorithm, layout):
    conv = fl.Conv2d(normal(16, 16, 3, 3), padding=1, layout=layout, algorithm=algorithm)
    for sizes in (1, 256, 256), (1, 4096, 4096), (64, 256, 256), (1, 1, 10**6), (1, 10**6, 1):
        named = dict(zip("NHW", sizes, strict=True), C=16)
        scratch = fact(conv.explain([named[letter] for letter in layout]), "scratch")
        assert int(scratch.split()[0]) < 4 * 2**20


@pytest.mark.parametrize("one_shot", [False, True])
def test_four_threads_make_their_first_calls_at_once(one_shot):
    images = [normal(1, 32, 30 + n // 2, 30, seed=n) for n in range(4)]
    weights = [normal(32, 32, 3, 3, seed=n * one_shot) for n in range(4)]
    conv, start = fl.Conv2d(weights[0], threads=2), threading.Barrier(4)

    def calls(x, w):
        start.wait()
        return [fl.conv2d(x, w, threads=2) if one_shot else conv(x) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(calls, images, weights))
    for x, w, ys in zip(images, weights, results, strict=True):
        assert {y.tobytes() for y in ys} == {fl.conv2d(x, w, threads=1).tobytes()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_calls_computes_and_exits():
    run_script("""
        import os, signal, sys, threading

        x, w = normal(1, 32, 40, 40), normal(32, 32, 3, 3)
        conv, done = fl.Conv2d(w, threads=2), threading.Event()
        y = conv(x)

        def keep_busy():
            while not done.is_set():
                conv(x)

        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for rows in range(10, 15):
            if not (child := os.fork()):
                signal.alarm(60)
                assert np.array_equal(conv(x), y)
                assert np.array_equal(fl.conv2d(x, w, threads=2), y)
                assert_close(conv(x[:, :, :rows]), y[:, :, : rows - 2])
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        busy.join()
        assert np.array_equal(conv(x), y)
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")
def test_ctrl_c_stops_a_long_call_and_the_layer_still_works():
    run_script("""
        import os, signal, threading, time

        signal.signal(signal.SIGINT, signal.default_int_handler)
        w, small = normal(16, 1024, 15, 15), normal(1, 16, 16, 1024)
        # Teraflops of work, on an input that takes no memory.
        x = np.broadcast_to(small[:, :1, :1], (1, 1024, 1024, 1024))
        for threads in 1, 2:
            conv = fl.Conv2d(w, layout="NHWC", algorithm="direct", threads=threads)
            before, out = conv(small), np.zeros((1, 1010, 1010, 16), np.float32)

            def interrupt_once_it_has_begun():
                while not out[0, 0, 0, 0]:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt_once_it_has_begun, daemon=True).start()
            try:
                conv(x, out=out)
                raise SystemExit("the call was not interrupted")
            except KeyboardInterrupt:
                written = np.count_nonzero(out)
            assert written < out.size // 2
            assert np.array_equal(conv(small), before)
            assert np.count_nonzero(out) == written
    """)


@pytest.mark.slow
@pytest.mark.parametrize("new_layers", [False, True])
def test_memory_and_compiles_level_off(new_layers):
    rng, conv = np.random.default_rng(0), fl.Conv2d(normal(32, 32, 3, 3), padding=1)

    def thousand_calls():
        for height, width, inputs, outputs in rng.integers(1, 100, (1000, 4)):
            if new_layers:
                fl.conv2d(
                    normal(1, inputs, height, width), normal(outputs, inputs, 3, 3), padding=1
                )
            else:
                conv(normal(1, 32, height, width))
        return tracemalloc.get_traced_memory()[0], kernels_in_memory()

    start = kernels_in_memory()
    tracemalloc.start()
    try:
        (memory, kernels), (later_memory, later_kernels) = thousand_calls(), thousand_calls()
    finally:
        tracemalloc.stop()
    assert later_memory - memory < 8 * 2**20
    assert later_kernels - kernels <= 2 + (kernels - start) // 4
