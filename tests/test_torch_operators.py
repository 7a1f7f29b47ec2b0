"""`faltung.torch.conv2d`, its transposed twin and the operators beneath them."""

import subprocess
import sys
import tracemalloc

import pytest
import torch
from torch.nn import functional
from torch_helpers import assert_close, operators_of, randn

import faltung.torch
from faltung.cpu import threads
from faltung.torch import operators
from faltung.torch.sharing import TorchThreads

CASES = {
    "plain": ("conv2d", (2, 4, 7, 6), (6, 4, 3, 3), {"padding": 1}),
    "strided": ("conv2d", (2, 4, 8, 7), (6, 2, 3, 2), {"stride": (2, 3), "groups": 2}),
    "depthwise": ("conv2d", (1, 4, 6, 6), (4, 1, 3, 3), {"padding": [4], "groups": 4}),
    "same": ("conv2d", (1, 4, 5, 6), (6, 4, 2, 4), {"padding": "same", "dilation": (2, 1)}),
    "unbatched": ("conv2d", (4, 5, 6), (6, 4, 3, 3), {"padding": "valid"}),
    "empty": ("conv2d", (0, 4, 5, 6), (6, 4, 3, 3), {}),
    "up": (
        "conv_transpose2d",
        (2, 4, 3, 4),
        (4, 3, 3, 3),
        {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2},
    ),
    "spare": (
        "conv_transpose2d",
        (4, 3, 4),
        (4, 6, 2, 2),
        {"dilation": 3, "padding": (0, 1), "output_padding": 2},
    ),
}


def tensors(case, dtype):
    name, x, w, options = CASES[case]
    outputs = w[0] if name == "conv2d" else w[1] * options.get("groups", 1)
    return [randn(*shape, dtype=dtype, grad=True) for shape in (x, w, (outputs,))]


def results(module, case, inputs):
    name, *_, options = CASES[case]
    y = getattr(module, name)(*inputs, **options)
    return y, *torch.autograd.grad(y, inputs, randn(*y.shape).to(y.dtype))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case):
    inputs = tensors(case, torch.float32)
    expected = results(functional, case, [x.double() for x in inputs])
    for ours, theirs in zip(results(faltung.torch, case, inputs), expected, strict=True):
        assert ours.dtype == torch.float32
        assert_close(ours, theirs)


@pytest.mark.parametrize("case", ["plain", "strided", "up", "spare"])
def test_first_and_second_derivatives(case):
    name, *_, options = CASES[case]
    inputs = tensors(case, torch.float64)

    def function(*inputs):
        return getattr(faltung.torch, name)(*inputs, **options)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(transposed):
    x = randn(2, 4, 7, 6, channels_last=transposed, grad=True)
    w, bias = randn(4, 4, 3, 3, grad=True), None if transposed else randn(4, grad=True)
    window = [1, 1], [1, 1], [1, 1], transposed, [0, 0], 1
    torch.library.opcheck(operators.convolution, (x, w, bias, *window))
    wanted = [True, True, not transposed]
    dy = randn(2, 4, 7, 6, grad=True)
    torch.library.opcheck(operators.convolution_backward, (dy, x, w, wanted, *window))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize("w_last", [False, True])
def test_memory_formats_are_pytorchs(name, kernel, x_last, w_last):
    x = randn(2, 4, 7, 6, dtype=torch.float64, channels_last=x_last, grad=True)
    w = randn(4, 4, kernel, kernel, dtype=torch.float64, channels_last=w_last, grad=True)
    ours, theirs = (getattr(module, name)(x, w) for module in (faltung.torch, functional))
    assert ours.stride() == theirs.stride()
    dy = torch.ones_like(theirs)
    (dx, dw), expected = torch.autograd.grad(ours, (x, w), dy), torch.autograd.grad(theirs, x, dy)
    assert dx.stride() == expected[0].stride()
    assert dw.stride() == w.stride()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "expanded", "sliced"])
def test_the_bias_gradient_of_a_large_image(layout):
    bias = randn(5, grad=True)
    y = faltung.torch.conv2d(randn(3, 4, 90, 70), randn(5, 4, 1, 1), bias)
    dy = {
        "contiguous": randn(*y.shape),
        "channels_last": randn(*y.shape, channels_last=True),
        "expanded": torch.ones(()).expand_as(y),
        "sliced": randn(3, 7, 90, 141)[:, 1:6, :, 1::2],
    }[layout]
    assert_close(torch.autograd.grad(y, bias, dy)[0], dy.double().sum((0, 2, 3)))


@pytest.mark.parametrize("channels_last", [False, True])
def test_nothing_is_copied(channels_last):
    x = randn(4, 8, 256, 256, channels_last=channels_last, grad=True)
    w, dy = randn(8, 8, 1, 1, grad=True), torch.ones_like(x)

    def step():
        x.grad = w.grad = None
        faltung.torch.conv2d(x, w).backward(dy)

    names = operators_of(step)
    assert "faltung::convolution_backward" in names
    assert "aten::copy_" not in names
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_tensors_stay_resizable_and_lazy_negation_counts():
    x, w = randn(2, 4, 7, 6), randn(6, 4, 3, 3)
    y = faltung.torch.conv2d(x, w)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, w, y))
    assert torch.equal(faltung.torch.conv2d(x._neg_view(), w), -y)


def test_plans_follow_pytorchs_threads(monkeypatch):
    seen, run, before = [], threads.run, torch.get_num_threads()

    def spy(program, buffers, count, scratch_bytes):
        seen.append((count, threads.lender.get()))
        run(program, buffers, count, scratch_bytes)

    monkeypatch.setattr(threads, "run", spy)
    x, w, ys = randn(4, 8, 128, 128), randn(8, 8, 1, 1), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            ys.append(faltung.torch.conv2d(x, w))
    finally:
        torch.set_num_threads(before)
    assert seen == [(1, TorchThreads.runtime), (3, TorchThreads.runtime)]
    assert TorchThreads.runtime is not None or sys.platform != "linux"
    assert threads.lender.get() is None
    assert torch.equal(*ys)


@pytest.mark.parametrize(
    ("x", "bias", "options"),
    [
        ((2, 5, 7, 6), None, {}),
        ((2, 4, 2, 6), None, {}),
        ((2, 4, 7, 6), (5,), {}),
        ((2, 4, 7, 6), None, {"stride": 0}),
        ((2, 4, 7, 6), None, {"padding": -1}),
        ((2, 4, 7, 6), None, {"dilation": (1, 1, 1)}),
    ],
)
def test_bad_arguments_raise_an_error_of_both_libraries(x, bias, options):
    with pytest.raises(RuntimeError) as caught:
        faltung.torch.conv2d(randn(*x), randn(6, 4, 3, 3), bias and randn(*bias), **options)
    assert isinstance(caught.value, ValueError)


def test_pytorch_refuses_the_rest():
    x, w = randn(2, 4, 7, 6), randn(6, 4, 3, 3)
    for inputs, options, words in [
        ((x.double(), w), {}, "type"),
        ((x, w), {"padding": "full"}, "padding"),
        ((x, w), {"padding": "same", "stride": 2}, "strided"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            faltung.torch.conv2d(*inputs, **options)


def test_importing_faltung_does_not_import_torch():
    program = "import sys, faltung; faltung.load; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
