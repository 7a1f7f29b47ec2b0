"""Winograd's minimal filtering: exact transforms, and the short programs that apply them."""

from faltung.winograd.algorithms import Algorithm, algorithm, error_growth, transforms
from faltung.winograd.points import default_points
from faltung.winograd.program import Program

__all__ = ["Algorithm", "Program", "algorithm", "default_points", "error_growth", "transforms"]
