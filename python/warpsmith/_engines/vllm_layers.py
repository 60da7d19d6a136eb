"""Decides which of vLLM's MoE layers we run, and redirects their quantisation methods.

A method keeps its class, as vLLM's loaders go by the class's name. It goes on making and loading
the parameters, and we replace what follows: the stock back end's conversions, and its kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.utils import replace_parameter

from .._activations import Activation, CappedSilu, ClampedSilu, LimitedSilu, Situ
from . import packed
from .experts import (
    Experts,
    Format,
    Settings,
    Unsupported,
    fp8_format,
    int4_format,
    report,
    require,
)
from .vllm_kernel import TokenExperts, install_kernel

_FP8 = {"Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod", "ModelOptFp8MoEMethod"}
# These quantise 16-bit weights as they load.
_ONLINE_FP8 = {f"Fp8{kind}OnlineMoEMethod" for kind in ("PerTensor", "PerBlock", "Ptpc")}
_CODINGS = {
    "GptOssMxfp4MoEMethod": packed.MXFP4,
    "Mxfp4MoEMethod": packed.MXFP4,
    "PackedMxfp4MoEMethod": packed.COMPRESSED_MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": packed.COMPRESSED_MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": packed.COMPRESSED_MXFP4,
    "ModelOptMxFp8FusedMoE": packed.MXFP8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": packed.MXFP8,
    "ModelOptNvFp4FusedMoE": packed.NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": packed.COMPRESSED_NVFP4,
}
_COMPRESSED_INT4 = {
    f"CompressedTensors{kind}MoEMethod" for kind in ("WNA16", "WNA16Marlin", "W4A8Fp8")
}
# The all-to-all back ends, and whether each leaves its rows grouped by expert.
_IS_BATCHED = {
    "allgather_reducescatter": False,
    "deepep_high_throughput": False,
    "deepep_low_latency": True,
    "nixl_ep": True,
}


def take_over(layer: Any, method: Any) -> None:
    """Called before the layer has parameters, as the stock back end may pad them."""
    try:
        experts = Experts(_settings(layer, method))
    except Unsupported as reason:
        report("vllm", layer.layer_name, reason)
        return
    report("vllm", layer.layer_name, experts)

    def finish_loading(layer: Any) -> None:
        experts.prepare(layer)
        install_kernel(layer, method, experts)

    def finish_quantizing(layer: Any, *tensors: Tensor | None, **_: Tensor | None) -> None:
        scale = method.weight_scale_name
        names = "w13_weight", "w2_weight", f"w13_{scale}", f"w2_{scale}"
        for name, tensor in zip(names, tensors, strict=False):
            replace_parameter(layer, name, tensor)
        finish_loading(layer)

    def round_up(*arguments: Any, **named: Any) -> tuple[int, int]:
        hidden, _ = FusedMoEMethodBase.maybe_roundup_sizes(method, *arguments, **named)
        return hidden, experts.settings.intermediate

    if type(method).__name__ in _ONLINE_FP8:
        method._setup_kernel = finish_quantizing
    else:
        method.process_weights_after_loading = finish_loading
    if type(method).__name__ == "GptOssMxfp4MoEMethod":
        layer.weight_loader = _zeroing_first(layer.weight_loader)
    if type(method).__name__ == "CompressedTensorsWNA16MoEMethod":
        # In release 0.26 its own goes past the modular kernel.
        method.apply = partial(Fp8MoEMethod.apply, method)
    method.maybe_roundup_sizes = round_up
    method.experts_cls = TokenExperts
    # Weights that another process has converted for its back end are not as the checkpoint's.
    method.supports_pre_processed_weights = False
    # vLLM pads and slices around some back ends, but not around these.
    for name, plain in [("unquantized", "TRITON"), ("fp8", "TRITON"), ("mxfp4", "NONE")]:
        if (chosen := getattr(method, f"{name}_backend", None)) is not None:
            setattr(method, f"{name}_backend", type(chosen)[plain])


def _zeroing_first(load: Callable[..., Any]) -> Callable[..., Any]:
    """Release 0.26 reloads into uninitialised memory, and gpt-oss's last rank does not fill it."""

    @wraps(load)
    def zero_and_load(param: Tensor, *arguments: Any, **named: Any) -> Any:
        if not param.is_meta:
            param.data.zero_()
        return load(param, *arguments, **named)

    return zero_and_load


def _settings(layer: Any, method: Any) -> Settings:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    format = _format(method)
    require(not config.is_lora_enabled, "it has LoRA adapters")
    require(not config.rocm_aiter_fmoe_enabled, "AITER's MoE is turned on")
    all2all = parallel.all2all_backend
    is_spread = parallel.use_all2all_kernels or all2all == "passthrough"
    require(not is_spread or all2all in _IS_BATCHED, f"its all-to-all back end is {all2all}")
    is_batched = is_spread and _IS_BATCHED[all2all]
    require(
        format in ("16-bit", "block fp8") or not getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False),
        "VLLM_STRICT_QUANT_SCHEME forbids our way of quantising activations",
    )
    hidden, intermediate = FusedMoEMethodBase.maybe_roundup_sizes(
        method, config.hidden_dim, config.intermediate_size_per_partition, config.in_dtype, parallel
    )
    if format == packed.MXFP4:
        intermediate = packed.whole_blocks(intermediate)
    elif type(method).__name__ in _ONLINE_FP8:
        sizes = hidden, intermediate
        rounded = method.maybe_roundup_sizes(*sizes, config.in_dtype, parallel)
        require(rounded == sizes, "its sizes are no multiples of its FP8 blocks")
    activation, interleaved = _activation(layer)
    return Settings(
        format=format,
        dtype=config.in_dtype,
        device=torch.device(config.device),
        experts=config.num_local_experts,
        all_experts=config.num_experts,
        hidden=hidden,
        intermediate=intermediate,
        top_k=config.experts_per_token,
        max_tokens=config.max_num_tokens * parallel.dp_size * parallel.pcp_size,
        activation=activation,
        is_gated=config.is_act_and_mul,
        interleaved=interleaved,
        scale_name=getattr(method, "weight_scale_name", "weight_scale"),
        bias_name="bias" if config.has_bias else None,
        # Rebalancing moves an expert without its activation scale.
        static_scales=not parallel.enable_eplb,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        # vLLM has then multiplied the tokens already.
        weighted=not layer.apply_router_weight_on_input,
        takes_tokens=not is_batched,
        takes_masked_rows=is_batched,
        takes_fp8_rows=is_spread and format == "block fp8",
    )


def _format(method: Any) -> Format:
    # A subclass may add a step that we would leave out.
    name = type(method).__name__
    if name == "UnquantizedFusedMoEMethod":
        return "16-bit"
    if _CODINGS.get(name) == packed.MXFP4:
        return packed.MXFP4
    has_biases = name == "Fp8MoEMethod" or name in _ONLINE_FP8
    require(
        has_biases or not method.moe.has_bias, f"it has biases, and its weights are those of {name}"
    )
    if name in _CODINGS:
        config = getattr(method, "quant_config", None)
        encoding = getattr(config, "weight_scale_encoding", None)
        require(not encoding, f"its scales have the encoding {encoding}")
        return _CODINGS[name]
    if name in _COMPRESSED_INT4:
        it = method.weight_quant
        return int4_format(it.num_bits, it.group_size, it.actorder, not it.symmetric)
    if name == "AutoAWQMoEMethod":
        return int4_format(4, method.quant_config.group_size, False, True, "awq")
    if name == "AutoGPTQMoEMethod":
        it = method.quant_config
        require(it.is_sym, "its GPTQ weights have zero points")
        return int4_format(
            it.weight_bits, it.group_size, getattr(it, "desc_act", False), False, "gptq"
        )
    require(name in _FP8 | _ONLINE_FP8, f"its weights are those of {name}")
    return fp8_format(
        getattr(method, "moe_block_shape", getattr(method, "weight_block_size", None))
    )


def _activation(layer: Any) -> tuple[Activation, bool]:
    """Our activation, and whether it takes gate and up from alternating rows."""
    name = layer.activation.value
    alpha, beta, limit = layer.swiglu_alpha, layer.swiglu_beta, layer.swiglu_limit
    if name == "swigluoai":
        is_usual = alpha in (None, 1.702) and beta in (None, 1) and limit in (None, 7)
        require(is_usual, "its activation is swigluoai with other constants than gpt-oss's")
        return ClampedSilu(), True
    if name == "swigluoai_uninterleave" and beta == 1 and limit is not None:
        return ClampedSilu(1.0 if alpha is None else alpha, limit), False
    is_plain = alpha in (None, 1) and beta in (None, 0)
    if name == "swiglustep" and is_plain:
        return CappedSilu(7.0 if limit is None else limit), False
    if name == "situ" and is_plain and limit is None:
        config = layer.moe_config
        linear_beta = config.activation_situ_linear_beta or 0
        require(config.activation_situ_beta, "its activation is situ with no beta")
        return Situ(
            config.activation_situ_beta, linear_beta if linear_beta > 0 else math.inf
        ), False
    if name in ("silu", "swigluoai_uninterleave") and is_plain and limit is not None:
        return LimitedSilu(limit), False
    constants = "" if is_plain and limit is None else f" with {alpha=}, {beta=} and {limit=}"
    require(
        name in ("silu", "gelu", "gelu_tanh", "relu2_no_mul") and not constants,
        f"its activation is {name}{constants}",
    )
    return name.removesuffix("_no_mul"), False
