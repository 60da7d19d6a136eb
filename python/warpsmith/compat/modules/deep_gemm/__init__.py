"""Warpsmith under DeepGEMM's names: dense and grouped GEMMs, and the mega MoE layer."""

from typing import Any

from warpsmith.compat._upstream import DEEP_GEMM

from . import mega, testing, utils  # noqa: F401
from .gemm import *  # noqa: F403
from .mega import *  # noqa: F403
from .settings import *  # noqa: F403
from .utils import *  # noqa: F403

# Programs import these long before they know whether they will call them.
_KNOWN = """
    einsum fp8_einsum tf32_hc_prenorm_gemm fp8_gemm_nt_skip_head_mid
    fp8_mqa_logits fp8_paged_mqa_logits fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits
    get_paged_mqa_logits_metadata
    cublaslt_gemm_nt cublaslt_gemm_nn cublaslt_gemm_tn cublaslt_gemm_tt
    k_grouped_fp8_gemm_nt_contiguous k_grouped_fp8_gemm_tn_contiguous
    k_grouped_bf16_gemm_tn_contiguous
""".split()


def __getattr__(name: str) -> Any:
    return DEEP_GEMM.missing(name, [*_KNOWN, *utils.KNOWN])
