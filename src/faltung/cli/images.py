"""Image files as network inputs, and network outputs as images."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from faltung.graph.model import Port

Array = NDArray[Any]
Size = tuple[int, int]
"""Height and width."""
Layout = Literal["NCHW", "NHWC"]

FORMATS = {
    ".bmp": "BMP",
    ".gif": "GIF",
    ".jpeg": "JPEG",
    ".jpg": "JPEG",
    ".pgm": "PPM",
    ".png": "PNG",
    ".ppm": "PPM",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow's own conversion


@dataclass(frozen=True)
class Picture:
    """A decoded image. Pillow keeps only the high bytes of 16-bit colour, so `low` has the rest."""

    image: Image.Image
    low: Image.Image | None

    @staticmethod
    def open(path: Path) -> Picture:
        """A file's first picture, turned as its EXIF data asks."""
        with path.open("rb") as file:
            try:
                # Naming the formats keeps out those for which Pillow would start another program.
                formats = sorted(set(FORMATS.values()))
                image = _decoded(Image.open(file, formats=formats))
                again = Image.open(file, formats=formats)
                return Picture(image, _decoded(again) if _swap_bytes(again) else None)
            except UnidentifiedImageError:
                raise ValueError("not an image of a known format") from None
            except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
                raise ValueError(f"cannot decode the image: {error}") from error

    def pixels(self, channels: int, size: Size | None = None) -> NDArray[np.float32]:
        """Grey, RGB or RGBA from 0 to 255, as (height, width, channels), resized if asked."""
        if channels not in _MODES:
            raise ValueError(f"an image gives 1, 3 or 4 channels, but the model takes {channels}")
        image = self.image
        planes: list[Array]
        if self.low is not None:
            colours = (np.asarray(image, np.float32) * 256 + np.asarray(self.low)) / 257
            planes = [colours[..., :3] @ _LUMA] if channels == 1 else [*colours.transpose(2, 0, 1)]
        elif image.mode[0] in "IF":  # Pillow would clip these. White is 65535, or 1 in floats.
            white = 1 if image.mode == "F" else 65535
            planes = [np.asarray(image, np.float32) * np.float32(255 / white)] * 3
        else:
            image = image.convert("RGBA") if image.mode == "P" else image
            return np.atleast_3d(_resized(image.convert(_MODES[channels]), size))
        planes.append(np.full_like(planes[0], 255))
        return np.dstack([_resized(Image.fromarray(plane), size) for plane in planes[:channels]])


def _decoded(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _swap_bytes(image: ImageFile.ImageFile) -> bool:
    """If it has 16-bit colour, have it decoded in the other byte order, which gives low bytes."""
    for index, tile in enumerate(image.tile):
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (match := re.fullmatch("(RGB[AX]?;16)([BLN])", str(layout))):
            return False
        is_big = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
        image.tile[index] = tile._replace(args=(match[1] + ("L" if is_big else "B"), *rest))
    return bool(image.tile)


def _resized(image: Image.Image, size: Size | None) -> NDArray[np.float32]:
    image = image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image
    return np.array(image, np.float32)


@dataclass(frozen=True)
class Preprocessing:
    """Resize, cut out the centre, order the channels, then take (pixel * scale - mean) / std.

    What is None follows from the model's input.
    """

    resize: int | Size | None = None
    """A size, or the length of the shorter side."""
    crop: Size | None = None
    bgr: bool = False
    scale: float | None = None
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    layout: Layout | None = None

    def channels_last(self, port: Port) -> bool:
        """Whether images go into this input as NHWC."""
        if self.layout:
            return self.layout == "NHWC"
        shape = port.shape or ()
        return len(shape) >= 3 and shape[-1] in _MODES and shape[-3] not in _MODES

    def scale_for(self, port: Port) -> float:
        """The factor on pixels: by default they go to 0..1, unless the input takes integers."""
        if self.scale is not None:
            return self.scale
        return 1 if port.dtype is not None and port.dtype.kind in "iu" else 1 / 255

    def read(self, path: Path, port: Port) -> Array:
        """An image file as a batch of one for this input."""
        shape = (None,) * 4 if port.shape is None else port.shape
        if len(shape) not in (3, 4):
            raise ValueError(f"the input {port.name!r} has {len(shape)} axes, so it takes no image")
        last = self.channels_last(port)
        fixed = [size if isinstance(size, int) else 0 for size in shape[-3:]]
        height, width, channels = fixed if last else (*fixed[1:], fixed[0])

        picture = Picture.open(path)
        values = picture.pixels(channels or 3, self._size(picture.image, height, width))
        if self.crop or isinstance(self.resize, int):
            values = _centre(values, self.crop or (height or len(values), width or values.shape[1]))
        values = _swap(values) if self.bgr else values
        for name, numbers in (("mean", self.mean), ("std", self.std)):
            if len(numbers) not in (1, values.shape[2]):
                raise ValueError(f"{len(numbers)} values of {name} for {values.shape[2]} channels")
        values *= np.float32(self.scale_for(port))
        values -= np.array(self.mean, np.float32)
        values /= np.array(self.std, np.float32)

        x: Array = values if last else values.transpose(2, 0, 1)
        if port.dtype is not None and port.dtype.kind in "iu":
            x, limits = x.round(), np.iinfo(port.dtype)
            if x.min() < limits.min or x.max() > limits.max:
                raise ValueError(f"values from {x.min():g} to {x.max():g} do not fit {port.dtype}")
        return np.ascontiguousarray(x[None] if len(shape) == 4 else x, port.dtype)

    def picture(self, y: Array, port: Port, limits: tuple[float, ...] | None) -> Image.Image:
        """An output as an 8-bit image, with the layout and channel order that `port` has.

        `limits` are the values of black and white. Integers are by default taken as they are. With
        other than 1, 3 or 4 channels, a pixel is the index of its largest channel.
        """
        shape = y.shape
        while y.ndim > 2 and len(y) == 1:
            y = y[0]
        if y.ndim not in (2, 3) or not y.size or y.dtype.kind not in "fiub":
            raise ValueError(f"an output of shape {shape} is not one image: write it as .npy")
        y = np.atleast_3d(y if y.ndim == 2 or self.channels_last(port) else y.transpose(1, 2, 0))
        if y.shape[2] not in _MODES:
            if y.shape[2] > 256:
                raise ValueError(f"{y.shape[2]} channels do not fit an image: write them as .npy")
            return Image.fromarray(y.argmax(axis=2).astype(np.uint8))
        white = {"f": 255 * self.scale_for(port), "b": 1}.get(y.dtype.kind, 255)
        low, high = limits or (0, white)
        scaled = np.nan_to_num((y.astype(np.float32) - low) * (255 / (high - low)))
        values = scaled.clip(0, 255).round().astype(np.uint8)
        values = _swap(values) if self.bgr else values
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)

    def _size(self, image: Image.Image, height: int, width: int) -> Size | None:
        """What to resize to, given the sides that the model fixes, with 0 for a free one."""
        if isinstance(self.resize, tuple):
            return self.resize
        if self.resize:
            ratio = self.resize / min(image.size)
        elif self.crop or not (height or width):
            return None
        elif height and width:
            return height, width
        else:
            ratio = height / image.height or width / image.width
        return max(1, round(image.height * ratio)), max(1, round(image.width * ratio))


def _centre(values: Array, size: Size) -> Array:
    top, left = (values.shape[0] - size[0]) // 2, (values.shape[1] - size[1]) // 2
    if min(top, left) < 0:
        raise ValueError(f"cannot cut {size} out of an image of {values.shape[:2]}: see --resize")
    return values[top : top + size[0], left : left + size[1]]


def _swap(values: Array) -> Array:
    """Exchange red and blue."""
    return values if values.shape[2] == 1 else values[..., [2, 1, 0, 3][: values.shape[2]]]
