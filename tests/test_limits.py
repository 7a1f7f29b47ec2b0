"""Past a limit the refusal is quick, and below it the work grows in step with the model."""

import gc
import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
from helpers import normal, run_script, small_integers
from network_helpers import classifier, make
from numpy.testing import assert_array_equal
from onnx import helper

import faltung as fl
from faltung.bench import store
from faltung.formats import limits
from faltung.runtime.arena import assign_offsets

X = small_integers(1, 8, 2, 2)
PORTS = "(float[1, 8, 2, 2] t0) => (float[1, 8, 2, 2] y)"
SMALL_PROTOTXT = """
input: "x" input_shape { dim: 1 dim: 1 } layer { type: "ReLU" bottom: "x" top: "y" }
"""


def chain(count, line, last="y = Identity(t{n})"):
    """Nodes from a pattern, in which each is number `n` and follows `i`."""
    body = "\n".join(line.format(i=i, n=i + 1) for i in range(count))
    return make(f"g {PORTS} {{ {body}\n{last.format(n=count)} }}", one=np.float32(1))


def functions(levels, calls=1, leaf="b = Neg(a)"):
    """Each function calls the next some times, so the last is inlined `calls**levels` times."""
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    text = f"g {PORTS} {{ y = own.f1(t0) }}\n{header} f{levels} (a) => (b) {{ {leaf} }}"
    names = list(itertools.pairwise(["a", *(f"v{i}" for i in range(1, calls)), "b"]))
    for level in range(1, levels):
        body = "\n".join(f"{b} = own.f{level + 1}({a})" for a, b in names)
        text += f"\n{header} f{level} (a) => (b) {{ {body} }}"
    return make(text)


def branches(levels):
    """Ifs within Ifs. They are made in place, since copying a message would parse it."""
    model = make(f"g {PORTS} {{ y = Neg(t0) }}", yes=True)
    graph = model.graph
    for level in range(levels):
        (node,) = graph.node
        node.op_type, node.input[0] = "If", "yes"
        for name in f"else_{level}", f"then_{level}":
            graph = node.attribute.add(name=f"{name[:4]}_branch", type=onnx.AttributeProto.GRAPH).g
            graph.node.append(helper.make_node("Neg", ["t0"], [name]))
            graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    return model


def many_nodes(count):
    model = make(f"g {PORTS} {{ y = Neg(t0) }}")
    model.graph.node.extend([model.graph.node[0]] * (count - 1))
    return model


def hollow(path, size):
    """A file that takes no room on the disk."""
    with path.open("wb") as file:
        file.truncate(size)
    return path


def written(path, text):
    path.write_text(text)
    return path


def refusals(folder):
    """What is past a limit, with its error and some words of that."""
    net = written(folder / "net.prototxt", SMALL_PROTOTXT)
    table = "c = Constant<value_ints = [" + "1, " * 50_000 + "1]>()\nb = Neg(a)"
    sizes = {"one": np.float32(1), "to": np.array([2**18, 8, 2**9, 2**9])}
    nested = "nested more than 30 deep"
    for source, words in [
        (many_nodes(limits.MAX_NODES + 1), "more than 200,000 nodes"),
        (functions(25, calls=4), "more than 200,000 nodes"),
        (functions(16, calls=2, leaf=table), "with its functions inlined is too large"),
        (functions(limits.MAX_NESTING + 1), nested),
        (functions(3000), nested),
        (branches(limits.MAX_NESTING + 1), nested),
        (branches(2000), nested),
        (branches(50).SerializeToString(), "not an ONNX model"),
        (hollow(folder / "a.onnx", 2**31), "is too large"),
        (hollow(folder / "a.prototxt", limits.MAX_TEXT_BYTES + 1), "is too large"),
        (written(folder / "b.prototxt", "a { " * 5000 + "}" * 5000), "nested too deeply"),
    ]:
        yield lambda source=source: fl.load(source), fl.ModelError, words
    weights = hollow(folder / "a.caffemodel", 2**31)
    yield lambda: fl.load(net, weights=weights), fl.ModelError, "is too large"
    huge = np.broadcast_to(np.float32(1), (2**10, 1, 2**15, 2**15))
    yield lambda: fl.conv2d(huge, normal(1, 1, 3, 3)), fl.ShapeError, "x is too large"
    for body, error, words in [
        ("a = Mul(to, to) y = Expand(one, a)", fl.ShapeError, "too large"),
        ("a = Expand(one, to) y = Trilu(a)", fl.ShapeError, "too large to compute"),
        ("a = ReduceSum(t0) y = Expand(a, to)", MemoryError, "this machine has"),
    ]:
        model = make(f"g {PORTS} {{ {body} }}", **sizes)
        yield lambda model=model: fl.load(model)(X), error, words


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these caps")
def test_refusals_take_little_time_and_memory(tmp_path):
    run_script(f"""
        import pathlib, resource
        import psutil, pytest
        from test_limits import refusals

        size = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for function, error, words in refusals(pathlib.Path({str(tmp_path)!r})):
            with pytest.raises(error, match=words):
                function()
    """)


@pytest.mark.parametrize("nest", [functions, branches])
def test_the_deepest_nesting_runs(nest):
    assert_array_equal(fl.load(nest(limits.MAX_NESTING).SerializeToString())(X), -X)


def test_folded_chains_can_be_longer_than_the_stack():
    count = 2 * sys.getrecursionlimit()
    assert_array_equal(fl.load(chain(count, "t{n} = Add(t{i}, one)"))(X), X + count)
    constants = chain(count, "c{n} = Add(c{i}, one)", "c0 = Neg(one) y = Add(t0, c{n})")
    assert_array_equal(fl.load(constants)(X), X + count - 1)


def lines_run(function):
    """The lines of Python that a call executes, which unlike its time are the same on every run."""
    counter = itertools.count()

    def trace(*_):
        next(counter)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(counter)


@pytest.mark.parametrize(
    "line",
    [
        "a{n} = Relu(t{i}) t{n} = MaxPool<kernel_shape = [1, 1]>(a{n})",
        "a{n} = Mul(t{i}, one) t{n} = Add(a{n}, t0)",
        "a{n} = Relu(t{i}) t{n} = Trilu(a{n})",
    ],
    ids=["layers", "fused", "in NumPy"],
)
def test_ten_times_the_nodes_take_ten_times_the_work(line):
    def work(count):
        model = chain(count, line)
        fl.load(model, threads=1)(X)  # compiles the kernels
        return lines_run(lambda: fl.load(model, threads=1)(X))

    assert work(300) < 11 * work(30)


def test_planning_the_arena_does_not_walk_all_live_tensors():
    def work(count):
        return lines_run(lambda: assign_offsets({i: (64, i, count) for i in range(count)}, 64))

    assert work(1000) < 11 * work(100)


def test_each_block_takes_the_lowest_gap_that_fits():
    blocks = np.random.default_rng(0).integers([1, 0, 0], [9, 60, 12], (300, 3)).tolist()
    lifetimes = {i: (size, first, first + span) for i, (size, first, span) in enumerate(blocks)}
    offsets, total = assign_offsets(lifetimes, 1)
    taken = np.zeros((72, total), bool)
    for key, (size, first, last) in sorted(lifetimes.items(), key=lambda item: item[1][1]):
        assert offsets[key] == taken[first].tobytes().find(bytes(size))
        taken[first : last + 1, offsets[key] : offsets[key] + size] = True


@pytest.mark.parametrize(
    ("groups", "stride", "dilation", "most_mib"),
    [(1, 1, 36, 72), (256, 16, 1, 20), (1, 16, 1, 20), (256, 1, 36, 20)],
)
def test_strides_and_dilations_keep_scratch_small(groups, stride, dilation, most_mib):
    w = np.zeros((256, 256 // groups, 3, 3), np.float32)
    conv = fl.Conv2d(w, stride=stride, dilation=dilation, groups=groups, threads=1)
    scratch = re.search(r"scratch +(\d+)", conv.explain((1, 256, 1024, 1024)))
    assert int(scratch[1]) < most_mib << 20


@pytest.mark.parametrize("algorithm", ["direct", "im2col", "winograd2", "winograd6"])
@pytest.mark.parametrize("window", [{"stride": 2}, {"dilation": 3}])
def test_smaller_work_items_give_the_same_bits(algorithm, window, monkeypatch):
    x, w = normal(2, 16, 61, 70), normal(16, 16, 3, 3)
    whole = fl.Conv2d(w, algorithm=algorithm, **window)(x)
    monkeypatch.setattr("faltung.cpu.convolution.forward._MOST_STAGED_BYTES", 1)
    assert_array_equal(fl.Conv2d(w, algorithm=algorithm, **window)(x), whole)


def test_cached_models_stay_within_their_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "MAX_BYTES", 1000)
    for key in range(10):
        newest = store.stored(key, lambda folder: (folder / "file").write_bytes(bytes(300)))
        assert (newest / "file").exists()
        assert len(list(tmp_path.rglob("file"))) == min(key + 1, 3)


@pytest.mark.slow
def test_memory_stays_level_over_100_000_calls():
    """There are more shapes than any cache of plans holds, so plans keep being replaced."""
    w = normal(16, 3, 3, 3)
    uses = fl.load(classifier()), fl.Conv2d(w, padding=1), lambda x: fl.conv2d(x, w, padding=1)
    image = normal(3, 3, 48, 48)

    def calls(seed):
        sizes = np.random.default_rng(seed).integers([1, 4, 4], [4, 49, 49], (625, 3))
        for index, (batch, height, width) in enumerate(sizes):
            x = np.ascontiguousarray(image[:batch, :, :height, :width])
            for _ in range(4):
                assert len(uses[index % 3](x)) == batch

    resident = []
    with ThreadPoolExecutor(4) as pool:
        for tenth in range(10):
            list(pool.map(calls, range(4 * tenth, 4 * tenth + 4)))
            gc.collect()
            resident.append(psutil.Process().memory_info().rss >> 20)
    sys.stdout.write(f"resident MiB after each tenth: {resident}\n")
    assert resident[-1] - resident[4] < 16, resident
