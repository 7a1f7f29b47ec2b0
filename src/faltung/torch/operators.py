"""Registers `faltung::convolution` and its backward operator, whose derivatives are each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.torch import native

_WINDOW = (
    "SymInt[2] stride, SymInt[2] padding, SymInt[2] dilation, bool transposed, "
    "SymInt[2] output_padding, SymInt groups"
)
_NO_WINDOW_GRADIENTS = (None,) * len(native.Window._fields)

_library: Any = torch.library.Library("faltung", "DEF")  # type: ignore[no-untyped-call]
for _schema in (
    f"convolution(Tensor x, Tensor w, Tensor? bias, {_WINDOW}) -> Tensor",
    (
        f"convolution_backward(Tensor dy, Tensor x, Tensor w, bool[3] wanted, {_WINDOW})"
        " -> (Tensor, Tensor, Tensor)"
    ),
):
    _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])

convolution = torch.ops.faltung.convolution.default
convolution_backward = torch.ops.faltung.convolution_backward.default


def _fake_convolution(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    return native.new_image(torch.convolution(x, w, *others).shape, x, w)


def _fake_backward(dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool], *_: Any) -> Any:
    return native.new_gradients(dy, x, w, wanted)


def _gradients(
    dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool], window: Sequence[Any]
) -> list[Tensor | None]:
    results = convolution_backward(dy, x, w, wanted, *window)
    return [result if asked else None for result, asked in zip(results, wanted, strict=True)]


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, *ctx.window = inputs
    ctx.save_for_backward(x, w)


def _first_derivatives(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    return *_gradients(dy, x, w, ctx.needs_input_grad[:3], ctx.window), *_NO_WINDOW_GRADIENTS


def _save_backward_factors(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    dy, x, w, wanted, *ctx.window = inputs
    ctx.save_for_backward(dy, x, w)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[y for y, asked in zip(output, wanted, strict=True) if not asked])


def _second_derivatives(
    ctx: Any, ddx: Tensor | None, ddw: Tensor | None, ddb: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of `dy . (conv(ddx, w) + conv(x, ddw) + ddb)` for dy, x and w."""
    (dy, x, w), window = ctx.saved_tensors, ctx.window
    for_dy = for_x = for_w = None
    if ctx.needs_input_grad[0]:
        pairs = [(a, b) for a, b in ((ddx, w), (x, ddw)) if a is not None and b is not None]
        terms = [convolution(a, b, None, *window) for a, b in pairs]
        if ddb is not None:
            terms.append(ddb[:, None, None].expand_as(dy))
        for_dy = sum(terms[1:], terms[0]) if terms else None
    if ctx.needs_input_grad[1] and ddw is not None:
        for_x = _gradients(dy, x, ddw, (True, False, False), window)[0]
    if ctx.needs_input_grad[2] and ddx is not None:
        for_w = _gradients(dy, ddx, w, (False, True, False), window)[1]
    return for_dy, for_x, for_w, None, *_NO_WINDOW_GRADIENTS


def _register(operator: Any, kernel: Any, fake: Any, save: Any, derivatives: Any) -> None:
    _library.impl(operator, kernel, "CPU")
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, derivatives, setup_context=save, lib=_library)


_register(convolution, native.convolution, _fake_convolution, _save_factors, _first_derivatives)
_register(
    convolution_backward,
    native.convolution_backward,
    _fake_backward,
    _save_backward_factors,
    _second_derivatives,
)
