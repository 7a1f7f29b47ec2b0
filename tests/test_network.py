"""What a `Network` takes, gives and keeps."""

import copy
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal, run_script, stored_as
from network_helpers import assert_matches, classifier, kernels_made, make, peer, with_outputs
from numpy.testing import assert_array_equal

import faltung as fl
from faltung.cpu.jit import compiler
from faltung.graph.constants import Constant

X = normal(2, 3, 12, 10)
TWO = """g (float[N, 4] a, int64[2] shape) => (float[?, ?] y, float[N, 4] z) {
    z = Relu(a)
    y = Reshape(z, shape)
}"""


@pytest.fixture
def net():
    return fl.load(classifier())


def test_importing_faltung_leaves_networks_for_later():
    run_script("""
        import sys
        assert not {"onnx", "rich", "faltung.network"} & set(sys.modules)
        assert all(name in dir(fl) and getattr(fl, name) for name in fl.__all__)
        assert not hasattr(fl, "lode")
    """)


def test_any_batch_and_size(net):
    for shape in (2, 3, 12, 10), (1, 3, 1, 1), (3, 3, 33, 7), (2, 3, 12, 10):
        assert_matches(classifier(), {"x": normal(*shape)}, net)
    assert net(X[:0]).shape == (0, 10)


def test_several_inputs_and_outputs_and_a_shape_that_is_data():
    net, a = fl.load(make(TWO)), normal(3, 4)
    for shape in (2, 6), (6, 2):
        y, z = net(a, shape)
        assert_array_equal(z, np.maximum(a, 0))
        assert_array_equal(y, z.reshape(shape))
        assert not np.shares_memory(y, z)
    assert list(net.run({"a": a}, "z")) == ["z"]
    with pytest.raises(ValueError, match=r"missing input shape: int64\[2\]"):
        net.run({"a": a})
    with pytest.raises(TypeError, match="'shape' must be int64, not float32"):
        net(a, np.float32([2, 6]))
    with pytest.raises(ValueError, match="do not fit int64"):
        net(a, np.uint64([2**63, 1]))
    with pytest.raises(ValueError, match="Reshape node 'y'"):
        net(a, [5, 5])


def test_results_belong_to_the_caller():
    text = "g (float[2] x) => (float[2] x, float[2] w, float[2] y) { y = Identity(x) }"
    net, x = fl.load(make(text, w=np.float32([3, 4]))), np.float32([1, 2])
    for _ in range(2):
        results = net(x)
        assert_array_equal(results, [[1, 2], [3, 4], [1, 2]])
        for result in results:
            result[:] = 0


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.float64,
        np.float16,
        np.ndarray.tolist,
        unaligned,
        lambda x: x.astype(">f4"),
        lambda x: x[:, ::-1, ::-1, ::2],
        lambda x: stored_as(x, "NHWC"),
        lambda x: np.broadcast_to(x[:1, :1], x.shape),
    ],
)
def test_inputs_in_any_form_act_as_a_clean_copy(net, form):
    y = net(form(X))
    assert y.dtype == np.float32
    assert y.flags.c_contiguous
    assert_close(y, net(np.array(form(X), np.float32, order="C")))


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_outputs_have_their_declared_type(name, dtype):
    w, x = normal(4, 3, dtype=dtype), normal(2, 4, dtype=dtype)
    net = fl.load(make(f"g ({name}[2, 4] x) => ({name}[2, 3] y) {{ y = MatMul(x, w) }}", w=w))
    assert net(x).dtype == net(np.float32(x)).dtype == dtype
    assert_close(net(x), np.float64(x) @ np.float64(w), 4 * np.finfo(dtype).eps)


def test_types_that_contradict_each_other():
    with pytest.raises(TypeError, match="output 'y' must be int8, not float32"):
        fl.load(make("g (float[2] x) => (int8[2] y) { y = Relu(x) }"))(normal(2))
    with pytest.raises(fl.ModelError, match=r"Add node 'y'.*float32 and int64"):
        fl.load(make("g (float[2] x) => (y) { y = Add(x, w) }", w=np.int64([1, 2])))(normal(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net: net(X[0]), ValueError, r"'x' must have the 4 axes \[N, 3, H, W\], not shape"),
        (lambda net: net(X[:, :2]), ValueError, r"not \(2, 2, 12, 10\): axis 1"),
        (lambda net: net(np.uint8(X > 0)), TypeError, "'x' must be float32, not uint8"),
        (lambda net: net(X * 1j), TypeError, "not complex64"),
        (lambda net: net("photo.jpg"), TypeError, "must be float32"),
        (lambda net: net(), TypeError, "x: float32.* but got 0"),
        (lambda net: net(X, X), TypeError, "but got 2"),
        (lambda net: net.run(X), TypeError, "feeds must map names"),
        (lambda net: net.run({}), ValueError, "missing input x"),
        (
            lambda net: net.run({"data": X}),
            ValueError,
            "named 'data': the network's inputs are 'x'",
        ),
        (lambda net: net.run({"x": X}, ["feature"]), ValueError, "Did you mean 'features'"),
        (lambda net: net.run({"x": X, "w3": X}), ValueError, "weight 'w3' must have"),
        (lambda net: net.run({"c": X}), ValueError, "Conv node 'd'"),
        (lambda _: fl.load(classifier(), device="cuda"), ValueError, "device"),
        (lambda _: fl.load(classifier(), algorithm="fft"), ValueError, "algorithm"),
        (lambda _: fl.load(classifier(), threads=0), ValueError, "threads"),
    ],
)
def test_mistakes_are_found_before_anything_is_compiled(net, call, error, message):
    before = kernels_made()
    with pytest.raises(error, match=message):
        call(net)
    assert kernels_made() == before


def test_one_error_lists_every_node_that_cannot_run():
    text = "g (float[2] x) => (float[2] y) { a = own.First(x) b = Relu(a) y = Second(b) }"
    with pytest.raises(fl.ModelError, match=r"(?s)First node 'a'.*Second node 'y'") as caught:
        fl.load(make(text))
    assert "Relu" not in str(caught.value)


@pytest.mark.parametrize(
    "body",
    [
        "size = Constant<value_ints = [1, 1, 3000000, 3000000]>() y = Resize(x, , , size)",
        "size = Constant<value_ints = [0, 0, 0, 0, 0, 0, 3000000, 3000000]>() y = Pad(x, size)",
        "size = Constant<value_ints = [3000000, 3000000, 1, 1]>() y = Expand(x, size)",
        "size = Constant<value_ints = [3000000, 3000000, 1, 1]>() y = Tile(x, size)",
        "size = Constant<value_ints = [3000000, 3000000, 1, 1]>() y = ConstantOfShape(size)",
    ],
)
def test_a_tensor_too_large_for_memory(body):
    net = fl.load(make(f"g (float[1, 1, 2, 2] x) => (y) {{ {body} }}"))
    with pytest.raises((MemoryError, ValueError), match="node 'y'"):
        net(normal(1, 1, 2, 2))


def test_names_never_reach_generated_code_or_a_terminal(monkeypatch):
    model, sources, load = classifier(), [], compiler.load

    def rename(name):
        return f'{name}"\n; CANARY \x1b[2J [bold]'

    def record(name, key, target, generate):
        sources.append(name + key + generate())
        return load(name, key, target, generate)

    graph = model.graph
    for item in *graph.input, *graph.output, *graph.initializer, graph:
        item.name = rename(item.name)
    for node in graph.node:
        node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
    monkeypatch.setattr(compiler, "load", record)
    # The same kernels under another type, which no other test has left in memory.
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor).astype(np.float64)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for value in *graph.input, *graph.output:
        value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    table = str(fl.load(model).profile(X))
    assert sources
    assert not any("CANARY" in source for source in sources)
    assert "[bold]" in table
    assert "\x1b" not in table


@pytest.mark.parametrize("name", ["a", "b", "c", "d", "e", "features", "g"])
def test_no_fusion_changes_an_inner_tensor_that_is_asked_for(net, name):
    wanted = peer(with_outputs(classifier(), name, "y")).run(None, {"x": X})
    for actual, expected in zip(net.run({"x": X}, [name, "y"]).values(), wanted, strict=True):
        assert_close(actual, expected)


def test_no_fusion_changes_what_a_second_consumer_sees():
    text = """g (float[2, 3, 12, 10] x) => (y, plain, w1) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = BatchNormalization(a, scale, shift, mean, variance)
        c = Relu(a)
        plain = Conv<pads = [1, 1, 1, 1]>(x, w1)
        scaled = Mul(plain, two)
        y = Concat<axis = 1>(b, c, a, scaled, c)
    }"""
    model = with_outputs(make(text, two=np.float32(2)), "y", "plain", "w1")
    model.graph.initializer.extend(classifier().graph.initializer)
    assert_matches(model, {"x": X})


def test_feeds_stand_in_for_inner_tensors_and_weights(net):
    whole = net.run({"x": X}, ["c", "y"])
    assert_close(net.run({"c": np.float64(whole["c"])})["y"], whole["y"])
    for name in "w2", "variance", "w3":
        value = 2 * net.weights[name]
        wanted = peer(classifier(**{name: value})).run(None, {"x": X})[0]
        assert_close(net.run({"x": X, name: value})["y"], wanted)
    assert_close(net(X), whole["y"])


def test_rebinding_copies_and_compiles_nothing(net, tmp_path):
    net(X)
    before, changes = kernels_made(), {}
    for name in net.weights:
        value = np.float64(net.weights[name]) * 1.5
        changes[name], given = np.float32(value), np.float32(value) if len(changes) % 2 else value
        net.weights[name] = given
        given[...] = np.nan
        assert_matches(classifier(**changes), {"x": X}, net)
    assert kernels_made() == before
    net.save(tmp_path / "model.onnx")
    assert_matches(tmp_path / "model.onnx", {"x": X}, net)


def test_rebinding_keeps_the_other_packed_weights_and_frees_the_old_one(net, monkeypatch):
    net(X)
    old, made, original = weakref.ref(net.graph.weights["w3"]), [], Constant.__init__

    def record(self, shape, *rest):
        made.append(shape)
        original(self, shape, *rest)

    monkeypatch.setattr(Constant, "__init__", record)
    for _ in range(2):
        net.weights["w3"] = normal(10, 16, seed=5)
    net(X)
    assert (16, 3, 3, 3) not in made  # The first convolution's weights, with the norm folded in.
    gc.collect()
    assert old() is None


def test_weights_are_read_only_and_checked(net):
    for clone in net, copy.deepcopy(net):
        with pytest.raises(ValueError, match="read-only"):
            clone.weights["w3"] -= 1
    net.weights["w3"].shape = (160,)
    assert net.weights["w3"].shape == (10, 16)
    with pytest.raises(ValueError, match=r"weight 'w3' must have shape \[10, 16\]"):
        net.weights["w3"] = normal(16, 10)
    with pytest.raises(TypeError, match="must be float32"):
        net.weights["w3"] = normal(10, 16) > 0
    with pytest.raises(KeyError, match="Did you mean 'scale'"):
        net.weights["scales"] = normal(16)


def test_a_pickle_has_the_present_weights_and_the_options():
    net = fl.load(classifier(), threads=1, algorithm="direct")
    net.weights["w3"] = normal(10, 16, seed=5)
    y = net(X)
    clone = pickle.loads(pickle.dumps(net))
    assert_array_equal(clone(X), y)
    assert [step.algorithm for step in clone.profile(X)] == [s.algorithm for s in net.profile(X)]
    clone.weights["w3"] = normal(10, 16, seed=6)
    assert_array_equal(net(X), y)


def test_subgraphs_see_outer_tensors_also_after_a_pickle():
    text = """g (bool flag, float[2] x) => (float[2] y) {
        r = Relu(x)
        y = If(flag) <
            then_branch = a () => (float[2] u) { u = Add(r, w) },
            else_branch = b () => (float[2] v) { v = Neg(x) }
        >
    }"""
    model = make(text, w=normal(2))
    net = pickle.loads(pickle.dumps(fl.load(model)))
    for flag in True, False:
        assert_matches(model, {"flag": np.array(flag), "x": np.float32([-1, 2])}, net)


def test_the_profile_marks_numpy_nodes():
    text = """g (float[2, 3, 12, 10] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = Relu(a)
        y = ArgMax<axis = 1>(b)
    }"""
    net = fl.load(make(text, w=normal(16, 3, 3, 3)))
    profile = net.profile({"x": X})
    steps = {step.nodes: step for step in profile}
    assert steps["a", "b"].native
    assert steps["a", "b"].flops == 2 * X.size * 16 * 9
    assert not steps["y",].native
    rows = {line.split()[0]: line for line in str(profile).splitlines()}
    assert "NumPy" in rows["y"]
    share = steps["a", "b"].flops / steps["a", "b"].seconds / profile.peak
    assert rows["a"].split()[-1] == f"{share:.0%}"
    assert f"{profile.seconds * 1e3:.3f}" in rows["total"]


def test_repr(net):
    assert repr(net) == (
        "<Network (x: float32[N, 3, H, W]) -> (y: float32[N, 10]), 9 nodes, 2,960 weights>"
    )


def test_four_threads_make_their_first_call_at_once(net):
    images, barrier = [normal(1, 3, 40, 40 + i % 2, seed=i) for i in range(4)], Barrier(4)

    def work(x):
        barrier.wait()
        return {net(x).tobytes() for _ in range(20)}

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, images))
    serial = fl.load(classifier(), threads=1)
    assert results == [{serial(x).tobytes()} for x in images]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_calls_computes_and_exits():
    run_script("""
        import os, signal, sys, threading
        from network_helpers import classifier

        net, x, done = fl.load(classifier(), threads=2), normal(1, 3, 40, 40), threading.Event()
        y = net(x)

        def keep_busy():
            while not done.is_set():
                net(x)

        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for rows in range(30, 33):
            if not (child := os.fork()):
                signal.alarm(60)
                assert np.array_equal(net(x), y)
                net.weights["w3"] = 0 * net.weights["w3"]
                assert not net(x[:, :, :rows]).any()
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        busy.join()
        assert np.array_equal(net(x), y)
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")
def test_ctrl_c_stops_a_long_run_and_the_network_still_works():
    run_script("""
        import os, signal, threading
        from faltung.cpu.plan import Plan
        from network_helpers import make

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Some 50 teraflops for the large input, in little memory.
        layers = " ".join(f"t{i + 1} = Conv<pads = [7, 7, 7, 7]>(t{i}, w)" for i in range(400))
        text = f"g (float[1, 16, H, W] t0) => (t400) {{ {layers} }}"
        model = make(text, w=normal(16, 16, 15, 15) / 60)
        net, small = fl.load(model, algorithm="direct"), normal(1, 16, 16, 16)
        before, run = net(small), Plan.run

        def run_with_an_interrupt(*arguments):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            run(*arguments)

        Plan.run = run_with_an_interrupt
        signal.alarm(40)
        try:
            net(normal(1, 16, 1024, 1024))
            raise SystemExit("the run was not interrupted")
        except KeyboardInterrupt:
            Plan.run = run
        assert np.array_equal(net(small), before)
    """)
