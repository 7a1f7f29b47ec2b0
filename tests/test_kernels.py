"""The generated code for every instruction set, and what it does to its scratch memory."""

import dataclasses
import functools
import re
import sys

import numpy as np
import pytest
from helpers import run_script
from network_helpers import make

import faltung as fl
from faltung.cpu import executor
from faltung.cpu.convolution import Convolution, WeightGradient, describe_cpu, layer_epilogue
from faltung.cpu.jit import compiler
from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.target import ISAS, SYSTEMS, cross
from faltung.cpu.jit.values import Type
from faltung.cpu.plan import Program
from faltung.cpu.views import View, dense_strides
from faltung.graph.fusion import fuse
from faltung.graph.segments import trace_segment
from faltung.graph.trace import Tensor
from faltung.notation import parse_workload
from faltung.runtime.lowering import Lowering, Options
from faltung.schedule import choose

FLOAT = np.dtype(np.float32)
# Between them these use every kernel, with and without masks, and each way of copying.
LAYERS = {
    "direct": ("1x64x28x28,k64,3x3,p1", "direct", "NCHW"),
    "narrow": ("1x3x64x64,k24,7x7,s2,p3", "direct", "NCHW"),
    "im2col": ("1x64x28x28,k64,3x3,p1", "im2col", "NHWC"),
    "depthwise": ("1x64x28x28,3x3,p1,g64", "direct", "NHWC"),
    "winograd": ("4096x64x256x256,k64,3x3,p1", "winograd6", "NHWC"),
}
NETWORK = """network (float[2, 19, 12, 12] x) => (float[2, 19, 6, 6] y) {
    a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
    b = Resize<mode = "linear">(a, , scales)
    c = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)
    d = MatMul(c, a)
    e = Softmax(d)
    f = GlobalAveragePool(c)
    g = Erf(e)
    y = Mul(f, g)
}"""
GRADIENTS = {
    "gradient": ("8x40x28x28,k70,3x3,p1", "winograd4"),  # with the direct one as its fallback
    "depthwise gradient": ("8x67x28x28,3x3,p1,g67", "direct"),
}
FAMILIES = [*LAYERS, *GRADIENTS, "network"]
KERNELS = {
    *("pool", "resample", "matmul", "reduce", "elementwise"),
    *("copy", "copy_with_border", "gather_patches", "list_lines", "pack_direct", "pack_winograd"),
    *("direct", "depthwise", "survey", "winograd", "repair"),
    *("direct_gradient", "depthwise_gradient", "transform_tiles", "multiply_tiles", "finish_tiles"),
}
STACK_VECTOR = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b[qds]\d+, \[sp")
PRODUCT = re.compile(r"\b(vfmadd\w+ps|mulps|fmla)\b")


def dense(slot, shape, order="NHWC"):
    strides = dense_strides(tuple(shape["NHWC".index(axis)] for axis in order))
    return View(slot, shape, tuple(strides[order.index(axis)] for axis in "NHWC"), FLOAT)


def network_functions(target):
    """Those of a network with no weights to pack ahead, so that nothing has to run."""
    model = make(NETWORK, scales=np.float32([1, 1, 2, 2]))
    graph = fl.load(model).graph
    x = Tensor((2, 19, 12, 12), FLOAT)
    traced = trace_segment(graph, graph.nodes, 0, {"x": x}, ["y"])
    y = traced.live["y"]
    given, result = (
        View(slot, t.shape, dense_strides(t.shape), FLOAT) for slot, t in ((1, x), (2, y))
    )
    lowering = Lowering(
        fuse(traced.calls, [y]), {x: given}, [(y, result)], Options(target, 2, "auto")
    )
    steps = [step for piece in lowering.pieces for step in piece.steps]
    return list(dict.fromkeys(Program(steps, target).functions.values()))


def gradient_program(text, algorithm, target, order="NHWC"):
    """The weight gradient of a layer, and its steps."""
    workload = parse_workload(text)
    kernels = WeightGradient(workload, FLOAT, target, algorithm)
    x, dy = dense(0, workload.input_shape, order), dense(1, workload.output_shape, order)
    workspace, dw = View.flat(kernels.workspace_bytes, FLOAT, 2), dense(3, workload.weight_shape)
    return kernels, Program(kernels.steps(x, dy, workspace, dw, 2), target)


def functions(layer, target):
    """The native functions that pack and run one of the layers, or that run the small network."""
    if layer == "network":
        return network_functions(target)
    if layer in GRADIENTS:
        return list(
            dict.fromkeys(gradient_program(*GRADIENTS[layer], target)[1].functions.values())
        )
    text, algorithm, order = LAYERS[layer]
    workload = parse_workload(text)
    cpu = dataclasses.replace(describe_cpu(target), l1_bytes=32 << 10, l2_bytes=1 << 20)
    kernels = Convolution(workload, FLOAT, target, choose(workload, FLOAT, cpu, algorithm))
    x, y = dense(0, workload.input_shape, order), dense(1, workload.output_shape, order)
    w, packed = dense(2, workload.weight_shape), View.flat(kernels.packed_bytes, FLOAT, 3)
    epilogue = layer_epilogue(FLOAT, activation="relu")
    steps = kernels.pack(w, packed, 2) + kernels.steps(x, w, packed, y, epilogue, 2)
    return list(Program(steps, target).functions.values())


@functools.cache
def listing(function):
    return compiler.assembly(function.generate(), function.target)


def executor_ir(function, target):
    k = Builder(target, function.__name__, 4)
    function(k)
    return k.module()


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


def tile_loops(assembly, product=PRODUCT):
    """The loops of one basic block that both multiply and fetch weights ahead."""
    blocks = re.findall(r"(?ms)^(\.LBB\w+):(.*?)(?=^\.L)", assembly)
    loops = [body[: body.index(f"{label}\n")] for label, body in blocks if f"{label}\n" in body]
    return [loop for loop in loops if product.search(loop) and re.search("prefetch|prfm", loop)]


def test_the_layers_cover_the_kernels():
    used = {f.kernel.__name__ for layer in FAMILIES for f in functions(layer, cross("avx2"))}
    assert used >= KERNELS


@pytest.mark.parametrize("layer", FAMILIES)
@pytest.mark.parametrize("name", ISAS)
def test_kernels_compile_without_imports_or_large_frames(name, layer):
    target = cross(name)
    for function in functions(layer, target):
        code = compiler.object_code(function.generate(), target)
        assert compiler.undefined_symbols(code) == [], function.name
        assert largest_frame(listing(function)) < 4096, function.name


@pytest.mark.parametrize("layer", ["direct", "narrow", "winograd"])
@pytest.mark.parametrize("name", ISAS)
def test_the_register_tile_spills_no_vectors(name, layer):
    (function,) = (
        f for f in functions(layer, cross(name)) if f.kernel.__name__ in ("direct", "winograd")
    )
    loops = tile_loops(listing(function))
    assert len(loops) == 2  # The tile, and the tile with one row fewer.
    for loop in loops:
        assert not STACK_VECTOR.search(loop), loop


@pytest.mark.parametrize("name", ISAS)
def test_the_checks_notice_spills_and_large_frames(name):
    k = Builder(cross(name), "crowded", 1)
    cells = k.parameters[0].cast(Type.of(FLOAT))
    lanes = k.lanes(cells.element)
    vectors = [(cells + i * lanes).load(lanes) for i in range(320)]
    k.call_void(k.parameters[0])
    for i, vector in enumerate(vectors):
        (cells + i * lanes).store(vector)
    assembly = compiler.assembly(k.module(), k.target)
    assert STACK_VECTOR.search(assembly)
    assert largest_frame(assembly) >= 4096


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
