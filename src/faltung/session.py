"""A stand-in for ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto, TypeProto, helper

from faltung.conv.arrays import Array, TensorLike
from faltung.formats.onnx import Source
from faltung.graph.model import Port
from faltung.network import load

# Callers look for this name to learn where their model runs.
_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is ONNX's, such as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs a model on the CPU, whichever providers are asked for.

    Of `sess_options`, only `intra_op_num_threads` has an effect. Other options are accepted so
    that a program written for ONNX Runtime needs no change. `network` is the `Network` inside.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        threads = getattr(sess_options, "intra_op_num_threads", 0)
        self.network = load(path_or_bytes, threads=threads or None)
        self._options = sess_options
        # Some programs ask for these on every call.
        graph = self.network.graph
        self._inputs, self._outputs, self._overridable = (
            [_argument(port, graph.containers.get(port.name)) for port in ports]
            for ports in (graph.inputs, graph.outputs, graph.overridable)
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, TensorLike],
        run_options: Any = None,
    ) -> list[Array]:
        """The named tensors, or all outputs if none are named."""
        names = output_names or [output.name for output in self._outputs]
        results = self.network.run(input_feed, names)
        return [results[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs."""
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's description and custom metadata."""
        header = self.network.graph.header
        return ModelMetadata(
            header.producer_name,
            header.graph_name,
            header.domain,
            header.doc_string,
            header.graph_doc_string,
            header.model_version,
            dict(self.network.graph.metadata),
        )

    def get_session_options(self) -> Any:
        """The `sess_options` that were given."""
        return self._options

    def get_providers(self) -> list[str]:
        """Always the CPU's."""
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The CPU has none."""
        return {_PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Has no effect, since every model runs on the CPU."""

    def disable_fallback(self) -> None:
        """Has no effect, since there is no other provider to fall back on."""

    enable_fallback = disable_fallback


def _argument(port: Port, container: TypeProto | None) -> NodeArg:
    if container is None:
        code = 0 if port.dtype is None else helper.np_dtype_to_tensor_dtype(port.dtype)
        container = helper.make_tensor_type_proto(code, None)
    return NodeArg(port.name, _type_name(container), list(port.shape or ()))


def _type_name(proto: TypeProto) -> str:
    def element(code: int) -> str:
        return str(TensorProto.DataType.Name(code)).lower()

    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            entry = proto.map_type
            return f"map({element(entry.key_type)},{_type_name(entry.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(proto.sparse_tensor_type.elem_type)})"
    return f"tensor({element(proto.tensor_type.elem_type)})"
