"""The helpers that DeepEP's scripts import."""

from .event import EventOverlap

__all__ = ["EventOverlap"]
