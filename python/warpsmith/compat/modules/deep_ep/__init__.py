"""Warpsmith under DeepEP's names: low-latency dispatch and combine, and engram."""

from typing import Any

import torch
from warpsmith.compat._upstream import DEEP_EP

from . import utils
from .buffer import Buffer
from .elastic import ElasticBuffer
from .utils.event import EventOverlap

__all__ = ["Buffer", "ElasticBuffer", "EventOverlap", "topk_idx_t", "utils"]

topk_idx_t = torch.int64


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(name, ["Config", "EPHandle", "EventHandle"])
