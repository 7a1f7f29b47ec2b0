"""Nodes that have no native form, run by onnx's reference operators.

onnx is imported on first use, because its reference operators are slow to load.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.graph.constants import Array
from faltung.graph.model import ModelError, Node
from faltung.graph.operators import lookup
from faltung.graph.trace import Tensor, widened_type

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

# Shape inference reads the values of inputs such as axes and repeats, never of larger ones.
PARAMETER_ELEMENTS = 64

# The reference starts at these versions, which only added to the earlier ones.
_FIRST_IMPLEMENTED = {"DequantizeLinear": 19}

_evaluators: weakref.WeakKeyDictionary[Node, ReferenceEvaluator] = weakref.WeakKeyDictionary()


def _evaluator(node: Node) -> ReferenceEvaluator:
    """Made once, and kept for as long as the node."""
    if (found := _evaluators.get(node)) is None:
        found = _evaluators[node] = _new_evaluator(node)
    return found


def _new_evaluator(node: Node) -> ReferenceEvaluator:
    import onnx
    from onnx.reference import ReferenceEvaluator

    from faltung.graph.protos import to_proto

    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.inputs, node.outputs)
    )
    opsets = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    opsets[node.domain] = max(node.opset, _FIRST_IMPLEMENTED.get(node.op, 1))
    graph = onnx.helper.make_graph([to_proto(node)], "cold", inputs, outputs)
    return ReferenceEvaluator(graph, opsets)


def _widened(value: Any) -> Any:
    """An array with float16 made float32. Sequences and absent optionals pass unchanged."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return np.asarray(value, np.float32 if value.dtype == np.float16 else None)


def evaluate(node: Node, arrays: Mapping[str, Array]) -> list[Array]:
    """One result for each of `node.outputs`, from `arrays` that hold all of `node.inputs`.

    An omitted output gets an empty array. float16 becomes float32, going in and coming out.
    """
    feeds = {name: _widened(arrays[name]) for name in node.inputs if name}
    try:
        with np.errstate(all="ignore"):
            results = iter(_evaluator(node).run(None, feeds))
    except Exception as error:  # The reference reports bad input with any kind of exception.
        cause = error.__cause__ or error
        raise ModelError(f"{node} failed: {str(cause) or type(cause).__name__}") from error
    return [_widened(next(results)) if name else np.empty(0) for name in node.outputs]


def predicted(node: Node, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The results whose shape and type ONNX can tell without computing them."""
    import onnx

    from faltung.graph.protos import schema, to_proto

    if (definition := schema(node)) is None:
        return {}
    helper, types, values = onnx.helper, {}, {}
    for name, x in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        types[name] = helper.make_tensor_type_proto(element, x.shape)
        if x.constant is not None and math.prod(x.shape) <= PARAMETER_ELEMENTS:
            with contextlib.suppress(ModelError):  # A weight may have no values.
                values[name] = onnx.numpy_helper.from_array(x.constant.value)
    try:
        results = onnx.shape_inference.infer_node_outputs(
            definition,
            to_proto(node),
            types,
            values,
            opset_imports=[helper.make_opsetid(node.domain, node.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # Evaluating the node will say what is wrong with it.
    found = {}
    for name, result in results.items():
        kind = result.tensor_type
        sizes = kind.shape.dim
        if (
            kind.elem_type
            and kind.HasField("shape")
            and all(s.HasField("dim_value") for s in sizes)
        ):
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            found[name] = Tensor(tuple(size.dim_value for size in sizes), widened_type(dtype))
    return found


def _has_reference(node: Node) -> bool:
    try:
        _evaluator(node)
    except (RuntimeError, ValueError, TypeError, AssertionError):
        return False
    return True


def unsupported(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that have neither a rule nor a reference implementation."""
    return [node for node in nodes if lookup(node) is None and not _has_reference(node)]


def check_runnable(nodes: Iterable[Node]) -> None:
    """Raise one `ModelError` that lists every unsupported node."""
    if missing := unsupported(nodes):
        lines = (f"  {n} ({n.domain or 'ai.onnx'}, opset {n.opset})" for n in missing)
        raise ModelError("\n".join(["the model has nodes that cannot be run:", *lines]))
