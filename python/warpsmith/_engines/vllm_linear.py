"""vLLM's dense layers in block FP8, on Hopper, where our GEMM is known to be the faster.

The kernel that vLLM chose still prepares the weights, so it remains a valid fallback. We replace
only its matrix multiplication.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.warmup import deep_gemm_warmup

from .. import _native
from .._allocate import is_fp8
from .._gemm import gemm, quantize
from .._preload import preloading
from .._torch import SCALE_BLOCK
from . import NAME, logger

Multiply = Callable[..., Tensor]

# The shapes of the weights whose kernels could not be loaded.
declined: set[tuple[int, ...]] = set()


def hook_kernels() -> None:
    # Release 0.36 renamed it.
    base: Any = getattr(linear, "Fp8BlockLinearKernel", None) or linear.Fp8BlockScaledMMLinearKernel
    construct = base.__init__

    @wraps(construct)
    def construct_and_take(kernel: Any, *arguments: Any, **named: Any) -> None:
        construct(kernel, *arguments, **named)
        if NAME not in envs.VLLM_DISABLED_KERNELS:
            _take_over(kernel)

    base.__init__ = construct_and_take


def _take_over(kernel: Any) -> None:
    settings, finish = get_current_vllm_config(), kernel.process_weights_after_loading
    tokens = settings.scheduler_config.max_num_batched_tokens
    tokens *= settings.parallel_config.data_parallel_size
    # torch.compile fuses vLLM's quantiser into the op before it. Alone, ours is the faster.
    is_fused = settings.compilation_config.mode == CompilationMode.VLLM_COMPILE
    multiply = _multiply(kernel.config.out_dtype, bool(envs.VLLM_BATCH_INVARIANT))

    def finish_loading(layer: Any) -> None:
        finish(layer)
        weight, scales = layer.weight, getattr(layer, "weight_scale_inv", None)
        scales = layer.weight_scale if scales is None else scales
        is_ours = (
            tuple(kernel.config.activation_quant_key.scale.group_shape) == (1, SCALE_BLOCK)
            and tuple(kernel.weight_group_shape) == (SCALE_BLOCK, SCALE_BLOCK)
            and _native.target_of("weight", weight) == "sm_90a"
        )
        if is_ours and _load(multiply, tokens, kernel.config.input_dtype, weight, scales):
            kernel.apply_block_scaled_mm = multiply
            kernel.apply_input_quant = kernel.apply_input_quant and is_fused
            # Or vLLM spends minutes at start-up on DeepGEMM's kernels for it, which nothing calls.
            deep_gemm_warmup.FP8_GEMM_NT_WARMUP_CACHE.add(weight.shape)

    kernel.process_weights_after_loading = finish_loading


def _multiply(out_dtype: torch.dtype, batch_invariant: bool) -> Multiply:
    def multiply(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        rows = (A, As) if is_fp8(A.dtype) else quantize(A)
        out = A.new_empty((A.shape[0], B.shape[0]), dtype=out_dtype)
        gemm(rows, (B, Bs), out=out, batch_invariant=batch_invariant)
        return out

    return multiply


def _load(
    multiply: Multiply, tokens: int, dtype: torch.dtype, weight: Tensor, scales: Tensor
) -> bool:
    """Loads the layer's kernels, and says whether it could. A bundle may hold only the experts'."""
    x = torch.empty(tokens, weight.shape[-1], dtype=dtype, device="meta")
    try:
        with preloading(weight.device):
            multiply(x, weight, x, scales)
    except (ValueError, _native.Error) as reason:
        declined.add(tuple(weight.shape))
        _report(f"leaves dense FP8 layers of {list(weight.shape)} to vllm: {reason}", True)
        return False
    _report("runs the dense layers in block FP8", False)
    return True


@cache
def _report(text: str, is_warning: bool) -> None:
    log = logger("vllm")
    (log.warning if is_warning else log.info)("Warpsmith %s", text)
