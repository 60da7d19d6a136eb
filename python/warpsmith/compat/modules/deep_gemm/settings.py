"""DeepGEMM's global settings. Each also reaches the real package, for the calls that go there."""

from collections.abc import Callable
from typing import Any

import torch
from warpsmith.compat._upstream import DEEP_GEMM

__all__ = [
    "get_compile_mode",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "use_deterministic_algorithms",
]

current: dict[str, Any] = {
    "set_num_sms": 0,
    "set_compile_mode": 0,
    "set_pdl": False,
    "set_tc_util": 100,
    "set_mk_alignment_for_contiguous_layout": 128,
}


def setter(name: str) -> Callable[[Any], None]:
    def set_value(value: Any) -> None:
        current[name] = value
        DEEP_GEMM.tell(name, value)

    return set_value


def getter(name: str) -> Callable[[], Any]:
    return lambda: current[name]


def set_num_sms(new_num_sms: int) -> None:
    """Zero stands for all."""
    if new_num_sms < 0:
        raise ValueError(f"new_num_sms: must not be negative, not {new_num_sms}")
    setter("set_num_sms")(new_num_sms)


def get_num_sms() -> int:
    properties = torch.cuda.get_device_properties
    return int(
        current["set_num_sms"] or properties(torch.cuda.current_device()).multi_processor_count
    )


# In mode 1 a GEMM loads its kernels and launches nothing.
set_compile_mode, get_compile_mode = setter("set_compile_mode"), getter("set_compile_mode")

# These tune DeepGEMM's own kernels. Ours always overlap their launches and are reproducible.
set_pdl, get_pdl = setter("set_pdl"), getter("set_pdl")
set_tc_util, get_tc_util = setter("set_tc_util"), getter("set_tc_util")
set_ignore_compile_dims = setter("set_ignore_compile_dims")
set_block_size_multiple_of = setter("set_block_size_multiple_of")
use_deterministic_algorithms = setter("use_deterministic_algorithms")
