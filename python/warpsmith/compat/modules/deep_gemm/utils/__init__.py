"""DeepGEMM's helpers for layouts."""

from . import layout

__all__ = ["layout"]
