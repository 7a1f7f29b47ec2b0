"""A network's inputs and their default shapes, however the file declares them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from faltung.graph.model import ModelError
from faltung.graph.primitives import Shape
from faltung.graph.trace import check_size

InputShape = Sequence[int] | Mapping[str, Sequence[int]]

DATA_LAYERS = "Data", "HDF5Data", "ImageData", "MemoryData"
INPUT_LAYERS = "Input", *DATA_LAYERS


def default_shapes(net: Any, layers: Sequence[Any], given: InputShape | None) -> dict[str, Shape]:
    """The shape of each input in the file's order. A lone `given` shape is the first input's."""
    declared = _net_inputs(net)
    batches: dict[str, str] = {}  # The input whose batch size a label has.
    for layer in layers:
        if layer.type == "Input":
            shapes = [tuple(shape.dim) for shape in layer.input_param.shape] or [()]
            if len(shapes) not in (1, len(layer.top)):
                raise ModelError(f"layer {layer.name!r} needs one shape, or one for each top")
            declared += zip(layer.top, shapes * len(layer.top), strict=False)
        elif layer.type in DATA_LAYERS and layer.top:
            images, *labels = layer.top
            declared += [(images, _images(layer)), *((name, ()) for name in labels)]
            batches.update(dict.fromkeys(labels, images))
    if not declared:
        raise ModelError("the network has no inputs in this phase")
    found = dict(declared)
    if len(found) < len(declared):
        raise ModelError(f"an input is declared twice: {[name for name, _ in declared]}")

    if given is not None:
        for name, shape in (
            given if isinstance(given, Mapping) else {declared[0][0]: given}
        ).items():
            if name not in found:
                raise ValueError(f"input_shape names {name!r}, but the inputs are {list(found)}")
            found[name] = _checked(shape)
    found |= {name: found[name] or found[images][:1] for name, images in batches.items()}
    for name, shape in found.items():
        if min(shape, default=0) < 1:
            raise ModelError(
                f"the file does not give the size of the input {name!r}: "
                "give an input_shape, such as (64, 3, 32, 32)"
            )
        check_size(shape, f"the input {name!r}")
    return found


def _checked(shape: Any) -> Shape:
    problem = f"input_shape must hold positive integers, not {shape!r}"
    if not isinstance(shape, Sequence) or not all(isinstance(n, numbers.Integral) for n in shape):
        raise TypeError(problem)
    if min(shape, default=0) < 1:
        raise ValueError(problem)
    return tuple(map(int, shape))


def _net_inputs(net: Any) -> list[tuple[str, Shape]]:
    sizes = tuple(net.input_dim)
    shapes = [tuple(shape.dim) for shape in net.input_shape]
    shapes += [sizes[start : start + 4] for start in range(0, len(sizes), 4)]
    if len(sizes) % 4 or len(shapes) not in (0, len(net.input)):
        raise ModelError("each input needs one input_shape or four input_dim")
    return list(zip(net.input, shapes or [()] * len(net.input), strict=True))


def _images(layer: Any) -> Shape:
    """The shape of a data layer's batches, with 0 for what only its database knows."""
    if layer.type == "MemoryData":
        options = layer.memory_data_param
        return options.batch_size, options.channels, options.height, options.width
    transform, options = layer.transform_param, layer.data_param
    channels, height, width = 0, 0, 0
    if layer.type == "ImageData":
        options = layer.image_data_param
        channels, height, width = (
            3 if options.is_color else 1,
            options.new_height,
            options.new_width,
        )
    elif transform.force_color or transform.force_gray:
        channels = 3 if transform.force_color else 1
    elif len(transform.mean_value) > 1:
        channels = len(transform.mean_value)
    crop = transform.crop_size or options.crop_size
    return options.batch_size, channels, crop or height, crop or width
