"""Turn a float32 network into an 8-bit one."""

from faltung.quantization.quantizer import PERCENTILE, QuantizedNetwork, quantize
from faltung.quantization.report import LayerReport, Report

__all__ = ["PERCENTILE", "LayerReport", "QuantizedNetwork", "Report", "quantize"]
