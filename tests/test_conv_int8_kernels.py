"""The integer kernels' code for every instruction set, and the memory that they touch."""

import dataclasses
import re

import numpy as np
import pytest
from helpers import expected_sums, fact, random_bytes, run_script
from test_kernel_code import STACK_VECTOR, imports, largest_frame, tile_loops
from test_kernels import FENCED_SCRATCH, dense, needs_guard_pages

import faltung as fl
from faltung.cpu.convolution import IntegerConvolution, IntegerWeights
from faltung.cpu.convolution.calibrated import CalibratedConvolution, Calibration
from faltung.cpu.jit import compiler
from faltung.cpu.jit.target import cross, host, runnable_isas
from faltung.cpu.kernels.epilogue import Epilogue, Operand
from faltung.cpu.plan import StepTable, View
from faltung.elementwise import Program
from faltung.notation import parse_workload

# The instructions that multiply bytes, and 16-bit numbers.
TARGETS = {
    "sse2": ("pmaddwd", "pmaddwd"),
    "avx2": ("vpmaddwd", "vpmaddwd"),
    "avx2+avxvnni": ("vpdpbusd", "vpdpwssd"),
    "avx512": ("vpmaddwd", "vpmaddwd"),
    "avx512+avx512vnni": ("vpdpbusd", "vpdpwssd"),
    "neon": ("smull|smlal", "smull|smlal"),
    "neon+dotprod": ("sdot", "smull|smlal"),
}
LAYERS = {
    "direct": "1x64x28x28,k64,3x3,p1",
    "winograd4": "1x64x28x28,k64,3x3,p1",
    "calibrated": "1x64x28x28,k64,3x3,p1",
    "auto": "1x67x28x28,3x3,p1,g67",
}


def target_named(name):
    isa, *features = name.split("+")
    return dataclasses.replace(cross(isa), features=cross(isa).features | set(features))


def check_code(name):
    """Compile each kind of integer layer, from int8 to uint8."""
    target = target_named(name)
    one, zero_point = (View.of(np.ones((1, 1, 1, 1), dtype)) for dtype in (np.float32, np.int8))
    for algorithm, text in LAYERS.items():
        workload = parse_workload(text)
        weights = IntegerWeights(np.ones(workload.weight_shape, np.int8), np.array(0))
        if algorithm == "calibrated":
            calibration = Calibration(4, np.zeros((6, 6, 2)), np.int8(1))
            kernels = CalibratedConvolution(workload, weights, target, calibration)
        else:
            kernels = IntegerConvolution(workload, weights, target, algorithm)
        x = dense(0, workload.input_shape)._replace(dtype=np.dtype(np.int8))
        y = dense(1, workload.output_shape)._replace(dtype=np.dtype(np.uint8))
        w = dense(2, workload.weight_shape)._replace(dtype=kernels.algorithm.dtype)
        operands = (Operand.of(one.broadcast(y.shape)),) * 3
        formula = Program((("quantize", (0, 1, 2, 3)),))
        steps = kernels.steps(
            x, w, w, y, Epilogue(formula, operands, kernels.offset(zero_point)), 2
        )
        steps += kernels.pack(w, w, 2) if algorithm != "calibrated" else []
        product, loops = re.compile(TARGETS[name][algorithm == "winograd4"]), []
        for function in dict.fromkeys(StepTable(steps, target).functions.values()):
            assembly = compiler.assembly(function.generate(), target)
            assert not imports(assembly), function.name
            assert largest_frame(assembly) < 4096, function.name
            if function.kernel.__name__ in ("direct", "winograd"):
                loops += tile_loops(assembly, product)
        assert len(loops) == (0 if algorithm == "auto" else 2), algorithm
        for loop in loops:
            assert not STACK_VECTOR.search(loop), f"{algorithm}: {loop}"


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile_to_the_best_products_without_imports_or_spills(name):
    """LLVM ends the process over an instruction that the target lacks."""
    run_script(f"from test_conv_int8_kernels import check_code; check_code({name!r})")


@needs_guard_pages
@pytest.mark.parametrize("name", runnable_isas()[-2:])
def test_kernels_stay_inside_arrays_and_scratch(name, monkeypatch):
    monkeypatch.setenv("FALTUNG_ISA", name)
    loop = """
    rng = np.random.default_rng(0)
    for algorithm, inputs, outputs, kernel, options in [
        ("direct", 35, 21, 3, {}),
        ("direct", 35, 21, 1, {"stride": 2}),
        ("direct", 3, 21, 5, {"stride": 2}),
        ("direct", 19, 19, 3, {"groups": 19}),
        ("direct", 38, 42, 3, {"groups": 2}),
        ("im2col", 35, 21, 3, {}),
        ("winograd4", 35, 21, 3, {}),
        ("calibrated", 35, 21, 3, {}),
    ]:
        w = random_bytes(outputs, inputs // options.get("groups", 1), kernel, kernel, dtype=np.int8)
        for number in range(12):
            side, order = ("end", "start")[number % 3 == 0], ("NCHW", "NHWC")[number % 2]
            axes, dtype = ["NCHW".index(c) for c in order], (np.uint8, np.int8)[number // 6]
            options |= {"padding": int(rng.integers(3)), "x_zero_point": 5}
            x = random_bytes(1, inputs, *rng.integers(5, 15, 2).tolist(), dtype=dtype)
            print(algorithm, x.shape, w.shape, side, order, options, flush=True)
            how = dict(options, threads=int(rng.choice([1, 3, 7])))
            if algorithm == "calibrated":
                how |= {"w_scale": 1, "x_scale": 1, "y_scale": 5000, "samples": [x]}
                run = fl.QuantizedConv2d(w, winograd="calibrated", **how)
                wanted = run(x)
            else:
                run = functools.partial(fl.conv2d_int8, w=w, algorithm=algorithm, **how)
                wanted = expected_sums(x, w, **options).astype(np.int32)
            x, y = (
                beside_guard_page(a.transpose(axes), side).transpose(np.argsort(axes))
                for a in (x, ~wanted)
            )
            np.testing.assert_array_equal(run(x, out=y), wanted)
    """
    run_script(FENCED_SCRATCH + loop)


@pytest.mark.parametrize("name", ["avx2+avxvnni", "avx512"])
def test_targets_that_no_cap_selects_give_the_same_bits(name, monkeypatch):
    """Calibrated Winograd multiplies bytes on one of these, and 16-bit numbers on the other."""
    target = dataclasses.replace(target_named(name), triple=host().triple)
    if not target.features <= host().features:
        pytest.skip(f"this CPU does not run {name}")
    x, w = random_bytes(2, 35, 9, 11), random_bytes(21, 35, 3, 3, dtype=np.int8)
    how = {"w_scale": 1, "x_scale": 1, "y_scale": 5000, "winograd": "calibrated", "samples": [x]}
    wanted = fl.QuantizedConv2d(w, algorithm="winograd4", **how)(x)
    monkeypatch.setattr("faltung.conv.options.host", lambda: target)
    layer = fl.QuantizedConv2d(w, algorithm="winograd4", **how)
    assert fact(layer.explain(x.shape), "kernels").startswith("int8" if "+" in name else "int16")
    np.testing.assert_array_equal(layer(x), wanted)
    for algorithm in "direct", "winograd4":
        y = fl.conv2d_int8(x, w, algorithm=algorithm)
        np.testing.assert_array_equal(y, expected_sums(x, w))
