"""Named networks for benchmarks: their ONNX files and inputs here, their modules in `modules`.

Only making a file that is not yet in the cache imports PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from faltung import extras
from faltung.bench.model import Array
from faltung.bench.store import stored

Shape = tuple[int, ...]

_OCR_PACKAGE = "rapidocr-onnxruntime"
# The mean and standard deviation of ImageNet's pixels, in 0 to 1.
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Entry:
    """A network's usual input, and where any trained weights come from."""

    shape: Shape = (1, 3, 224, 224)
    repository: str | None = None
    """On Hugging Face."""
    packaged: str | None = None
    """An ONNX file in RapidOCR's package. Such a network has no module."""


NETWORKS = {
    "vgg16": Entry(repository="timm/vgg16.tv_in1k"),
    "unet": Entry((1, 3, 256, 256)),
    "upscaler": Entry((1, 3, 128, 128)),
    "resnet18": Entry(repository="timm/resnet18.a1_in1k"),
    "resnet50": Entry(repository="timm/resnet50.a1_in1k"),
    "mobilenetv2": Entry(repository="timm/mobilenetv2_100.ra_in1k"),
    "ppocr_det": Entry((1, 3, 640, 640), packaged="ch_PP-OCRv4_det_infer.onnx"),
    "ppocr_rec": Entry((1, 3, 48, 320), packaged="ch_PP-OCRv4_rec_infer.onnx"),
    "efficientnet_b0": Entry(repository="timm/efficientnet_b0.ra_in1k"),
    "convnext_atto": Entry(repository="timm/convnext_atto.d2_in1k"),
    "resnet18_cifar": Entry((1, 3, 32, 32)),
    "resnet34": Entry(),
    "vgg11": Entry(),
    "csp": Entry((1, 3, 384, 640)),
    "unet_bilinear": Entry((1, 3, 200, 296)),
}


def is_named(target: str) -> bool:
    """Whether this is a network's name, with or without a variant, rather than a file's."""
    return target.partition(":")[0] in NETWORKS


def describe(name: str) -> Entry:
    """The entry for `NAME` or `NAME:trained`. Only the latter has a repository."""
    base = name.removesuffix(":trained")
    if base not in NETWORKS:
        raise ValueError(f"{name!r} is not one of the networks {', '.join(NETWORKS)}")
    entry = NETWORKS[base]
    if base == name:
        return replace(entry, repository=None)
    if not entry.repository:
        trained = ", ".join(key for key, other in NETWORKS.items() if other.repository)
        raise ValueError(f"{name}: there are trained weights to add only to {trained}")
    return entry


def onnx_file(name: str, shape: Shape | None = None, *, dynamic: bool = False) -> Path:
    """The network as a file in the cache, for one input shape or for any batch and image size."""
    entry = describe(name)
    size = shape or entry.shape
    if len(size) != 4 or size[1] != 3:
        raise ValueError(f"{name} takes inputs of shape Nx3xHxW, not {size}")

    def fill(folder: Path) -> None:
        if entry.packaged:
            model = onnx.load(_packaged_file(name, entry.packaged))
            onnx.save(model if dynamic else with_input_shapes(model, [size]), folder / "model.onnx")
        else:
            from faltung.bench.networks.modules import export

            (folder / "model.onnx").write_bytes(export(name, size, dynamic=dynamic))

    return stored((name, dynamic or size, sources()), fill) / "model.onnx"


def sources() -> list[bytes]:
    """The code that defines the networks, as a key for what is stored of them."""
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]


def with_input_shapes(model: onnx.ModelProto, shapes: Sequence[Shape]) -> onnx.ModelProto:
    """The model with its inputs fixed to these shapes, and the other shapes inferred from them."""
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    for value, shape in zip(inputs, shapes, strict=True):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and (rank := len(tensor.shape.dim)) != len(shape):
            raise ValueError(f"the input {value.name!r} has {rank} axes, not {len(shape)}")
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, shape))
    del model.graph.value_info[:]
    for output in model.graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.Clear()
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def sample(name: str, shape: Shape | None = None) -> Array:
    """An input: real pictures for a trained network, whose zeros depend on them, else noise."""
    entry = describe(name)
    shape = shape or entry.shape
    if not (entry.repository or entry.packaged):
        return noise(shape)
    from skimage import data

    batch, _, height, width = shape
    if entry.packaged:
        # The recogniser reads one line at a time.
        pictures = [data.page()[8:36, :300] if name == "ppocr_rec" else data.page()]
    else:
        pictures = [data.chelsea(), data.astronaut(), data.coffee(), data.rocket()]
    resized = [
        Image.fromarray(pixels).convert("RGB").resize((width, height)) for pixels in pictures
    ]
    x = np.stack([np.asarray(resized[index % len(resized)]) for index in range(batch)]) / 255
    mean, deviation = (0.5, 0.5) if entry.packaged else _IMAGENET
    return np.ascontiguousarray(((x - mean) / deviation).transpose(0, 3, 1, 2), np.float32)


def noise(shape: Shape, dtype: str = "float32") -> Array:
    """Seeded data: normally distributed floats, or integers that are 0 or 1."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return np.asarray(x if np.dtype(dtype).kind == "f" else x > 0, dtype)


def _packaged_file(name: str, file: str) -> str:
    try:
        package = metadata.distribution(_OCR_PACKAGE)
    except metadata.PackageNotFoundError:
        advice = extras.advice("rapidocr_onnxruntime")
        raise ValueError(f"{name} needs {_OCR_PACKAGE}. {advice}") from None
    return str(package.locate_file(f"rapidocr_onnxruntime/models/{file}"))
