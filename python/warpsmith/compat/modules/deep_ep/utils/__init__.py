"""The helpers that DeepEP's scripts import."""

from typing import Any

from warpsmith.compat._upstream import DEEP_EP

from .event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]


def __getattr__(name: str) -> Any:
    # Python tries an attribute before it imports a submodule of that name.
    if name in ("envs", "math", "testing"):
        raise AttributeError(name)
    return DEEP_EP.missing(f"utils.{name}")
