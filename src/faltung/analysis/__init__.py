"""Shapes, costs and receptive fields, from traces alone. Nothing is compiled or run."""

from faltung.analysis.report import Analysis, TensorInfo
from faltung.analysis.sizes import Misfit, input_size_for
from faltung.analysis.tracking import ReceptiveField

__all__ = ["Analysis", "Misfit", "ReceptiveField", "TensorInfo", "input_size_for"]
