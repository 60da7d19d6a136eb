"""Warpsmith under DeepEP's names: low-latency dispatch and combine, and engram."""

from typing import NoReturn

import torch
from warpsmith.compat._missing import refuse

from . import utils
from .buffer import Buffer
from .elastic import ElasticBuffer
from .utils.event import EventOverlap

__all__ = ["Buffer", "ElasticBuffer", "EventOverlap", "topk_idx_t", "utils"]

topk_idx_t = torch.int64


def __getattr__(name: str) -> NoReturn:
    refuse(f"deep_ep.{name}")
