"""The `onnx.backend` interface. Pass this module to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from faltung.formats.onnx import Source
from faltung.graph.model import ModelError
from faltung.network import Network, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class FaltungRep(BackendRep):
    """A model that is ready to run."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._results = namedtupledict("Outputs", [port.name for port in network.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for one array, a list of them, or a dict by name."""
        if isinstance(inputs, Mapping):
            named = self.network.run(inputs)
            return self._results(*(named[port.name] for port in self.network.outputs))
        results = self.network(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._results(*(results if len(self.network.outputs) > 1 else [results]))


class FaltungBackend(Backend):
    """Of the keyword arguments, `threads` and `algorithm` go to `load`.

    The rest are ignored, since ONNX's test runner passes its own, such as tolerances.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the device is the CPU."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every node of the model can run on the device."""
        try:
            load(model)
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **kwargs: Any) -> FaltungRep:
        """Load a model."""
        if not cls.supports_device(device):
            raise ValueError(f"device must be 'CPU', not {device!r}")
        options = {key: kwargs[key] for key in ("threads", "algorithm") if key in kwargs}
        return FaltungRep(load(model, **options))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on a list or dict of arrays, in `opset_version` or else the newest."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        fed, made = (
            [helper.make_empty_tensor_value_info(name) for name in names if name]
            for names in (inputs, node.output)
        )
        newest = defs.onnx_ml_opset_version() if node.domain else defs.onnx_opset_version()
        model = helper.make_model(
            helper.make_graph([node], node.op_type, fed, made),
            opset_imports=[helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))],
        )
        return cls.prepare(model, device, **kwargs).run(inputs)


is_compatible = FaltungBackend.is_compatible
prepare = FaltungBackend.prepare
run_model = FaltungBackend.run_model
run_node = FaltungBackend.run_node
supports_device = FaltungBackend.supports_device
