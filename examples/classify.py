"""Classify photos with a trained ResNet-50, and time it.

The weights (102 MB, Apache-2.0) and class names are downloaded from Hugging Face on the first run.
"""

import argparse
import json
import shlex
import shutil
import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import onnx
import platformdirs
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from resnet_onnx import resnet50
from safetensors.numpy import load_file
from skimage import data

import faltung as fl
from faltung.files import write_whole

FOLDER = platformdirs.user_cache_path("faltung", False) / "example"
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def fetch() -> tuple[Path, Path]:
    """The model as an ONNX file, and a JSON file of its class names."""
    model, labels = FOLDER / "resnet50.onnx", FOLDER / "labels.json"
    if not (model.exists() and labels.exists()):
        FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download("microsoft/resnet-50", "config.json"), labels)
        weights = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
        with write_whole(model) as file:
            onnx.save(resnet50(weights), file, "protobuf")
    return model, labels


def prepare(photo: Image.Image) -> NDArray[np.float32]:
    """The photo's central square as a batch of one, normalised as in training."""
    pixels = np.asarray(ImageOps.fit(photo.convert("RGB"), (224, 224))) / 255
    x = ((pixels - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1)
    return np.ascontiguousarray(x[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", help="by default, three of scikit-image's")
    paths = parser.parse_args().photos
    try:
        photos = {path: ImageOps.exif_transpose(Image.open(path)) for path in paths} or {
            name: Image.fromarray(getattr(data, name)()) for name in ("cat", "coffee", "astronaut")
        }
        inputs = {name: prepare(photo) for name, photo in photos.items()}
        model, labels = fetch()
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")
    classes = json.loads(labels.read_text("utf-8"))["id2label"]
    first = next(iter(inputs.values()))

    start = time.perf_counter()
    net = fl.load(model)
    net(first)
    ready = time.perf_counter() - start

    for name, x in inputs.items():
        probabilities = net(x)[0]
        best = np.argsort(-probabilities)[:3]
        guesses = (f"{classes[str(i)].split(',')[0]} {probabilities[i]:.0%}" for i in best)
        print(f"{name}: {', '.join(guesses)}")

    seconds = statistics.median(timeit.repeat(lambda: net(first), number=1, repeat=30))
    print(f"\nResNet-50 at 224x224: {seconds * 1e3:.1f} ms a photo, {1 / seconds:.0f} a second")
    print(f"From loading the file to the first answer: {ready:.2f} s")
    program = Path(sys.executable).with_name("faltung")
    command = [str(program), "run", str(model), "PHOTO", "--imagenet", "--labels", str(labels)]
    print(f"\nOn the command line:\n{shlex.join(command)}")


if __name__ == "__main__":
    main()
