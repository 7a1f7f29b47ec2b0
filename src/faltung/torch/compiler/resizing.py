"""An operator that carries `interpolate` through AOTAutograd, which would turn it into gathers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx.operator_schemas import normalize_function
from torch.nn import functional

MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}  # with ONNX's names


def _interpolate(
    x: Tensor,
    size: Sequence[int] | None,
    scale: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
) -> Tensor:
    y: Tensor = functional.interpolate(x, size, scale, mode, align_corners)
    return y


_operator = torch.library.custom_op("faltung::interpolate", _interpolate, mutates_args=())
_operator.register_fake(_interpolate)
interpolate = torch.ops.faltung.interpolate.default


def keep_whole(module: fx.GraphModule) -> None:
    """Use the operator for the plain resizing of images in a graph of Dynamo's."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        call = normalize_function(
            functional.interpolate, node.args, node.kwargs, normalize_to_only_use_kwargs=True
        )
        assert call is not None
        given = call.kwargs
        size, scale = (
            value if isinstance(value, tuple | list | None) else (value, value)
            for value in (given["size"], given["scale_factor"])
        )
        plain = given["mode"] in MODES and not given["antialias"]
        whole = all(isinstance(factor, int | float) and factor % 1 == 0 for factor in scale or ())
        numbers = all(
            isinstance(n, int) or isinstance(n.meta.get("example_value"), torch.SymInt)
            for n in size or ()
        )
        if plain and whole and numbers and node.meta["example_value"].dim() == 4:
            node.target, node.kwargs = interpolate, {}
            node.args = given["input"], size, scale, given["mode"], given["align_corners"]
    module.recompile()
