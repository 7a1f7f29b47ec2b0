"""`torch.compile(model, backend="faltung")`."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as fn
from torch_helpers import assert_close, operators_of, randn

from faltung.bench.networks import classifiers, dense
from faltung.cpu.checksum import Checksum
from faltung.runtime.engine import Engine
from faltung.torch import accelerate

X = randn(2, 4, 10, 12)


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The engine and the number of feeds of each call of the runtime. Gradients are off."""
    seen, run = [], Engine.run

    def spy(engine, feeds, outputs):
        seen.append((weakref.ref(engine), len(feeds)))
        return run(engine, feeds, outputs)

    monkeypatch.setattr(Engine, "run", spy)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield seen


def compiled(model, *, dynamic=None, **options):
    return torch.compile(model, backend="faltung", fullgraph=True, dynamic=dynamic, options=options)


def check(fast, model, x):
    """The values and strides of all results are those of PyTorch in float64."""
    results, expected = fast(x), copy.deepcopy(model).double()(x.double())
    if isinstance(expected, torch.Tensor):
        results, expected = [results], [expected]
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs)
        assert ours.stride() == theirs.stride()


def arithmetic_left(fast, x):
    """The operators that PyTorch still runs, apart from those that only describe memory."""
    names = {name.removeprefix("aten::") for name in operators_of(fast, x) if "::" in name}
    return names - {"lift_fresh", "empty", "view", "as_strided", "permute", "transpose"}


class After(nn.Module):
    """A function of a convolution's result."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(4, 8, 3, padding=1), function

    def forward(self, x):
        return self.function(self.conv(x))


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def small_net():
    net = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    net[1].running_mean.normal_()
    return net.eval()


TRANSLATED = {
    "activations": lambda: (
        lambda y: [
            *(f(y) for f in (fn.relu6, fn.silu, fn.hardswish, fn.hardsigmoid, fn.mish, fn.selu)),
            *(f(y) for f in (fn.elu, fn.gelu, torch.tanh, torch.sigmoid, torch.erf, fn.hardtanh)),
            fn.gelu(y, approximate="tanh") + fn.leaky_relu(y, 0.2) + y.clamp(max=0.3),
        ]
    ),
    "arithmetic": lambda: (
        lambda y: [
            torch.add(y, y.exp(), alpha=2) - (1 - y) / (y**2 + 1).sqrt(),
            torch.maximum(-y, (y.abs() + 1).log()) * (y * y + 1).rsqrt(),
            y.mean((2, 3)) + y.sum([-1, -2]) + y.amax((2, 3)) + y.amin((2, 3)) + y.mean(),
            y.softmax(1) + y.log_softmax(-1),
        ]
    ),
    "windows": lambda: (
        lambda y: [
            fn.max_pool2d(y, 3, 2, 1, ceil_mode=True),
            fn.avg_pool2d(y, 3, 2, 1, ceil_mode=True) + fn.avg_pool2d(y, 3, 2, 1, True, False),
            fn.adaptive_avg_pool2d(y, 1),
            fn.interpolate(y, scale_factor=2) + fn.interpolate(y, None, 2.0, "bilinear"),
            fn.interpolate(y, (7, 15), mode="bilinear", align_corners=True),
            fn.interpolate(y, 13, mode="bicubic"),
            fn.pad(y, (1, 2, 0, 3), value=0.5),
        ]
    ),
    "moves": lambda: (
        lambda y: [
            torch.cat([y[:, 1::2, :, -3:], y.split([3, 4, 1], 1)[1][..., :3]], 1),
            y.chunk(2, 1)[1] * y[:, -1].unsqueeze(1) + y[0, :4],
            y.flatten(2).transpose(1, 2).contiguous(),
            y.permute(0, 2, 3, 1) * 2,
            y.flatten(2) @ y.flatten(2).mT,
            fn.pixel_shuffle(y, 2),
        ]
    ),
    "borders": lambda: (
        lambda y: [
            fn.pad(y, (1, 2, 2, 0), "reflect") + fn.pad(y, (2, 1, 1, 1), "replicate"),
            fn.adaptive_avg_pool2d(y, (5, 3)),
            fn.pixel_unshuffle(y, 2),
        ]
    ),
    "layers": lambda: Each(
        [
            nn.GroupNorm(2, 8),
            nn.BatchNorm2d(8, affine=False).eval(),
            nn.PReLU(8),
            nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1, groups=2),
            nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 8, 3, dilation=2)),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 5)),
        ]
    ),
}


@pytest.mark.parametrize("kind", TRANSLATED)
@pytest.mark.parametrize("channels_last", [False, True])
def test_operators_run_in_one_region(kind, channels_last, runs):
    model, x = After(TRANSLATED[kind]()), randn(*X.shape, channels_last=channels_last)
    fast = compiled(model)
    check(fast, model, x)
    assert len(runs) == 1
    assert not arithmetic_left(fast, x)


@pytest.mark.parametrize("kind", ["windows", "moves", "layers"])
def test_dynamic_shapes(kind, runs):
    model = After(TRANSLATED[kind]())
    fast = compiled(model, dynamic=True)
    for shape in (2, 4, 10, 12), (3, 4, 14, 16):
        check(fast, model, randn(*shape))
    assert len(runs) == 2
    assert runs[0][0]() is runs[1][0]()


@pytest.mark.parametrize("make", [lambda: dense.UNet((8, 16), 2), classifiers.convnext_atto])
def test_whole_networks(make, runs):
    model = accelerate(make().eval())
    fast = compiled(model, freeze=True)
    check(fast, model, x := randn(1, 3, 32, 32))
    assert [feeds for _, feeds in runs] == [1]
    assert not arithmetic_left(fast, x)


class Mixed(After):
    def forward(self, x):
        y = self.conv(x)
        pooled, indices = fn.max_pool2d(y, 2, return_indices=True)
        y[:, :2] += 1
        z = self.conv(y[:, 4:].cumsum(2) + x).view(x.shape[0], -1)
        resized = fn.interpolate(y, (7, 9)), fn.interpolate(y, scale_factor=1.5, mode="bilinear")
        return pooled, indices, y[:, 1], z * z.shape[1], y.double() + y, *resized


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_operators_run_between_regions(dynamic, runs):
    model = Mixed(None)
    check(compiled(model, dynamic=dynamic), model, X)
    assert len(runs) == 2


def test_mutation_and_aliasing_are_kept():
    conv = nn.Conv2d(4, 8, 3, padding=1)

    @compiled
    def function(x):
        y = conv(x.mul_(2))
        return y, y[0], x[1]

    y, first, second = function(x := X.clone())
    assert torch.equal(x, 2 * X)
    assert (first.data_ptr(), second.data_ptr()) == (y.data_ptr(), x[1].data_ptr())


def test_running_statistics_move_even_when_frozen():
    model = small_net().train()
    oracle, fast = copy.deepcopy(model).double(), compiled(model, freeze=True)
    for _ in range(2):
        assert_close(fast(X), oracle(X.double()))
    assert_close(model[1].running_var, oracle[1].running_var)


def test_stale_weights_are_never_used(runs):
    model = small_net()
    fast, state = compiled(model), copy.deepcopy(model.state_dict())
    for change in (
        lambda: None,
        model[0].weight.data.neg_,
        lambda: model[1].running_var.detach().numpy().fill(3),
        lambda: model.load_state_dict(state),
        lambda: setattr(model[0].bias, "data", randn(8)),
        lambda: setattr(model[0], "weight", nn.Parameter(randn(8, 4, 3, 3))),
    ):
        change()
        check(fast, model, X)
    for _ in range(8):
        check(fast, model, X)
    # Weights are fed while they keep changing, and packed for good once they rest.
    assert [runs[i][1] for i in (0, 1, 5, -1)] == [1, 7, 7, 1]


def test_freezing_keeps_each_models_own_weights(runs):
    first, second = small_net(), small_net()
    before, fast = copy.deepcopy(first), compiled(first, freeze=True)
    fast(X)
    first[0].weight.neg_()
    check(fast, before, X)
    check(compiled(first, freeze=True), first, X)

    shared = compiled(lambda model, x: model(x), freeze=True)
    check(functools.partial(shared, first), first, X)
    assert_close(shared(second, X), copy.deepcopy(second).double()(X.double()))
    del second
    gc.collect()
    assert runs[-1][0]() is None


def test_training_uses_our_operators(runs):
    model = After(nn.ConvTranspose2d(8, 4, 2, 2))
    oracle, fast = copy.deepcopy(model).double(), compiled(model)
    with torch.enable_grad():
        fast(X)
        names = operators_of(lambda: fast(X).square().sum().backward())
        oracle(X.double()).square().sum().backward()
    assert "faltung::convolution_backward" in names
    assert "aten::convolution" not in names
    assert not runs
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_other_types(runs):
    model = small_net()
    with torch.autocast("cpu"):
        assert compiled(model)(X).dtype == torch.bfloat16
    assert not runs
    with torch.inference_mode():
        assert_close(compiled(model.double())(X.double()), model(X.double()), 1e-12)
    assert runs


def test_an_unknown_option_is_refused():
    with pytest.raises(RuntimeError, match="frozen"):
        compiled(small_net(), frozen=True)(X)


def test_the_checksum_sees_every_word_and_nothing_else(isa):
    memory = np.random.default_rng(0).standard_normal(70_300, np.float32)
    buffers = memory[1:2], memory[3:134], memory[140:70_201]
    checksum = Checksum([buffer.nbytes for buffer in buffers], 2)
    addresses = [buffer.ctypes.data for buffer in buffers]
    before = checksum(addresses)

    def notices(*positions):
        memory[list(positions)] *= -1
        changed = checksum(addresses) != before
        memory[list(positions)] *= -1
        return changed

    assert all(map(notices, [1, *range(3, 134), *range(65_600, 65_750), *range(70_100, 70_201)]))
    assert not any(map(notices, [0, 2, 134, 139, 70_201]))
    assert notices(200, 264)
