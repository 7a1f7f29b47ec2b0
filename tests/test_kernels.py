"""The memory that kernels touch: nothing beyond their arrays and their scratch."""

import sys

import numpy as np
import pytest
from helpers import run_script

from faltung.cpu.convolution import WeightGradient
from faltung.cpu.jit.target import cross
from faltung.cpu.plan import StepTable
from faltung.cpu.views import View, dense_strides
from faltung.notation import parse_workload

FLOAT = np.dtype(np.float32)


def dense(slot, shape, order="NHWC"):
    strides = dense_strides(tuple(shape["NHWC".index(axis)] for axis in order))
    return View(slot, shape, tuple(strides[order.index(axis)] for axis in "NHWC"), FLOAT)


def gradient_program(text, algorithm, target, order="NHWC"):
    """The weight gradient of a layer, and its steps."""
    workload = parse_workload(text)
    kernels = WeightGradient(workload, FLOAT, target, algorithm)
    x, dy = dense(0, workload.input_shape, order), dense(1, workload.output_shape, order)
    workspace, dw = View.flat(kernels.workspace_bytes, FLOAT, 2), dense(3, workload.weight_shape)
    return kernels, StepTable(kernels.steps(x, dy, workspace, dw, 2), target)


needs_guard_pages = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

# Gives each scratch area pages of its own, full of NaN, so that a stray access ends the process.
FENCED_SCRATCH = """
    import functools
    from faltung.cpu import memory, plan, threads

    team = threads.Team(1)
    team._reserve(1, 0)
    # Plans are still cut for many threads, but all their items run on this one.
    threads.run = lambda program, buffers, *_: team.run(program, buffers, 1, 0)

    @functools.cache
    def fenced(scratch):
        return beside_guard_page(np.full(scratch.nbytes, 255, np.uint8), side)

    plan._Layout.offset_bytes = lambda _, scratch: (
        memory.address(fenced(scratch)) - memory.address(team._memory[0])
    )

    def check(x_shape, w_shape, algorithm, threads, **options):
        x, w = small_integers(*x_shape), small_integers(*w_shape)
        x[0, 0, 0, 0] = 1e4  # so that Winograd repairs too
        wanted = expected(x, w, **options)
        layer = fl.Conv2d(w, algorithm=algorithm, threads=threads, **options)
        print(x_shape, w_shape, threads, options, flush=True)
        assert_right(layer(beside_guard_page(x, side)), wanted, algorithm)
"""


@needs_guard_pages
@pytest.mark.parametrize(
    ("algorithm", "inputs", "outputs", "groups", "stride", "dilation"),
    [
        ("direct", 19, 70, 1, 3, 2),
        ("direct", 3, 70, 1, 2, 1),
        ("direct", 4, 480, 2, 1, 1),
        ("direct", 19, 19, 19, 1, 1),
        ("direct", 19, 19, 19, 3, 1),
        ("im2col", 10, 140, 2, 2, 1),
        ("winograd6", 19, 70, 1, 1, 1),
        ("winograd4", 10, 140, 2, 2, 3),
    ],
)
def test_kernels_stay_inside_each_scratch_area(
    algorithm, inputs, outputs, groups, stride, dilation
):
    loop = f"""
    rng = np.random.default_rng(0)
    for number in range(60):
        side = ("end", "start")[number % 3 == 0]
        padding = tuple(map(tuple, rng.choice([0, 0, 1, 2, 9], (2, 2)).tolist()))
        sizes = [max(2 * {dilation} + 1 - sum(p), 1) + int(rng.integers(14)) for p in padding]
        check(
            (1 + number % 2, {inputs}, *sizes), ({outputs}, {inputs // groups}, 3, 3),
            {algorithm!r}, int(rng.choice([1, 3, 7])),
            padding=padding, stride={stride}, dilation={dilation}, groups={groups},
        )
    """
    run_script(FENCED_SCRATCH + loop)


@needs_guard_pages
def test_an_item_with_fewer_groups_than_others_reads_only_its_own_planes():
    loop = """
    side = "end"
    for outputs in range(32, 513, 32):
        for count in 3, 5, 7:
            check((1, 4, 3, 3), (outputs, 2, 9, 9), "direct", count, padding=4, groups=2)
    """
    run_script(FENCED_SCRATCH + loop)


@needs_guard_pages
@pytest.mark.parametrize(
    ("algorithm", "inputs", "outputs", "kernel", "options"),
    [
        ("direct", 19, 70, 3, {"stride": 3, "dilation": 2}),
        ("direct", 3, 70, 3, {"stride": 2}),
        ("direct", 19, 64, 1, {}),
        ("direct", 32, 19, 1, {"stride": 2}),
        ("direct", 19, 38, 3, {"groups": 19}),
        ("winograd6", 19, 70, 3, {}),
        ("winograd4", 10, 140, 5, {"groups": 2, "stride": 2, "dilation": 3}),
    ],
)
def test_gradients_stay_inside_arrays_scratch_and_workspace(
    algorithm, inputs, outputs, kernel, options
):
    loop = f"""
    from faltung.conv import one_shot

    one_shot.workspace = lambda size: beside_guard_page(np.full(size, 255, np.uint8), side)
    rng, options = np.random.default_rng(0), {options}
    span = ({kernel} - 1) * options.get("dilation", 1) + 1
    for number in range(24):
        side, order = ("end", "start")[number % 3 == 0], ("NCHW", "NHWC")[number % 2]
        options["padding"] = rng.choice([0, 0, 0, 1, 2, 9], (2, 2)).tolist()
        sizes = [max(span - sum(p), 2) + int(rng.integers(30)) for p in options["padding"]]
        arrays = gradient_arrays((1 + number % 5, {inputs}, *sizes), {outputs}, {kernel}, **options)
        print(number, sizes, options, flush=True)
        wanted, axes = expected_gradients(*arrays, **options), ["NCHW".index(c) for c in order]
        x, w, dy, dx, dw = (
            beside_guard_page(a.transpose(axes), side).transpose(np.argsort(axes))
            for a in (*arrays, *arrays[:2])
        )
        how = dict(options, algorithm={algorithm!r}, threads=int(rng.choice([1, 3, 7])))
        assert_right(fl.conv2d_grad_input(dy, w, x.shape, out=dx, **how), wanted[0], {algorithm!r})
        assert_right(fl.conv2d_grad_weight(x, dy, w.shape, out=dw, **how), wanted[1], {algorithm!r})
    """
    run_script(FENCED_SCRATCH + loop)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "layer",
    ["k64,3x3,p1", "k256,1x1", "k128,3x3,s2,p1", "3x3,p1,g64", "k64,3x3,d24", "k64,7x7,s4,p3"],
)
def test_the_weight_gradient_needs_bounded_memory(layer, order):
    """Each input takes at least 400 MB."""
    for shape in "512x64x56x56", "1x64x2048x2048", "1x64x50x50000", "1x64x50000x50":
        kernels, program = gradient_program(f"{shape},{layer}", "auto", cross("avx2"), order)
        assert program.scratch_bytes < 20 << 20, shape
        assert kernels.workspace_bytes < 20 << 20, shape
