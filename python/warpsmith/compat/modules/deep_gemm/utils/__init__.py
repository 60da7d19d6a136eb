"""DeepGEMM's helpers for layouts and casts."""

from typing import Any

from warpsmith.compat._upstream import DEEP_GEMM

from . import layout, math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__ = [*layout.__all__, *math.__all__]
KNOWN = [*layout.KNOWN, *math.KNOWN]


def __getattr__(name: str) -> Any:
    return DEEP_GEMM.missing(f"utils.{name}", KNOWN)
