"""An accelerated model behaves as it did before."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch_helpers import assert_close, operators_of, randn

from faltung.torch import accelerate

X = randn(2, 4, 7, 6)


class Net(nn.Module):
    def __init__(self, padding_mode="zeros"):
        super().__init__()
        torch.manual_seed(0)
        self.down = nn.Conv2d(4, 6, 3, padding=1, bias=False, padding_mode=padding_mode)
        self.norm = nn.BatchNorm2d(6)
        self.up = nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1)

    def forward(self, x):
        y = self.up(self.norm(self.down(x)).relu_(), output_size=[14, 11])
        return y.view(y.shape[0], -1)


class Tagged(nn.Conv2d):
    tag = "kept"


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def on_faltung(model, x=X):
    names = operators_of(model, x)
    return "faltung::convolution" in names and "aten::convolution" not in names


def twins(model):
    """The model accelerated, and a float64 copy that is not."""
    oracle = copy.deepcopy(model).double()
    return accelerate(model), oracle


def train(model, x, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
def test_training_follows_pytorch(padding_mode):
    model, oracle = twins(Net(padding_mode))
    assert on_faltung(copy.deepcopy(model))
    train(model, X)
    train(oracle, X.double())
    for name, value in oracle.state_dict().items():
        assert_close(model.state_dict()[name], value)


def test_the_model_keeps_its_parameters_hooks_and_description():
    model, calls = Net(), []
    model.down.register_forward_pre_hook(lambda *_: calls.append("before"))
    model.down.register_forward_hook(lambda *_: calls.append("after"))
    model.up.register_full_backward_hook(lambda *_: calls.append("backward"))

    def description():
        return repr(model), list(model.state_dict()), list(map(id, model.parameters()))

    before = description()
    assert accelerate(accelerate(model)) is model
    assert description() == before
    model(X).sum().backward()
    assert calls == ["before", "after", "backward"]


def test_new_weights_are_always_used():
    model, oracle = twins(Net().eval())
    state = copy.deepcopy(model.state_dict())
    for change in (
        lambda net: train(net, X.to(net.up.weight.dtype)),
        lambda net: net.load_state_dict(state),
        lambda net: net.down.weight.data.mul_(-2),
    ):
        with torch.inference_mode():
            model(X)
        change(model)
        change(oracle)
        with torch.inference_mode():
            assert_close(model(X), oracle(X.double()))


@pytest.mark.parametrize("make", [Net, lambda: Tagged(4, 6, 3), lambda: nn.LazyConv2d(6, 3)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_accelerated_and_independent(make, clone):
    original = make()
    cls = type(original)
    model = clone(accelerate(original))
    assert isinstance(model, cls)
    assert on_faltung(model)
    assert on_faltung(model)  # A lazy layer has changed its class by now.
    for parameter in model.parameters():
        parameter.data.zero_()
    assert original(X).any()
    assert not model(X).any()


@pytest.mark.parametrize("first", [False, True])
def test_parametrizations_come_and_go(first):
    layer = nn.Conv2d(4, 6, 3)
    parametrizations.weight_norm(accelerate(layer) if first else layer)
    accelerate(layer)
    train(layer, X)
    assert on_faltung(copy.deepcopy(layer))
    expected = torch.conv2d(X.double(), layer.weight.double(), layer.bias.double())
    assert_close(layer(X), expected)
    parametrize.remove_parametrizations(layer, "weight")
    assert on_faltung(layer)
    assert_close(layer(X), expected)


def test_what_we_do_not_serve_goes_to_pytorch():
    assert type(accelerate(Doubled(4, 6, 3))) is Doubled
    model = accelerate(Net())
    with torch.autocast("cpu"):
        assert model(X).dtype == torch.bfloat16
    assert on_faltung(model.double(), X.double())
    assert model.bfloat16()(X.bfloat16()).dtype == torch.bfloat16
    assert model.float().to("meta")(X.to("meta")).shape == (2, 4 * 14 * 11)
    with pytest.raises(TypeError, match="Module"):
        accelerate(model.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "export",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, X.double()),
        lambda model: torch.export.export(model, (X.double(),)).module(),
        torch.fx.symbolic_trace,
    ],
)
def test_exported_models_do_not_need_faltung(export):
    layers = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 4, 3))
    model, oracle = twins(layers.double())
    exported = export(model)
    assert "faltung::convolution" not in operators_of(exported, X.double())
    assert_close(exported(X.double()), oracle(X.double()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_function_transforms_and_forward_mode():
    x = X.double()

    def derivatives(layer):
        yield torch.func.vmap(torch.func.grad(lambda image: layer(image).square().sum()))(x)
        with torch.autograd.forward_ad.dual_level():
            y = layer(torch.autograd.forward_ad.make_dual(x, x.flip(0)))
            yield torch.autograd.forward_ad.unpack_dual(y).tangent

    ours, theirs = (list(derivatives(layer)) for layer in twins(nn.Conv2d(4, 6, 3).double()))
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
@pytest.mark.parametrize("scenario", ["distributed", "loader", "fork"])
def test_other_processes(scenario, tmp_path):
    script = Path(__file__).with_name("torch_processes.py")
    subprocess.run([sys.executable, script, scenario, tmp_path], check=True, timeout=120)


@pytest.mark.slow
def test_the_example_reaches_the_same_accuracy_both_ways(tmp_path):
    script, plot = Path(__file__).parents[1] / "examples" / "train_mnist.py", tmp_path / "loss.png"
    command = [sys.executable, script, "--epochs", "1", "--plot", plot]
    theirs, ours = map(float, re.findall(r"([\d.]+)%", subprocess.check_output(command, text=True)))
    assert ours > 94
    assert abs(ours - theirs) <= 1
    assert plot.read_bytes().startswith(b"\x89PNG")
