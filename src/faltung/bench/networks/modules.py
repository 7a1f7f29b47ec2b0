"""The named networks as PyTorch modules with weights, and their export to ONNX."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from faltung.bench.networks import Shape, classifiers, dense, describe

_BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "vgg16": lambda: classifiers.vgg((2, 2, 3, 3, 3)),
    "vgg11": lambda: classifiers.vgg((1, 1, 2, 2, 2)),
    "resnet18": lambda: classifiers.resnet((2, 2, 2, 2)),
    "resnet34": lambda: classifiers.resnet((3, 4, 6, 3)),
    "resnet18_cifar": lambda: classifiers.resnet((2, 2, 2, 2), small_images=True),
    "resnet50": lambda: classifiers.resnet((3, 4, 6, 3), bottleneck=True),
    "mobilenetv2": classifiers.mobilenetv2,
    "efficientnet_b0": classifiers.efficientnet_b0,
    "convnext_atto": classifiers.convnext_atto,
    "unet": lambda: dense.UNet((32, 64, 128, 256, 512), classes=2),
    "unet_bilinear": lambda: dense.UNet((24, 48, 96, 192), classes=5, bilinear=True),
    "upscaler": dense.upscaler,
    "csp": dense.csp_backbone,
}


def module(name: str) -> nn.Module:
    """A new module in evaluation mode, with seeded weights or, for `NAME:trained`, trained ones."""
    entry = describe(name)
    if entry.packaged:
        raise ValueError(f"{name} exists only as an ONNX file")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = _BUILDERS[name.removesuffix(":trained")]()
        if entry.repository:
            _load(network, entry.repository)
        else:
            _randomise(network)
    return network.eval()


def fold_batch_norms(network: nn.Module) -> nn.Module:
    """Merge each batch norm into the convolution before it, in place, as exporters do."""
    for parent in list(network.modules()):
        for (name, layer), (next_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(name, nn.utils.fuse_conv_bn_eval(layer, norm))
                parent.add_module(next_name, nn.Identity())
    return network


def export(name: str, shape: Shape, *, dynamic: bool) -> bytes:
    """The network as an ONNX model of opset 17, from `x` to `y`."""
    network, file = module(name), io.BytesIO()
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings(), torch.no_grad():
        # The newer exporter would need onnxscript.
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            rank = network(x := torch.zeros(shape)).dim()
        except RuntimeError as error:
            raise ValueError(f"{name} cannot take an input of shape {shape}: {error}") from None
        axes["y"] = {0: "batch", 2: "y_height", 3: "y_width"} if rank == 4 else {0: "batch"}
        torch.onnx.export(
            network,
            (x,),
            file,  # type: ignore[arg-type]
            input_names=["x"],
            output_names=["y"],
            opset_version=17,
            dynamic_axes=axes if dynamic else None,
            dynamo=False,
        )
    return file.getvalue()


def _load(network: nn.Module, repository: str) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(repository, "model.safetensors"), "pt") as file:
        network.load_state_dict({key: file.get_tensor(key) for key in network.state_dict()})


def _randomise(network: nn.Module) -> None:
    """Draw the weights, then scale them so that on noise each layer's result is of unit size."""

    def rescale(layer: nn.Module, _: object, y: Tensor) -> Tensor:
        size = y.square().mean().sqrt()
        for parameter in layer.parameters():
            parameter.div_(size)
        return y / size

    hooks = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            hooks.append(layer.register_forward_hook(rescale))
        elif isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            layer.weight.uniform_(0.7, 1.3)
            layer.bias.normal_(std=0.1)
        elif isinstance(layer, nn.PReLU):
            layer.weight.uniform_(0.05, 0.3)
    network.eval()(torch.randn(1, 3, 128, 128))
    for hook in hooks:
        hook.remove()
