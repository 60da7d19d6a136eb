"""Decides which of SGLang's MoE layers we run, and runs them between its dispatch and combine."""

from __future__ import annotations

import math
from dataclasses import replace
from types import MethodType
from typing import Any

import msgspec
import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe import token_dispatcher, utils
from sglang.srt.runtime_context import get_exec, get_flags, get_lora, get_model, get_schedule
from sglang.srt.utils import get_bool_env_var

from .._activations import Activation, CappedSilu, ClampedSilu, LimitedSilu, Situ
from .._torch import joined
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

# These take their routing from the model, and their weights as the checkpoint has them.
_RUNNERS = ("auto", "triton", "deep_gemm")
_CODINGS = {
    "Mxfp4MoEMethod": packed.MXFP4,
    "CompressedTensorsW4A16Mxfp4MoE": packed.COMPRESSED_MXFP4,
    "ModelOptNvFp4FusedMoEMethod": packed.NVFP4,
    "CompressedTensorsW4A16Nvfp4MoE": packed.COMPRESSED_NVFP4,
}
# These methods leave the work to the layer's scheme.
_WITH_SCHEMES = ("CompressedTensorsFusedMoEMethod", "AWQMoEMethod", "GPTQMarlinMoEMethod")
# These hand over DeepEP's two layouts.
_ALL_TO_ALLS = ("deepep", "mooncake", "nixl")


def choosing_its_own_runner() -> Any:
    """Within it, SGLang makes layers as for `--moe-runner-backend auto`."""
    auto = utils.MoeRunnerBackend.AUTO
    # Release 1.0 keeps the choice with each model.
    if hasattr(utils, "bound_moe_backends") and (bound := utils.bound_moe_backends()):
        return get_model().override(
            moe_backends=msgspec.structs.replace(bound, runner_backend=auto)
        )
    return get_flags().moe.override(runner_backend=auto)


def take_over(layer: Any) -> None:
    """Called once the layer has its parameters, and before they are loaded."""
    name = layer.layer_name or f"layer {layer.layer_id}"
    try:
        experts = Experts(_settings(layer))
    except Unsupported as reason:
        report("sglang", name, reason)
        return
    report("sglang", name, experts)
    quantize = layer.quant_method.process_weights_after_loading

    def finish_loading(layer: Any) -> None:
        if experts.settings.is_fp8 and layer.w13_weight.dtype == experts.settings.dtype:
            quantize(layer)
        experts.prepare(layer)
        if experts.settings.takes_masked_rows:
            travels_as = "fp8" if experts.settings.takes_fp8_rows else "bf16"
            layer.dispatcher.set_quant_config({"dispatcher_output_dtype": travels_as})

    layer.quant_method.process_weights_after_loading = finish_loading
    layer.warpsmith_experts = experts
    run = _run_dispatched if experts.settings.takes_masked_rows else _run_tokens
    layer.run_moe_core = MethodType(run, layer)


def _run_tokens(layer: Any, dispatch_output: Any) -> Any:
    x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
    if layer.moe_runner_config.inplace:
        out = x
    else:
        with use_symmetric_memory(get_tp_group(), disabled=not is_allocation_symmetric()):
            out = x.new_empty(x.shape)
    if layer.moe_runner_config.apply_router_weight_on_input:
        x = (x * routing.topk_weights).to(x.dtype)
    layer.warpsmith_experts.run(layer, x, routing.topk_ids, routing.topk_weights, out)
    return token_dispatcher.StandardCombineInput(hidden_states=out)


def _run_dispatched(layer: Any, dispatch_output: Any) -> Any:
    experts, given = layer.warpsmith_experts, dispatch_output
    x = joined(given.hidden_states, given.hidden_states_scale)
    out = given.hidden_states.new_empty(given.hidden_states.shape, dtype=experts.settings.dtype)
    if given.format.is_deepep_ll():
        experts.run_masked(layer, x, given.masked_m, given.expected_m, out)
        return token_dispatcher.DeepEPLLCombineInput(out, given.topk_ids, given.topk_weights)
    experts.run(layer, x, given.topk_ids, given.topk_weights, out)
    return token_dispatcher.DeepEPNormalCombineInput(out, given.topk_ids, given.topk_weights)


def _settings(layer: Any) -> Settings:
    config, method = layer.moe_runner_config, layer.quant_method
    format = _format(layer)
    _require_our_surroundings(layer, format)
    is_spread = not utils.get_moe_a2a_backend().is_none()
    require(
        not config.apply_router_weight_on_input or (config.top_k == 1 and not is_spread),
        "it weights its input by several experts' weights, or after a dispatch",
    )
    travels_as = get_exec().moe.deepep_dispatcher_output_dtype
    takes_fp8_rows = is_spread and format == "block fp8"
    require(
        not is_spread or travels_as in ("auto", "bf16", "fp8" if takes_fp8_rows else "bf16"),
        f"its {format} experts would get tokens in {travels_as}",
    )
    activation, interleaved = _activation(config)
    intermediate, first = layer.intermediate_size_per_partition, next(layer.parameters())
    if not isinstance(format, packed.Coding):
        intermediate = layer.w13_weight.shape[1] // (1 + config.is_gated)
    elif format == packed.MXFP4:
        padded, intermediate = layer.w13_weight.shape[1] // 2, packed.whole_blocks(intermediate)
        require(intermediate <= padded, f"its {padded} channels are no whole blocks of MXFP4")
    has_biases = layer.with_bias and hasattr(layer, "w13_weight_bias")
    require(has_biases == layer.with_bias, f"{type(method).__name__} makes no biases for it")
    schedule = get_schedule()
    is_chunked = (schedule.chunked_prefill_size or 0) > 0
    tokens = schedule.chunked_prefill_size if is_chunked else schedule.max_prefill_tokens
    return Settings(
        format=format,
        dtype=config.params_dtype,
        # A loader may make the parameters on "meta", and fill them in later.
        device=torch.device("cuda") if first.is_meta else first.device,
        experts=layer.num_local_experts,
        all_experts=layer.num_experts,
        hidden=layer.hidden_size,
        intermediate=intermediate,
        top_k=config.top_k,
        max_tokens=tokens * (layer.moe_ep_size if is_spread else 1),
        activation=activation,
        is_gated=config.is_gated,
        interleaved=interleaved,
        scale_name="weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale",
        bias_name="weight_bias" if has_biases else None,
        static_scales=not get_exec().moe.enable_eplb,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        weighted=not config.apply_router_weight_on_input,
        # After an all-to-all, the model applies it.
        routed_scale=1.0 if is_spread else config.routed_scaling_factor or 1.0,
        takes_masked_rows=is_spread,
        takes_fp8_rows=takes_fp8_rows,
    )


def _require_our_surroundings(layer: Any, format: Format) -> None:
    config, kind = layer.moe_runner_config, type(layer).__name__
    require(kind in ("FusedMoE", "DeepEPMoE"), f"it is a {kind}, which may have steps of its own")
    require(not (get_lora().enable_lora or get_lora().lora_paths), "it has LoRA adapters")
    require(not (torch.version.hip and get_bool_env_var("SGLANG_USE_AITER")), "AITER is turned on")
    runner = utils.get_moe_runner_backend().value
    # Marlin is all that SGLang has for these on Hopper, and it pads only MXFP4.
    suits_marlin = isinstance(format, packed.Coding) and format.format in ("int4", "nvfp4")
    require(
        runner in _RUNNERS or (runner == "marlin" and suits_marlin),
        f"its runner is {runner}; pass --moe-runner-backend warpsmith to change that",
    )
    all_to_all = utils.get_moe_a2a_backend().value
    require(all_to_all in ("none", *_ALL_TO_ALLS), f"its all-to-all back end is {all_to_all}")
    require(all_to_all == "none" or not utils.is_sbo_enabled(), "it has single-batch overlap")
    require(
        not (config.no_combine or getattr(config, "no_combine_rows", False)),
        "its model sums the experts' results itself",
    )
    require(not layer.should_fuse_routed_scaling_factor_in_topk, "its routing scales the weights")


def _format(layer: Any) -> Format:
    # A subclass may add a step that we would leave out.
    method = layer.quant_method
    name = type(method).__name__
    if name == "UnquantizedFusedMoEMethod":
        return "16-bit"
    if name in _WITH_SCHEMES:
        method, name = layer.scheme, type(layer.scheme).__name__
    require(not getattr(method, "load_up_proj_weight_first", False), f"{name} loads up before gate")
    if name in _CODINGS:
        return _CODINGS[name]
    if name in ("CompressedTensorsWNA16MoE", "CompressedTensorsWNA16TritonMoE"):
        # For any such order, SGLang gives each rank the scales of all.
        is_reordered = method.actorder not in (None, "static") and (
            method.actorder == "group" or layer.moe_tp_size > 1
        )
        require(
            getattr(method, "sym", True),
            "it loads zero points in another layout than their library's",
        )
        return int4_format(method.num_bits, method.group_size, is_reordered, False)
    if name == "AWQMoEScheme":
        return int4_format(4, method.quant_config.group_size, False, True, "awq")
    if name == "GPTQMarlinMoEScheme":
        it = method.quant_config
        require(it.is_sym, "its GPTQ weights have zero points")
        is_shared_out = (
            layer.w2_scales.shape[1] * it.group_size <= layer.intermediate_size_per_partition
        )
        require(is_shared_out, "each tensor-parallel rank has the GPTQ scales of all")
        return int4_format(it.weight_bits, it.group_size, it.desc_act, False, "gptq")
    require(
        name in ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE"), f"its weights are those of {name}"
    )
    if getattr(method, "is_fp4_expert", False):
        return replace(packed.MXFP4, names=("weight", "weight_scale_inv"))
    if getattr(method, "use_mxfp8", False):
        require(layer.w13_weight.itemsize == 1, "it makes MXFP8 of its weights as they load")
        return replace(packed.MXFP8, names=("weight", "weight_scale_inv"))
    require(layer.w13_weight.is_floating_point(), f"its weights are {layer.w13_weight.dtype}")
    fp8_format(getattr(method, "w2_weight_block_size", None))
    return fp8_format(method.weight_block_size)


def _activation(config: Any) -> tuple[Activation, bool]:
    """Our activation, and whether it takes gate and up from alternating rows."""
    name, alpha, clamp = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    beta, limit = getattr(config, "gemm1_beta", None), config.swiglu_limit
    if name == "situ" and config.is_gated and beta is None and limit is None:
        return Situ(4.0 if alpha is None else alpha, math.inf if clamp is None else clamp), False
    require(
        config.is_gated != (name == "relu2"),
        f"its activation is {name} with {'a' if config.is_gated else 'no'} gate",
    )
    if name == "silu" and clamp is not None and alpha is None and beta is None:
        return CappedSilu(clamp), False
    if name == "silu" and None not in (alpha, clamp) and beta in (None, 1):
        return ClampedSilu(alpha, clamp), config.gate_up_interleaved
    is_plain = alpha is None and clamp is None and beta is None
    if name == "silu" and is_plain and limit is not None:
        return LimitedSilu(limit), False
    constants = "" if is_plain and limit is None else f" with {alpha=}, {beta=}, {clamp=}, {limit=}"
    require(
        name in ("silu", "gelu", "gelu_tanh", "relu2") and not constants,
        f"its activation is {name}{constants}",
    )
    return name, False
