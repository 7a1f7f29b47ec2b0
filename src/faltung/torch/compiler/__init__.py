"""The `torch.compile` backend "faltung", which PyTorch finds through the package's entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

from faltung.torch import functional
from faltung.torch.compiler import resizing
from faltung.torch.compiler.program import Program

_OURS: dict[object, Callable[..., Tensor]] = {
    torch.conv2d: functional.conv2d,
    torch.conv_transpose2d: functional.conv_transpose2d,
}


class _Once:
    """True, and equal only to itself."""


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Run inference on the network runtime, and a graph that needs gradients on our operators.

    The one option is "freeze": copy the weights on the first call, and never look at them again.
    """
    options = options or {}
    if unknown := sorted(options.keys() - {"freeze"}):
        raise ValueError(f'the only option of the faltung backend is "freeze", not {unknown}')
    if freeze := bool(options.get("freeze")):
        # Dynamo shares compiled code between calls of `torch.compile` whose options are equal,
        # so a model that is frozen again after more training would get its old weights back.
        options["freeze"] = _Once()
    if not _is_inference(module, [x for x in inputs if isinstance(x, Tensor)]):
        return _with_our_operators(module)

    def compile_graph(graph: fx.GraphModule, _: object) -> Program:
        facts: Any = torch._guards.TracingContext.get().fw_metadata
        weights = [i for i in facts.static_input_indices if not facts.input_info[i].mutates_data]
        return Program(graph, weights, freeze=freeze)

    # AOTAutograd turns the graph into pure ATen calls, and itself replays mutation and aliasing.
    resizing.keep_whole(module)
    lower = aot_autograd(inference_compiler=compile_graph, fw_compiler=boxed_nop)
    compiled: Callable[..., Any] = lower(module, inputs)
    return compiled


def _is_inference(module: fx.GraphModule, tensors: Sequence[Tensor]) -> bool:
    """Whether no result needs a gradient, and each input's memory holds its values."""
    graph = module.graph
    # With gradients on, an inner result may get out by being written into an input.
    results = graph.nodes if torch.is_grad_enabled() else graph.output_node().all_input_nodes
    values = [node.meta.get("example_value") for node in results if node.op != "placeholder"]
    differentiated = any(getattr(value, "requires_grad", False) for value in values)
    return not differentiated and not any(x.is_neg() for x in tensors)


def _with_our_operators(module: fx.GraphModule) -> Callable[..., Any]:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.target = _OURS.get(node.target, node.target)
            part.recompile()
    return module.forward
