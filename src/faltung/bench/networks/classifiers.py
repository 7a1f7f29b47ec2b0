"""Image classifiers. Their parameters are named as in timm, so that its trained files load."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES = 1000


def named(**layers: nn.Module) -> nn.Sequential:
    """Layers in sequence, under the given names."""
    return nn.Sequential(OrderedDict(layers))


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A convolution that keeps the size at stride 1, without the bias that a norm would cancel."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def _average() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Residual(nn.Sequential):
    """Named layers whose result is added to their input."""

    def __init__(self, **layers: nn.Module) -> None:
        super().__init__(OrderedDict(layers))

    def branch(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return y

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + x


def vgg(depths: Sequence[int]) -> nn.Module:
    """VGG without its classifier, given the number of convolutions in each stage."""
    layers: list[nn.Module] = []
    channels = 3
    for width, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        for _ in range(depth):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return named(features=nn.Sequential(*layers))


class ResNetBlock(nn.Module):
    """Convolutions given as (outputs, kernel, stride), and a shortcut around them."""

    def __init__(self, inputs: int, layers: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, channels = len(layers), inputs
        for index, (outputs, kernel, stride) in enumerate(layers, 1):
            self.add_module(f"conv{index}", conv(channels, outputs, kernel, stride))
            self.add_module(f"bn{index}", nn.BatchNorm2d(outputs))
            channels = outputs
        stride = max(layer[2] for layer in layers)
        self.downsample = nn.Sequential()
        if (channels, stride) != (inputs, 1):
            self.downsample.extend([conv(inputs, channels, 1, stride), nn.BatchNorm2d(channels)])

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index in range(1, self.depth + 1):
            y = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(y))
            if index == self.depth:
                y += self.downsample(x)
            y = torch.relu_(y)
        return y


def resnet(
    depths: Sequence[int], *, bottleneck: bool = False, small_images: bool = False
) -> nn.Module:
    """ResNet in the variant whose 3x3 layers do the striding. Small images keep their size in
    the stem, as is usual for CIFAR.
    """
    network = named(
        conv1=conv(3, 64, 3) if small_images else conv(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        act1=nn.ReLU(inplace=True),
        maxpool=nn.Identity() if small_images else nn.MaxPool2d(3, 2, 1),
    )
    channels = 64
    for stage, depth in enumerate(depths):
        width, blocks = 64 << stage, nn.Sequential()
        for index in range(depth):
            middle = width, 3, 2 if stage and not index else 1
            wide = [(width, 1, 1), middle, (4 * width, 1, 1)]
            layers = wide if bottleneck else [middle, (width, 3, 1)]
            blocks.append(ResNetBlock(channels, layers))
            channels = layers[-1][0]
        network.add_module(f"layer{stage + 1}", blocks)
    network.add_module("global_pool", _average())
    network.add_module("fc", nn.Linear(channels, CLASSES))
    return network


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the whole image."""

    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeezed, 1)
        self.conv_expand = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        squeezed = functional.silu(self.conv_reduce(functional.adaptive_avg_pool2d(x, 1)))
        return x * torch.sigmoid(self.conv_expand(squeezed))


def _inverted(
    shape: tuple[int, int, int, int], activation: Callable[..., nn.Module], *, excite: bool
) -> nn.Module:
    """Expand, depthwise and project, for (inputs, outputs, kernel, stride)."""
    inputs, outputs, kernel, stride = shape
    # Only the first block narrows its input, and it has no expansion.
    wide = 6 * inputs if outputs >= inputs else inputs
    convolutions = {"conv_dw": conv(wide, wide, kernel, stride, groups=wide)}
    if wide > inputs:
        convolutions = {"conv_pw": conv(inputs, wide)} | convolutions
    layers: dict[str, nn.Module] = {}
    for index, (name, layer) in enumerate(convolutions.items(), 1):
        layers[name] = layer
        layers[f"bn{index}"] = nn.BatchNorm2d(wide)
        layers[f"act{index}"] = activation(inplace=True)
    if excite:
        layers["se"] = SqueezeExcite(wide, inputs // 4)
    layers["conv_pwl" if wide > inputs else "conv_pw"] = conv(wide, outputs)
    layers[f"bn{len(convolutions) + 1}"] = nn.BatchNorm2d(outputs)
    return Residual(**layers) if (outputs, stride) == (inputs, 1) else named(**layers)


def _mobile(
    widths: Sequence[int],
    depths: Sequence[int],
    kernels: Sequence[int],
    activation: Callable[..., nn.Module],
    *,
    excite: bool,
) -> nn.Module:
    stages, channels, strides = nn.Sequential(), 32, (1, 2, 2, 2, 1, 2, 1)
    for width, depth, kernel, stride in zip(widths, depths, kernels, strides, strict=True):
        shapes = [(channels, width, kernel, stride)] + [(width, width, kernel, 1)] * (depth - 1)
        stages.append(nn.Sequential(*(_inverted(s, activation, excite=excite) for s in shapes)))
        channels = width
    return named(
        conv_stem=conv(3, 32, 3, 2),
        bn1=nn.BatchNorm2d(32),
        act1=activation(inplace=True),
        blocks=stages,
        conv_head=conv(channels, 1280),
        bn2=nn.BatchNorm2d(1280),
        act2=activation(inplace=True),
        global_pool=_average(),
        classifier=nn.Linear(1280, CLASSES),
    )


def mobilenetv2() -> nn.Module:
    """MobileNetV2 at width 1."""
    widths, depths = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    return _mobile(widths, depths, [3] * 7, nn.ReLU6, excite=False)


def efficientnet_b0() -> nn.Module:
    """EfficientNet-B0, without dropout."""
    widths, depths = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    return _mobile(widths, depths, (3, 3, 5, 3, 5, 5, 3), nn.SiLU, excite=True)


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(Residual):
    def __init__(self, width: int) -> None:
        wide = 4 * width
        super().__init__(
            conv_dw=nn.Conv2d(width, width, 7, padding=3, groups=width),
            norm=ChannelNorm(width),
            mlp=named(fc1=nn.Conv2d(width, wide, 1), act=nn.GELU(), fc2=nn.Conv2d(wide, width, 1)),
        )
        self.gamma = nn.Parameter(torch.empty(width).uniform_(0.2, 0.6))

    def branch(self, x: Tensor) -> Tensor:
        return super().branch(x) * self.gamma.reshape(1, -1, 1, 1)


def convnext_atto() -> nn.Module:
    """The smallest ConvNeXt, whose MLPs are 1x1 convolutions."""
    stages = nn.Sequential()
    for width, depth in ((40, 2), (80, 2), (160, 6), (320, 2)):
        downsample = nn.Sequential()
        if stages:
            downsample.extend([ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)])
        blocks = nn.Sequential(*(ConvNextBlock(width) for _ in range(depth)))
        stages.append(named(downsample=downsample, blocks=blocks))
    head = named(
        global_pool=nn.AdaptiveAvgPool2d(1),
        norm=ChannelNorm(320),
        flatten=nn.Flatten(),
        fc=nn.Linear(320, CLASSES),
    )
    stem = nn.Sequential(nn.Conv2d(3, 40, 4, 4), ChannelNorm(40))
    return named(stem=stem, stages=stages, head=head)
