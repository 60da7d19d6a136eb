"""Warpsmith under DeepGEMM's names: dense and grouped GEMMs, and the mega MoE layer."""

from typing import NoReturn

from warpsmith.compat._missing import refuse

from . import utils
from .gemm import (
    bf16_gemm_nt,
    fp8_gemm_nt,
    get_num_sms,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
    set_num_sms,
)
from .mega import (
    SymmBuffer,
    fp8_mega_moe,
    get_symm_buffer_for_mega_moe,
    transform_weights_for_mega_moe,
)
from .utils.layout import (
    align,
    ceil_div,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
    transform_sf_into_required_layout,
)

fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
transform_weights_for_mega_moe_sm90 = transform_weights_for_mega_moe

__all__ = [
    "SymmBuffer",
    "align",
    "bf16_gemm_nt",
    "ceil_div",
    "fp8_fp4_gemm_nt",
    "fp8_gemm_nt",
    "fp8_mega_moe",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_num_sms",
    "get_symm_buffer_for_mega_moe",
    "get_tma_aligned_size",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_num_sms",
    "transform_sf_into_required_layout",
    "transform_weights_for_mega_moe",
    "transform_weights_for_mega_moe_sm90",
    "utils",
]


def __getattr__(name: str) -> NoReturn:
    refuse(f"deep_gemm.{name}")
