"""Warpsmith under DeepEP's names: dispatch and combine in both modes, and engram."""

from typing import Any

import torch
from warpsmith.compat._upstream import DEEP_EP

from . import utils
from .buffer import Buffer
from .elastic import ElasticBuffer
from .elastic_throughput import EPHandle
from .throughput import Config
from .utils.event import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
    "utils",
]

topk_idx_t = torch.int64


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(name)
