"""The convolutions of three networks at batch 1, in the notation of `parse_workload`."""


def _vgg16():
    inputs = 3
    for size, outputs, count in (
        (224, 64, 2),
        (112, 128, 2),
        (56, 256, 3),
        (28, 512, 3),
        (14, 512, 3),
    ):
        for _ in range(count):
            yield f"1x{inputs}x{size}x{size},k{outputs},3x3,p1"
            inputs = outputs


def _bottleneck(inputs, size, middle, outputs, stride, groups=1):
    if groups == 1 or middle != inputs:
        yield f"1x{inputs}x{size}x{size},k{middle},1x1"
    yield f"1x{middle}x{size}x{size},3x3,s{stride},p1,g{groups}"
    yield f"1x{middle}x{size // stride}x{size // stride},k{outputs},1x1"


def _resnet50():
    yield "1x3x224x224,k64,7x7,s2,p3"
    inputs, size = 64, 56
    for middle, count, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        yield f"1x{inputs}x{size}x{size},k{4 * middle},1x1,s{first_stride}"
        for stride in [first_stride] + [1] * (count - 1):
            yield from _bottleneck(inputs, size, middle, 4 * middle, stride)
            inputs, size = 4 * middle, size // stride


def _mobilenetv2():
    yield "1x3x224x224,k32,3x3,s2,p1"
    yield from _bottleneck(32, 112, 32, 16, 1, groups=32)
    inputs, size = 16, 112
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, count, first_stride in stages:
        for stride in [first_stride] + [1] * (count - 1):
            yield from _bottleneck(inputs, size, 6 * inputs, outputs, stride, groups=6 * inputs)
            inputs, size = outputs, size // stride
    yield "1x320x7x7,k1280,1x1"


NETWORKS = {"vgg16": [*_vgg16()], "resnet50": [*_resnet50()], "mobilenetv2": [*_mobilenetv2()]}
