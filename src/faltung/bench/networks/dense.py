"""Networks that give a map for an image: segmentation, upscaling and a detector's backbone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from faltung.bench.networks.classifiers import Residual, conv


def _unit(layer: nn.Conv2d, activation: Callable[..., nn.Module]) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), activation(inplace=True))


def _double(inputs: int, outputs: int) -> nn.Sequential:
    return _unit(conv(inputs, outputs, 3), nn.ReLU) + _unit(conv(outputs, outputs, 3), nn.ReLU)


class UNet(nn.Module):
    """U-Net with padded convolutions. Each level below the first halves the image's sides."""

    def __init__(self, widths: Sequence[int], classes: int, *, bilinear: bool = False) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(_double(*pair) for pair in pairwise((3, *widths)))
        self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList()
        for below, width in pairwise(reversed(widths)):
            self.upsamplers.append(
                nn.Upsample(scale_factor=2, mode="bilinear")
                if bilinear
                else nn.ConvTranspose2d(below, width, 2, 2)
            )
            self.decoders.append(_double(width + (below if bilinear else width), width))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for encoder in self.encoders:
            skips.append(encoder(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), upsampler(x)], 1))
        y: Tensor = self.head(x)
        return y


def upscaler() -> nn.Module:
    """Eighteen 3x3 layers with PReLU between them, whose result is an image 4 times as wide."""
    layers: list[nn.Module] = []
    for inputs in [3] + [64] * 16:
        layers += [nn.Conv2d(inputs, 64, 3, padding=1), nn.PReLU(64)]
    return nn.Sequential(*layers, nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))


class CrossStage(nn.Module):
    """Half the channels pass through residual blocks, and every partial result is joined."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        self.enter = _unit(conv(width, width), nn.SiLU)
        self.blocks = nn.ModuleList(
            Residual(**{name: _unit(conv(half, half, 3), nn.SiLU) for name in ("first", "second")})
            for _ in range(depth)
        )
        self.join = _unit(conv((2 + depth) * half, width), nn.SiLU)
        self.halves = [half, half]

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).split(self.halves, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        y: Tensor = self.join(torch.cat(parts, 1))
        return y


class PoolingPyramid(nn.Module):
    """Joins a map with its maxima over 5x5, 9x9 and 13x13."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = _unit(conv(width, width // 2), nn.SiLU)
        self.join = _unit(conv(2 * width, width), nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        y: Tensor = self.join(torch.cat(parts, 1))
        return y


def csp_backbone() -> nn.Module:
    """A backbone of the kind that small YOLO detectors have."""
    network = _unit(conv(3, 32, 3, 2), nn.SiLU)
    for width, depth in ((64, 1), (128, 2), (256, 2), (512, 1)):
        network.extend([_unit(conv(width // 2, width, 3, 2), nn.SiLU), CrossStage(width, depth)])
    return network.append(PoolingPyramid(512))
