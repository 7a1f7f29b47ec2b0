"""Runs a fully convolutional network over a large image in windows, without seams."""

from faltung.tiling.plan import Tiling, TilingError, plan_tiling
from faltung.tiling.run import run_tiled

__all__ = ["Tiling", "TilingError", "plan_tiling", "run_tiled"]
