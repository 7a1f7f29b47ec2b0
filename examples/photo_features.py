"""Run a photo through the first ten convolutions of a trained ResNet-18, and time each one.

The weights (47 MB, Apache-2.0) are downloaded from Hugging Face on the first run.
"""

import argparse
import timeit

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import load_file
from skimage import data

import faltung as fl

Array = NDArray[np.float32]

MODEL = "timm/resnet18.a1_in1k"
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])
BATCH_NORM_EPSILON = 1e-5


class Features:
    """ResNet-18's stem and first two stages, printing a line for each convolution."""

    def __init__(self, weights: dict[str, Array]) -> None:
        self.weights = weights
        self.seconds = self.flops = 0.0

    def __call__(self, x: Array) -> Array:
        x = max_pool(self.convolve("conv1", "bn1", x, stride=2))
        for block, stride in (("layer1.0", 1), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)):
            shortcut = x
            if stride > 1:
                names = f"{block}.downsample.0", f"{block}.downsample.1"
                shortcut = self.convolve(*names, x, stride=stride, activation=None)
            x = self.convolve(f"{block}.conv1", f"{block}.bn1", x, stride=stride)
            x = self.convolve(f"{block}.conv2", f"{block}.bn2", x, residual=shortcut)
        return x

    def convolve(
        self,
        name: str,
        norm: str,
        x: Array,
        *,
        stride: int = 1,
        activation: str | None = "relu",
        residual: Array | None = None,
    ) -> Array:
        w, bias = self.fold(name, norm)
        kernel = w.shape[-1]
        conv = fl.Conv2d(
            w, bias, stride=stride, padding=kernel // 2, layout="NHWC", activation=activation
        )
        y = conv(x, residual)  # The first call compiles the kernels and packs the weights.

        seconds = min(timeit.repeat(lambda: conv(x, residual), number=1, repeat=20))
        flops = 2 * y.size * w[0].size
        self.seconds += seconds
        self.flops += flops
        shape = "x".join(map(str, y.shape[1:]))
        print_row(f"{name:22}{kernel}x{kernel}/{stride}{shape:>14}", seconds, flops)
        return y

    def fold(self, name: str, norm: str) -> tuple[Array, Array]:
        """The weights and bias that do a convolution and its batch norm in one."""
        gamma, beta, mean, variance = (
            self.weights[f"{norm}.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gamma / np.sqrt(variance + np.float32(BATCH_NORM_EPSILON))
        return self.weights[f"{name}.weight"] * scale[:, None, None, None], beta - mean * scale


def max_pool(x: Array) -> Array:
    """3x3 with stride 2. Padding with zeros is right, because `x` comes from a ReLU."""
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
    return np.ascontiguousarray(windows.max(axis=(-2, -1)))


def print_row(label: str, seconds: float, flops: float) -> None:
    print(f"{label:41}{seconds * 1e3:9.2f} ms{flops / seconds / 1e9:7.0f} GFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="by default, scikit-image's astronaut")
    path = parser.parse_args().photo
    try:
        pixels = np.asarray(Image.open(path).convert("RGB")) if path else data.astronaut()
    except OSError as error:
        parser.exit(1, f"cannot read the photo: {error}\n")
    x = ((pixels[None] / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)

    features = Features(load_file(hf_hub_download(MODEL, "model.safetensors")))
    print(f"{MODEL} on a photo of {pixels.shape[1]}x{pixels.shape[0]}")
    y = features(x)
    print_row("all convolutions", features.seconds, features.flops)
    print(f"Features: shape {y.shape}, mean {y.mean():.4f}, {np.mean(y > 0):.0%} active")


if __name__ == "__main__":
    main()
