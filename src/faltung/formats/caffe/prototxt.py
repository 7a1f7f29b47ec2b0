"""Parse a network's description, bring its legacy forms up to date, and choose a phase's layers."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from faltung.formats import limits
from faltung.formats.caffe import schema
from faltung.graph.model import ModelError

# Legacy types that differ from today's by more than case and underscores.
_RENAMED = {
    "conv": "Convolution",
    "pool": "Pooling",
    "images": "ImageData",
    "softmaxloss": "SoftmaxWithLoss",
}
# Where the oldest form's options belong now, and those that have another name there.
_V0_OPTIONS = {
    "Concat": "concat_param",
    "Convolution": "convolution_param",
    "Data": "data_param",
    "Dropout": "dropout_param",
    "HDF5Data": "hdf5_data_param",
    "ImageData": "image_data_param",
    "InnerProduct": "inner_product_param",
    "LRN": "lrn_param",
    "Pooling": "pooling_param",
}
_V0_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
}


def parse(path: Path, types: Iterable[str]) -> tuple[Any, str | None]:
    """The network with all its layers in today's form, and a note on its first unknown field.

    `types` are today's names for the types of layer.
    """
    limits.check_bytes(path.stat().st_size, path, limits.MAX_TEXT_BYTES)
    # A comment may be in any encoding. In a name, the parser refuses the escape with its line.
    text = path.read_text("utf-8-sig", "backslashreplace")
    note = None
    try:
        net = _parse(path, text)
    except ModelError as error:
        note = str(error)
        net = _parse(path, text, note)
    limits.check_nodes(len(net.layer) + len(net.layers))
    if net.layer and net.layers:
        raise ModelError(f"{path} mixes 'layer' with the legacy 'layers'")
    _upgrade(net, {name.lower(): name for name in types} | _RENAMED)
    if not net.layer:
        raise ModelError(f"{path} has no layers, so it does not describe a Caffe network")
    return net, note


def _parse(path: Path, text: str, first_error: str | None = None) -> Any:
    """The second attempt, after a `first_error`, skips unknown fields."""
    lenient = first_error is not None
    try:
        return text_format.Parse(text, schema.prototxt()(), allow_unknown_field=lenient)
    except RecursionError:
        raise ModelError(f"{path} is nested too deeply") from None
    except text_format.ParseError as error:
        line = error.GetLine() or text.count("\n") + 1
        problem = str(error).split(" : ", 1)[-1]
        message = f"{path}, line {line}: {problem[:200]}"
        if lenient and message != first_error:  # which is where a missing brace first shows
            message += f" The cause may be at {first_error}"
        raise ModelError(message) from None


def _copy(source: Any, target: Any, renamed: dict[str, str]) -> None:
    """Copy the fields that both messages have. A single value may go to a repeated field."""
    for field, value in source.ListFields():
        name = renamed.get(field.name, field.name)
        if name not in target.DESCRIPTOR.fields_by_name:
            continue
        place = getattr(target, name)
        if hasattr(place, "MergeFrom") and hasattr(value, "MergeFrom"):
            place.MergeFrom(value)
        elif hasattr(place, "append"):
            place.append(value)
        else:
            setattr(target, name, value)


def _upgrade(net: Any, types: dict[str, str]) -> None:
    paddings: dict[str, Any] = {}
    for old in net.layers:
        kind = old.layer.type if old.HasField("layer") else schema.chosen(old, "type")
        if kind == "padding" and len(old.bottom) == len(old.top) == 1:
            paddings[old.top[0]] = old
            continue
        layer = net.layer.add(type=types.get(kind.replace("_", "").lower(), kind))
        for index, name in enumerate(old.param):
            layer.param.add(name=name, share_mode=[*old.blob_share_mode[index:], 0][0])
        old.ClearField("param")
        old.ClearField("type")
        _copy(old, layer, {})
        if not old.HasField("layer"):
            continue
        layer.name = old.layer.name
        # The oldest files pad in a layer of its own, before a convolution or a pooling.
        padding = paddings.get(layer.bottom[0]) if layer.bottom else None
        if padding is not None and layer.type in ("Convolution", "Pooling"):
            layer.bottom[0], old.layer.pad = padding.bottom[0], padding.layer.pad
        if layer.type in _V0_OPTIONS:
            _copy(old.layer, getattr(layer, _V0_OPTIONS[layer.type]), _V0_FIELDS)


def _meets(state: Any, rule: Any) -> bool:
    return bool(
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def select(net: Any, phase: str | None) -> list[Any]:
    """The layers that the network's state includes, each with a name and its phase."""
    if phase is not None:
        net.state.phase = phase.upper()
    layers = []
    for index, layer in enumerate(net.layer):
        layer.name = layer.name or f"layer{index}"
        if layer.include and layer.exclude:
            raise ModelError(f"layer {layer.name!r} has both include and exclude rules")
        met = any(_meets(net.state, rule) for rule in layer.include or layer.exclude)
        if met == bool(layer.include):
            if not layer.HasField("phase"):
                layer.phase = net.state.phase
            layers.append(layer)
    return layers
