"""Resizing and padding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from faltung.graph.model import ModelError, Node
from faltung.graph.operators.arguments import axes_of, choice, integer, integers, number, numbers
from faltung.graph.operators.layout import sliced
from faltung.graph.operators.registry import FLOATS, NUMBERS, operator
from faltung.graph.operators.taps import Method, Stretch, padding_taps, resizing_taps
from faltung.graph.primitives import Pad, Resample, Taps
from faltung.graph.trace import BYTES, NotNativeError, Tensor, Trace
from faltung.workload import ShapeError

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"


def _resampled(t: Trace, x: Tensor, filters: Mapping[int, Taps]) -> Tensor:
    """Filters along any axes. All but an image's height and width go one at a time."""
    if filters and len(x.shape) == 4 and min(filters) >= 2:
        height, width = (filters.get(axis) or padding_taps(x.shape[axis]) for axis in (2, 3))
        return t.apply(Resample(height, width), x)
    for axis, taps in filters.items():
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if len(x.shape) == 3 and axis == 2:  # A signal keeps its channels.
            y = _resampled(t, t.reshape(x, (*before, 1, size)), {3: taps})
        else:
            image = t.reshape(x, (math.prod(before), 1, size, math.prod(after)))
            y = _resampled(t, image, {2: taps})
        x = t.reshape(y, (*before, len(taps.indices), *after))
    return x


def _surrounded(t: Trace, x: Tensor, widths: Mapping[int, tuple[int, int]], fill: Tensor) -> Tensor:
    if not any(map(any, widths.values())):
        return x
    return t.apply(Pad(tuple(widths.get(axis, (0, 0)) for axis in range(len(x.shape)))), x, fill)


@operator("Pad", types=NUMBERS, parameters=(1, 3))
def pad(
    t: Trace,
    node: Node,
    x: Tensor,
    amounts: Tensor | None = None,
    value: Tensor | None = None,
    along: Tensor | None = None,
) -> Tensor:
    mode, rank = choice(node, "mode", "constant", "reflect", "edge", "wrap"), len(x.shape)
    pads = integers(node, "pads", amounts)
    axes = axes_of(integers(node, "axes", along, tuple(range(rank))), rank)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"{len(axes)} axes need {2 * len(axes)} pads, not {pads}")
    kept, widths = {}, {}
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        kept[axis] = range(max(-before, 0), x.shape[axis] + min(after, 0))
        if kept[axis].stop < kept[axis].start:
            if mode == "constant" and before + x.shape[axis] + after >= 0:
                raise NotNativeError  # Only padding is left.
            raise ShapeError(f"the pads {pads} crop more than all of shape {x.shape}")
        if before > 0 or after > 0:
            widths[axis] = max(before, 0), max(after, 0)
    x = sliced(t, x, kept)
    if mode == "constant":
        fill = t.reshape(value, ()) if value else t.scalar(number(node, "value", 0), x.dtype)
        return _surrounded(t, x, widths, fill)
    if any(x.shape[axis] == 0 for axis in widths):
        raise ShapeError(f"shape {x.shape} has no pixels to repeat")
    if x.constant is not None:
        raise NotNativeError
    return _resampled(t, x, {a: padding_taps(x.shape[a], *w, mode) for a, w in widths.items()})


def _targets(
    node: Node, lengths: Sequence[int], scales: Sequence[float], sizes: Sequence[int]
) -> list[tuple[int, float | None]]:
    """For each resized axis, its new size, and its scale unless that is the ratio of the sizes."""
    if bool(scales) == bool(sizes):
        raise ModelError("needs either scales or sizes")
    if len(given := scales or sizes) != len(lengths):
        raise ShapeError(f"needs a scale or size for each of {len(lengths)} axes, not {given}")
    if not all(0 < scale < 2**31 for scale in scales) or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot resize by or to {given}")
    if scales:
        # In float32, as ONNX Runtime has it: 10 pixels times 0.7 are 7, not 6.
        pairs = zip(lengths, scales, strict=True)
        return [(n if s == 1 else int(np.float32(n * s)), s) for n, s in pairs]
    policy = choice(node, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [(size, None) for size in sizes]
    ratios = [size / length for size, length in zip(sizes, lengths, strict=True) if length]
    scale = min(ratios, default=1) if policy == "not_larger" else max(ratios, default=1)
    return [(int(length * scale + 0.5), scale) for length in lengths]


@operator("Resize", "Upsample", types=(*FLOATS, *BYTES), parameters=(1, 2, 3))
def resize(
    t: Trace,
    node: Node,
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    if early := node.op == "Upsample" or node.opset < 11:
        region, scales = None, region
    method = Method(
        choice(node, "mode", "nearest", "linear", "cubic"),
        "asymmetric" if early else choice(node, "coordinate_transformation_mode", *_TRANSFORMS),
        "floor" if early else choice(node, "nearest_mode", *_ROUNDINGS),
        number(node, "cubic_coeff_a", -0.75),
        bool(integer(node, "antialias", 0)),
        bool(integer(node, "exclude_outside", 0)),
    )
    axes = axes_of(integers(node, "axes", default=tuple(range(len(x.shape)))), len(x.shape))
    lengths = [x.shape[axis] for axis in axes]
    targets = _targets(
        node, lengths, numbers(node, "scales", scales), integers(node, "sizes", sizes, ())
    )
    roi = (0.0,) * len(axes) + (1.0,) * len(axes)
    if method.transform == "tf_crop_and_resize":
        roi = numbers(node, "roi", region) or roi
        if len(roi) != 2 * len(axes) or not all(map(math.isfinite, roi)):
            raise ShapeError(f"roi must be {2 * len(axes)} finite numbers, not {roi}")
    if x.constant is not None:
        raise NotNativeError
    filters, outside = {}, {}
    for i, (axis, size, (output, scale)) in enumerate(zip(axes, lengths, targets, strict=True)):
        stretch = Stretch(size, output, scale, roi[i], roi[len(axes) + i])
        if stretch in ((size, size, None, 0, 1), (size, size, 1, 0, 1)):
            continue
        if not size or not output:
            raise NotNativeError
        # The early operators round towards the larger image's first pixel in both directions.
        shrinks = early and scale is not None and scale < 1
        chosen = method._replace(rounding="ceil") if shrinks else method
        filters[axis], outside[axis] = resizing_taps(chosen, stretch)
    fill = t.scalar(number(node, "extrapolation_value", 0), x.dtype)
    return _surrounded(t, _resampled(t, x, filters), outside, fill)
