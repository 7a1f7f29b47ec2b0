"""The faults that convolution libraries are prone to, through every interface that convolves.

Each interface's own tests go deeper. These hold all of them to the same cases.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    expected,
    expected_sums,
    normal,
    random_bytes,
    run_script,
    small_integers,
)
from network_helpers import NETWORK_BOUND, classifier, make
from numpy.testing import assert_array_equal
from test_conv_arrays import VIEWS
from test_conv_values import OUTLIERS, PLACES, check_outlier

import faltung as fl
import faltung.torch

IMAGE = "float[N, C, H, W]"


def model_of(w, padding):
    pads = list(np.broadcast_to(padding, (2, 2)).T.ravel().tolist())
    return make(f"g ({IMAGE} x) => (y) {{ y = Conv<pads = {pads}>(x, w) }}", w=np.float32(w))


def mirrored(w):
    """The weights with which a transposed convolution computes the plain one."""
    return w.transpose(1, 0, 2, 3)[..., ::-1, ::-1]


def transposed(w, padding):
    return lambda x: fl.conv_transpose2d(x, mirrored(w), padding=w.shape[2] - 1 - padding)


def input_gradient(w, padding):
    inverse = w.shape[2] - 1 - padding

    def run(dy):
        shape = len(dy), len(w), *(size + padding - inverse for size in dy.shape[2:])
        return fl.conv2d_grad_input(dy, mirrored(w), shape, padding=inverse)

    return run


def session(w, padding):
    run = fl.InferenceSession(model_of(w, padding).SerializeToString()).run
    return lambda x: run(None, {"x": x})[0]


def pytorch(w, padding):
    w = torch.from_numpy(w)
    return lambda x: faltung.torch.conv2d(torch.from_numpy(x), w, padding=padding).numpy()


# Each makes a function of the input that equals `conv2d(x, w, padding=padding)`.
INTERFACES = {
    "transposed": transposed,
    "input gradient": input_gradient,
    "Network": lambda w, padding: fl.load(model_of(w, padding)),
    "InferenceSession": session,
    "PyTorch": pytorch,
}
every_interface = pytest.mark.parametrize("interface", INTERFACES)
of_networks = pytest.mark.parametrize("interface", ["Network", "InferenceSession"])


@every_interface
def test_small_maps_and_an_empty_batch(interface):
    w = small_integers(16, 128, 3, 3)
    conv = INTERFACES[interface](w, 1)
    for height, width in zip(range(1, 27), [*range(14, 27), *range(1, 14)], strict=True):
        x = small_integers(1, 128, height, width)
        assert_close(conv(x), expected(x, w, padding=1))
    assert conv(x[:0]).shape == (0, 16, 26, 13)


@every_interface
def test_outliers_stay_inside_their_windows(interface):
    x, w = normal(1, 128, 26, 26), normal(16, 128, 3, 3) / 34
    conv = INTERFACES[interface](w, 1)
    for value in OUTLIERS:
        for place in "one channel", "one pixel":
            check_outlier(conv, x, w, PLACES[place], value, padding=1)


@every_interface
def test_the_caller_keeps_its_denormals(interface):
    x, w = normal(1, 128, 26, 26), normal(16, 128, 3, 3)
    w[:, ::2] *= 1e-40
    assert_close(INTERFACES[interface](w, 1)(x), expected(x, w, padding=1))
    assert (np.full(1, 1e-40, np.float32) * np.float32(1)).view(np.int32)[0] != 0


@pytest.mark.parametrize("interface", list(INTERFACES)[:-1])  # PyTorch has few such tensors.
def test_any_view_acts_as_a_clean_copy(interface):
    w = small_integers(9, 9, 3, 3)
    conv = INTERFACES[interface](w, 1)
    for view in VIEWS.values():
        x = view(small_integers(2, 9, 10, 11))
        assert_close(conv(x), expected(x, w, padding=1))


def test_any_view_of_bytes_acts_as_a_clean_copy():
    for name in VIEWS.keys() - {"sliced"}:  # That one lies among NaN.
        x, w = map(VIEWS[name], (random_bytes(2, 9, 10, 11), random_bytes(9, 9, 3, 3, dtype="i1")))
        assert_array_equal(
            fl.conv2d_int8(x, w, x_zero_point=3), expected_sums(x, w, x_zero_point=3)
        )


@every_interface
def test_four_threads_make_their_first_calls_at_once(interface):
    w, start = normal(16, 128, 3, 3), threading.Barrier(4)
    conv, images = (
        INTERFACES[interface](w, 1),
        [normal(1, 128, 20, 20 + n % 2) + n for n in range(4)],
    )

    def call(x):
        start.wait()
        return conv(x)

    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(images, list(pool.map(call, images)), strict=True):
            assert_array_equal(y, conv(x))


@pytest.mark.parametrize("padding", [((0, 2), (1, 3)), ((6, 0), (6, 0)), ((4, 4), (4, 4))])
@of_networks
def test_padding_equals_padding_by_hand(interface, padding):
    x, w = small_integers(1, 128, 8, 8), small_integers(16, 128, 3, 3)
    by_hand = np.pad(x, [(0, 0), (0, 0), *padding])
    assert_close(INTERFACES[interface](w, padding)(x), expected(by_hand, w))


def test_an_output_of_a_transposed_layer_may_be_its_input():
    x, w = small_integers(2, 9, 10, 11), small_integers(9, 9, 3, 3)
    wanted = expected(x, w, padding=1)
    assert_close(fl.conv_transpose2d(x, mirrored(w), padding=1, out=x), wanted)


def test_integer_sums_may_overlap_their_input():
    w, out = random_bytes(9, 9, 3, 3, dtype="i1"), random_bytes(2, 9, 10, 44).view(np.int32)
    x = out.view(np.uint8)[..., :11]
    wanted = expected_sums(x, w, padding=1)
    assert_array_equal(fl.conv2d_int8(x, w, padding=1, out=out), wanted)


def run_node(node, x, **weights):
    element = "uint8" if x.dtype == np.uint8 else "float"
    return fl.load(make(f"g ({element}[N, C, H, W] x) => (y) {{ y = {node} }}", **weights))(x)


@pytest.mark.parametrize(
    ("attributes", "options", "kernel"),
    [
        ("dilations = [2, 2]", {"dilation": 2, "padding": 2}, (3, 3)),
        ("group = 1", {"padding": ((0, 0), (1, 2))}, (1, 4)),
        ("strides = [2, 2]", {"stride": 2}, (1, 1)),
    ],
)
def test_same_padding_in_a_network(attributes, options, kernel):
    x, w = small_integers(1, 1, 16, 16), small_integers(1, 1, *kernel) + 5
    y = run_node(f'Conv<auto_pad = "SAME_UPPER", {attributes}>(x, w)', x, w=w)
    assert_close(y, expected(x, w, **options))


@pytest.mark.parametrize("channels", [1, 19])
def test_a_nan_wins_a_pooling_and_no_window_starts_in_the_end_padding(channels, isa):
    x = normal(1, channels, 5, 5)
    node = "MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)"
    for row, column in (1, 1), (1, 2), (2, 1), (2, 2):
        dirty = x.copy()
        dirty[0, -1, row, column] = np.nan
        padded = np.pad(dirty, [(0, 0), (0, 0), (1, 0), (1, 0)], constant_values=-np.inf)
        assert_array_equal(run_node(node, dirty), padded.reshape(1, -1, 3, 2, 3, 2).max((3, 5)))


def test_bytes_in_a_network_neither_saturate_nor_pad_with_zero(isa):
    x, w = np.full((1, 32, 4, 4), 255, np.uint8), np.full((8, 32, 3, 3), 127, np.int8)
    assert (run_node("ConvInteger(x, w)", x, w=w[..., :1, :1]) == 1_036_320).all()
    node = "ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero)"
    assert not run_node(node, x - 127, w=w, zero=np.uint8(128)).any()


def test_27_residual_layers_in_a_network():
    weights = {f"w{n}": normal(64, 64, 3, 3, seed=n) / 48 for n in range(27)}
    body = " ".join(
        f"c{n} = Conv<pads = [1, 1, 1, 1]>(t{n}, w{n}) s{n} = Add(c{n}, t{n}) t{n + 1} = Relu(s{n})"
        for n in range(27)
    )
    wanted = x = np.float32(random_bytes(1, 64, 30, 30))
    for w in weights.values():
        wanted = expected(wanted, w, residual=wanted, padding=1, activation="relu")
    net = fl.load(make(f"g ({IMAGE} t0) => (t27) {{ {body} }}", **weights))
    assert_close(net(x), wanted, NETWORK_BOUND)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.bool_])
@pytest.mark.parametrize(("name", "node"), [("c", "Conv"), ("features", "GlobalAveragePool")])
def test_integers_in_place_of_an_inner_tensor_fail_at_the_node(name, node, dtype):
    with pytest.raises(fl.ModelError, match=f"{node} node .*'{name}' must hold floats"):
        fl.load(classifier()).run({name: np.ones((1, 16, 4, 4), dtype)})


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_network_reads_nothing_beyond_its_input():
    run_script("""
        from network_helpers import classifier

        net, x = fl.load(classifier()), normal(1, 3, 9, 11)
        for side in "start", "end":
            assert np.array_equal(net(beside_guard_page(x, side)), net(x))
            last = beside_guard_page(x.transpose(0, 2, 3, 1), side).transpose(0, 3, 1, 2)
            assert np.array_equal(net(last), net(x))
    """)


def test_workers_sleep_at_rest():
    """A thread that sleeps gains no CPU time at all, however busy the machine is."""
    run_script("""
        import threading, time, psutil

        fl.conv2d(normal(1, 128, 26, 26), normal(16, 128, 3, 3), padding=1, threads=2)
        assert psutil.Process().num_threads() > 1

        def spent():
            others = [t for t in psutil.Process().threads() if t.id != threading.get_native_id()]
            return sum(t.user_time + t.system_time for t in others)

        time.sleep(0.3)
        before = spent()
        time.sleep(0.3)
        assert spent() == before
    """)


def test_a_killed_benchmark_worker_leaks_no_semaphore():
    run_script("""
        import subprocess, sys

        code = '''if True:
            from faltung.bench.worker import Worker
            with Worker(60) as worker:
                worker.call(exec, "import multiprocessing as m; m.kept = m.RLock()", {})
        '''
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
        assert not done.stderr, done.stderr
    """)
