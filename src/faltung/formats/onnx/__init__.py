"""ONNX files."""

from faltung.formats.onnx.reader import Source, load
from faltung.formats.onnx.writer import save, to_model

__all__ = ["Source", "load", "save", "to_model"]
