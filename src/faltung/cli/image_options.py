"""The options that say how an image becomes an input."""

from __future__ import annotations

from typing import Annotated

import typer
from typer.models import OptionInfo

from faltung.cli.images import Layout, Preprocessing
from faltung.cli.options import numbers, sizes


def _option(name: str, text: str, metavar: str | None = None) -> OptionInfo:
    option: OptionInfo = typer.Option(
        name, help=text, metavar=metavar, case_sensitive=False, rich_help_panel="Images"
    )
    return option


Resize = Annotated[str | None, _option("--resize", "The shorter side, or both sides.", "N|HxW")]
Crop = Annotated[str | None, _option("--crop", "Cut this out of the centre.", "N|HxW")]
Bgr = Annotated[bool, _option("--bgr", "The model takes blue, green, red.")]
Scale = Annotated[
    str | None, _option("--scale", "A factor on pixels of 0..255; 1/255 by default.", "X")
]
Mean = Annotated[str | None, _option("--mean", "Subtracted after scaling.", "X[,X,X]")]
Std = Annotated[str | None, _option("--std", "Divides after the mean is subtracted.", "X[,X,X]")]
ImageNet = Annotated[
    bool, _option("--imagenet", "Defaults of --resize 256, --crop 224 and ImageNet's mean and std.")
]
InputLayout = Annotated[Layout | None, _option("--layout", "If the model's input does not tell.")]


def preprocessing(
    *,
    resize: str | None,
    crop: str | None,
    bgr: bool,
    scale: str | None,
    mean: str | None,
    std: str | None,
    imagenet: bool,
    layout: Layout | None,
) -> Preprocessing:
    """Check the options' values and combine them."""
    if imagenet:
        if not resize and not crop:
            resize, crop = "256", "224"
        order = slice(None, None, -1 if bgr else 1)
        mean = mean or ",".join(["0.485", "0.456", "0.406"][order])
        std = std or ",".join(["0.229", "0.224", "0.225"][order])
    sides = sizes(resize, "--resize", 2) if resize else ()
    centre = sizes(crop, "--crop", 2) if crop else ()
    factors, divisors = numbers(scale, "--scale") if scale else (), numbers(std or "1", "--std")
    if len(factors) > 1:
        raise ValueError("--scale takes one number: --std takes one for each channel")
    if 0 in factors + divisors:
        raise ValueError("--scale and --std cannot be 0")
    return Preprocessing(
        resize=(sides[0], sides[1]) if len(sides) == 2 else next(iter(sides), None),
        crop=(centre[0], centre[-1]) if centre else None,
        bgr=bgr,
        scale=next(iter(factors), None),
        mean=numbers(mean or "0", "--mean"),
        std=divisors,
        layout=layout,
    )
