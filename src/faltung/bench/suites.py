"""Named lists of layers and of networks."""

from __future__ import annotations

from collections.abc import Iterator

from faltung.notation import parse_workload
from faltung.workload import Axis, Workload


def _layer(inputs: int, outputs: int, size: int, kernel: int, stride: int, groups: int) -> Workload:
    axis = Axis(size, kernel, stride, before=kernel // 2, after=kernel // 2)
    return Workload(1, inputs, outputs, groups, axis, axis)


def _resnet50() -> Iterator[Workload]:
    """All but the stride-1 3x3 layers, in the variant whose 3x3 layers do the striding."""
    yield _layer(3, 64, 224, 7, 2, 1)
    channels, size = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield _layer(channels, width, size, 1, 1, 1)
        if stride > 1:
            yield _layer(width, width, size, 3, stride, 1)
        yield _layer(channels, 4 * width, size, 1, stride, 1)
        channels, size = 4 * width, size // stride
        yield _layer(width, channels, size, 1, 1, 1)
        yield _layer(channels, width, size, 1, 1, 1)


def _mobilenetv2() -> Iterator[Workload]:
    yield _layer(3, 32, 224, 3, 2, 1)
    yield _layer(32, 32, 112, 3, 1, 32)
    yield _layer(32, 16, 112, 1, 1, 1)
    channels, size = 16, 112
    # A stage's third and later blocks repeat its second, so they are left out.
    stages = ((24, (2, 1)), (32, (2, 1)), (64, (2, 1)), (96, (1, 1)), (160, (2, 1)), (320, (1,)))
    for outputs, strides in stages:
        for stride in strides:
            wide = 6 * channels
            yield _layer(channels, wide, size, 1, 1, 1)
            yield _layer(wide, wide, size, 3, stride, wide)
            channels, size = outputs, size // stride
            yield _layer(wide, channels, size, 1, 1, 1)
    yield _layer(channels, 1280, size, 1, 1, 1)


def _parse(*layers: str) -> tuple[Workload, ...]:
    return tuple(map(parse_workload, layers))


NETWORK_SUITES = {
    "networks": (
        "vgg16",
        "unet",
        "upscaler",
        "resnet18",
        "resnet50",
        "mobilenetv2",
        "ppocr_det",
        "ppocr_rec",
    ),
    "more-networks": (
        "efficientnet_b0",
        "convnext_atto",
        "resnet34",
        "vgg11",
        "csp",
        "unet_bilinear",
    ),
}

# The networks of `training`, and the shapes that they train on unless another is given.
TRAINING_SHAPES = {
    "resnet18": (32, 3, 32, 32),
    "unet": (2, 3, 256, 256),
    "resnet50": (8, 3, 224, 224),
    "mobilenetv2": (8, 3, 224, 224),
    "resnet18_cifar": (32, 3, 32, 32),
}

SUITES: dict[str, tuple[Workload, ...]] = {
    "3x3": _parse(
        "1x32x256x256,3x3,p1",
        "1x32x80x80,k64,3x3,p1",
        "1x48x135x240,3x3,p1",
        "1x64x128x128,3x3,p1",
        "1x64x56x56,3x3,p1",
        "1x96x75x75,3x3,p1",
        "1x128x64x64,3x3,p1",
        "1x128x28x28,3x3,p1",
        "1x192x35x35,3x3,p1",
        "1x256x40x40,3x3,p1",
        "1x256x28x28,k512,3x3,p1",
        "1x512x20x20,3x3,p1",
    ),
    "resnet50-layers": tuple(dict.fromkeys(_resnet50())),
    "mobilenetv2-layers": tuple(dict.fromkeys(_mobilenetv2())),
    "large-kernels": _parse(
        "1x32x112x112,5x5,p2",
        "1x64x56x56,5x5,p2",
        "1x96x27x27,k256,5x5,p2",
        "1x64x56x56,7x7,p3",
        "1x128x28x28,7x7,p3",
        "1x32x64x64,9x9,p4",
    ),
    "dilated": _parse(
        "1x32x128x128,3x3,p2,d2",
        "1x64x64x64,3x3,p4,d4",
        "1x256x32x32,3x3,p2,d2",
        "1x256x64x64,3x3,p4,d4",
        "1x512x33x33,k256,3x3,p6,d6",
    ),
    # Layers on which other libraries are slow. The last two are meant for the gradients and int8.
    "cliffs": _parse(
        *(f"1x96x65x65,3x3,p{d},d{d},g{groups}" for groups in (1, 96) for d in (1, 2, 6, 12)),
        "32x8x32x32,5x5,p2",
        "1x128x32x100,k256,3x3,p1,g128",
    ),
    "asymmetric": _parse(
        "1x128x17x17,1x7,p0x3",
        "1x128x17x17,k192,7x1,p3x0",
        "8x160x17x17,1x7,p0x3",
        "8x192x17x17,7x1,p3x0",
        "1x64x73x73,1x7,p0x3",
        "1x64x73x73,7x1,p3x0",
    ),
    "grouped": _parse(
        "1x128x56x56,3x3,p1,g8",
        "1x512x28x28,3x3,p1,g32",
        "1x512x14x14,3x3,p1,g32",
        "1x1024x14x14,3x3,p1,g32",
        "1x384x13x13,3x3,p1,g2",
    ),
    "small-maps": _parse(
        "1x512x7x7,3x3,p1",
        "1x256x14x14,3x3,p1",
        "1x512x14x14,3x3,p1",
        "16x512x7x7,3x3,p1",
        "16x256x14x14,3x3,p1",
        "32x128x16x16,3x3,p1",
    ),
    "strided": _parse(
        "1x32x160x160,k64,3x3,s2,p1",
        "1x64x56x56,k128,3x3,s2,p1",
        "1x128x56x56,3x3,s2,p1",
        "1x256x28x28,3x3,s2,p1",
        "1x512x14x14,3x3,s2,p1",
    ),
    "scaling": _parse(
        "1x64x112x112,3x3,p1",
        "1x256x56x56,3x3,p1",
        "1x512x28x28,3x3,p1",
        "1x128x112x112,3x3,s2,p1",
        "1x512x56x56,k256,1x1",
        "1x3x512x512,k64,7x7,s2,p3",
    ),
    "filters": tuple(_layer(1, 1, 1024, kernel, 1, 1) for kernel in (3, 5, 7, 9, 11)),
    "layouts": _parse(
        "1x64x112x112,3x3,p1",
        "1x128x56x56,3x3,p1",
        "1x256x28x28,3x3,p1",
        "1x128x56x56,3x3,s2,p1",
        "1x64x56x56,k256,1x1",
        "1x1024x14x14,k256,1x1",
        "1x144x56x56,3x3,p1,g144",
    ),
    "oneshot": _parse(
        "1x32x128x128,3x3,p1",
        "1x64x56x56,3x3,p1",
        "1x64x112x112,3x3,p1",
        "1x128x56x56,3x3,p1",
        "1x256x56x56,3x3,p1",
    ),
    "latency": _parse(
        "1x64x56x56,3x3,p1",
        "1x256x28x28,3x3,p1",
        "1x64x56x56,k256,1x1",
        "1x144x56x56,3x3,p1,g144",
        "1x3x224x224,k64,7x7,s2,p3",
    ),
}
