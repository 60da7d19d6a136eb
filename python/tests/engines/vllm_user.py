"""vLLM's own MoE layer on two ranks, with the plug-in and the emulator behind it."""

import inspect
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import warpsmith.compat
from rank import MEETING, RANK, RANKS, Absent, Log, run_cases

warpsmith.compat.install()
Absent(
    "xgrammar",
    "llguidance",
    "meteorjson",
    "torchvision",
    "mistral_common",
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn",
)

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class Hopper(Platform):
    """vLLM chooses its back ends as on an H100, but its tensors are on the CPU."""

    _enum, device_name, device_type, dispatch_key = PlatformEnum.CUDA, "cuda", "cpu", "CPU"
    dist_backend = "gloo"
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
    device_count = classmethod(lambda cls: RANKS)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    supports_fp8 = classmethod(lambda cls: True)
    is_pin_memory_available = classmethod(lambda cls: False)


vllm.platforms._current_platform = Hopper()
torch.accelerator.empty_cache = lambda: None
for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(torch.ops._C, f"cutlass_{question}", lambda capability: False)

import checkpoint
import deep_ep
import writers
from checkpoint import EXPERTS, HIDDEN, Checkpoint
from vllm import config, distributed, envs, plugins
from vllm.distributed.device_communicators import all2all
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.fused_moe import utils as moe_utils
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as mxfp4_oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht import (
    DeepEPHTPrepareAndFinalize,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import (
    DeepEPLLPrepareAndFinalize,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

make_layer = getattr(moe_layer, "FusedMoEFactory", None) or moe_layer.FusedMoE
# It asks the model's config, and there is no model.
mxfp4_oracle._user_moe_activation_override = lambda: None
log = Log("vllm")
NAMES = {"NVFP4": "modelopt_fp4", "MXFP8": "modelopt_mxfp8"}


@contextmanager
def engine(**parallel):
    settings = config.VllmConfig(
        device_config=config.DeviceConfig("cpu"),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=RANKS, distributed_executor_backend="mp", **parallel
        ),
    )
    settings.scheduler_config.max_num_batched_tokens = 8
    with config.set_current_vllm_config(settings):
        yield settings


def layer_for(stored, quantization=None, **options):
    if quantization is not None:
        name = NAMES.get(quantization.get("quant_algo"), quantization["quant_method"])
        quantization = get_quantization_config(name).from_config(dict(quantization))
    return make_layer(
        EXPERTS,
        stored.ids.shape[1],
        HIDDEN,
        stored.w1.real.shape[1],
        params_dtype=stored.dtype,
        quant_config=quantization,
        prefix="model.layers.0.mlp.experts",
        ckpt_names=("w1", "w2", None if "no_mul" in options.get("activation", "") else "w3"),
        custom_routing_function=lambda **_: (stored.weights, stored.ids),
        **options,
    )


def load(layer, stored):
    """As the models' `load_weights` do."""
    experts = layer.routed_experts
    if experts.moe_config.has_bias:
        return load_as_gpt_oss(experts, stored)
    for name, shard, expert, tensor in stored.by_expert():
        if (parameter := getattr(experts, name, None)) is not None:
            parameter.weight_loader(parameter, tensor, name, shard, expert)


def load_as_gpt_oss(experts, stored):
    for name, tensor in stored.share_as_gpt_oss(RANK, RANKS, "bias").items():
        parameter = getattr(experts, name)
        if stored.format == "mxfp4":
            parameter.weight_loader(parameter, tensor, name, None, None)
        else:
            parameter.copy_(tensor)


def finish(layer):
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    assert log.take() == []


def call(layer, stored):
    with set_forward_context(None, config.get_current_vllm_config()):
        return layer(stored.x.clone(), torch.zeros(len(stored.x), EXPERTS))


@contextmanager
def serving(stored, quantization=None, parallel=None, **options):
    with engine(**parallel or {}):
        layer = layer_for(stored, quantization, **options)
        reload.record_metadata_for_reloading(layer)
        load(layer, stored)
        finish(layer)
        yield layer


def check(stored, quantization=None, expected=None, **options):
    with serving(stored, quantization, **options) as layer:
        before = warpsmith.stats()
        stored.assert_near(call(layer, stored), expected)
        assert warpsmith.stats() == before, "a kernel was not loaded ahead"


EXPERT_PARALLEL = {"enable_expert_parallel": True}
GPT_OSS = {"activation": "swigluoai", "has_bias": True}
MXFP4 = {"quant_method": "gpt_oss_mxfp4"}


def case_bf16_over_tensor_parallel_ranks():
    check(Checkpoint("bf16"))


def case_fp16_and_gelu_over_expert_parallel_ranks():
    check(Checkpoint("fp16", checkpoint.gelu), parallel=EXPERT_PARALLEL, activation="gelu")


def case_block_fp8():
    check(Checkpoint("block"), checkpoint.BLOCK_FP8)


def case_fp8_with_static_tensor_scales():
    check(Checkpoint("tensor"), checkpoint.STATIC_FP8)


def case_fp8_with_channel_scales():
    check(Checkpoint("channel"), checkpoint.compressed_tensors("channel"))


def case_other_activations():
    check(Checkpoint("bf16", checkpoint.gelu_tanh), activation="gelu_pytorch_tanh")
    check(Checkpoint("bf16", checkpoint.limited(0.5)), swiglu_limit=0.5)
    constants = {"swiglu_alpha": 1.5, "swiglu_beta": 1.0, "swiglu_limit": 0.5}
    stored = Checkpoint("bf16", checkpoint.clamped(1.5, 0.5))
    check(stored, activation="swigluoai_uninterleave", **constants)
    stored = Checkpoint("bf16", checkpoint.capped(7))
    stored.x *= 6
    check(stored, activation="swiglustep")
    if "activation_situ_beta" in inspect.signature(make_layer).parameters:
        constants = {"activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.75}
        check(Checkpoint("bf16", checkpoint.situ(0.5, 0.75)), activation="situ", **constants)


def case_ungated_experts():
    for format, quantization in [("bf16", None), *written("modelopt_fp8", "modelopt_nvfp4")]:
        check(Checkpoint(format, checkpoint.relu2), quantization, activation="relu2_no_mul")


def written(*formats):
    return [(it, writers.CONFIGS[it]) for it in formats]


def case_int4():
    for format, quantization in written("ct_int4_g32", "ct_int4_g64_zp", "awq", "gptq"):
        check(Checkpoint(format), quantization)


def case_small_floats_over_expert_parallel_ranks():
    formats = "modelopt_nvfp4", "ct_nvfp4", "ct_mxfp4", "modelopt_mxfp8", "ct_mxfp8"
    for format, quantization in written(*formats):
        check(Checkpoint(format), quantization, parallel=EXPERT_PARALLEL)


def case_packed_weights_that_only_a_whole_reload_changes():
    for format, quantization in written("ct_int4_g32", "modelopt_nvfp4"):
        first, second = Checkpoint(format), Checkpoint(format, seed=1)
        with serving(first, quantization) as layer:
            with pytest.raises(NotImplementedError, match="tensor by tensor"):
                load(layer, second)
            first.assert_near(call(layer, first))
            reload.initialize_layerwise_reload(layer)
            load(layer, second)
            reload.finalize_layerwise_reload(layer, None)
            first.assert_near(
                call(layer, first), second.expected(first.x, first.ids, first.weights)
            )


def case_gpt_oss_in_bf16():
    check(Checkpoint("bf16", checkpoint.clamped(1.702, 7), has_bias=True), **GPT_OSS)


def case_gpt_oss_in_mxfp4_with_one_copy_that_updates_reach():
    first, second, third = checkpoint.three_gpt_oss(inner=160)
    with serving(first, MXFP4, **GPT_OSS) as layer:
        first.assert_near(call(layer, first))
        held = sum(it.nbytes for it in layer.parameters())
        assert held < 1.4 * first.share_bytes(RANKS)
        addresses = [it.data_ptr() for it in layer.parameters() if it.numel() > EXPERTS]
        expected = lambda stored: stored.expected(first.x, first.ids, first.weights)  # noqa: E731

        load(layer, second)
        first.assert_near(call(layer, first), expected(second))
        reload.initialize_layerwise_reload(layer)
        load(layer, third)
        reload.finalize_layerwise_reload(layer, None)
        first.assert_near(call(layer, first), expected(third))
        assert addresses == [it.data_ptr() for it in layer.parameters() if it.numel() > EXPERTS]


def case_the_weight_on_the_input():
    stored = Checkpoint("bf16", top_k=1)
    expected = stored.expected(stored.x * stored.weights, weights=torch.ones_like(stored.weights))
    check(stored, expected=expected, apply_router_weight_on_input=True)


def case_experts_that_change_ranks_in_place():
    stored = Checkpoint("block")
    with serving(stored, checkpoint.BLOCK_FP8, EXPERT_PARALLEL) as layer:
        stored.assert_near(call(layer, stored))
        experts = layer.routed_experts
        for tensor in experts.get_expert_weights():
            as_bytes, both = tensor.view(torch.uint8), [None] * RANKS
            torch.distributed.all_gather_object(both, as_bytes)
            as_bytes.copy_(both[1 - RANK])
        experts.expert_map.copy_(experts.expert_map.roll(EXPERTS // RANKS))
        stored.assert_near(call(layer, stored))


def case_more_tokens_than_the_engine_announced():
    stored = Checkpoint("bf16")
    with engine() as settings:
        settings.scheduler_config.max_num_batched_tokens = 2
        layer = layer_for(stored)
        load(layer, stored)
        finish(layer)
        stored.assert_near(call(layer, stored))


def check_over_deep_ep(backend, manager):
    """Each rank has its own tokens."""
    ranks = distributed.get_ep_group()
    with engine():
        ranks.device_communicator.all2all_manager = manager(ranks.cpu_group)
    parallel = EXPERT_PARALLEL | {"all2all_backend": backend}
    for format, quantization in [("block", checkpoint.BLOCK_FP8), ("bf16", None)]:
        stored, own = Checkpoint(format), slice(RANK, None, RANKS)
        with serving(stored, quantization, parallel, is_sequence_parallel=True) as layer:
            routing = stored.weights[own].contiguous(), stored.ids[own].long()
            got = layer.routed_experts.forward_modular(stored.x[own].contiguous(), *routing)
            stored.assert_near(got, stored.expected()[own])


def case_deep_ep_with_low_latency():
    with patch.object(DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [HIDDEN, 2048]):
        check_over_deep_ep("deepep_low_latency", all2all.DeepEPLLAll2AllManager)


def case_deep_ep_with_high_throughput():
    with (
        patch.object(
            DeepEPHTPrepareAndFinalize, "maybe_roundup_layer_hidden_size", lambda size, _: size
        ),
        # vLLM's own quantiser needs a GPU.
        patch.object(
            moe_utils, "per_token_group_quant_fp8", lambda x, *_, **__: warpsmith.quantize(x)
        ),
    ):
        check_over_deep_ep("deepep_high_throughput", all2all.DeepEPHTAll2AllManager)


def case_deep_ep_with_an_elastic_buffer():
    """Its dispatcher alone, with a row for each slot: the other form needs Triton."""
    stored, own, local = Checkpoint("bf16"), slice(RANK, None, RANKS), EXPERTS // RANKS
    buffer = deep_ep.ElasticBuffer(distributed.get_ep_group().cpu_group, num_max_tokens_per_rank=4)
    kind = deepep_v2.DeepEPV2PrepareAndFinalize
    asks = "do_expand" in inspect.signature(kind).parameters
    options = {"do_expand": True, "do_cpu_sync": True, "expert_alignment": 4} if asks else {}
    dispatcher = kind(buffer, RANKS, RANKS, RANK * local, EXPERTS, stored.ids.shape[1], **options)
    x, routing = stored.x[own].contiguous(), (stored.weights[own], stored.ids[own].long())
    with patch.object(torch.cuda, "is_current_stream_capturing", lambda: False):
        rows, _, _, ids, weights = dispatcher.prepare(
            x, *routing, EXPERTS, None, False, FUSED_MOE_UNQUANTIZED_CONFIG
        )
    results, out = stored.expected(rows, ids, weights).bfloat16(), torch.empty_like(x)
    dispatcher.finalize(out, results, weights, ids, False, TopKWeightAndReduceNoOP())
    stored.assert_near(out, stored.expected()[own])


def case_layers_that_stay_with_vllm():
    def reason(quantization=None, **options):
        with engine() as settings:
            settings.lora_config = options.pop("lora", None)
            method = layer_for(
                Checkpoint("bf16"), quantization, **options
            ).routed_experts.quant_method
        assert "process_weights_after_loading" not in vars(method)
        return log.take()

    (line,) = reason(activation="silu_no_mul")
    assert "model.layers.0.mlp.experts" in line and "its activation is silu_no_mul" in line
    assert reason(activation="silu_no_mul") == []
    assert "LoRA" in reason(lora=config.LoRAConfig())[0]
    with patch.object(sys.modules[__name__], "HIDDEN", 132):
        assert "132" in reason()[0]


def dense_layer(mode=config.CompilationMode.NONE, rows=256):
    """A block-FP8 layer with this rank's share of the rows, and what those stand for."""
    torch.manual_seed(0)
    stored = checkpoint.matrix("block", rows, 2 * HIDDEN, has_bias=True)
    with engine() as settings:
        settings.kernel_config.linear_backend = "triton"
        settings.compilation_config.mode = mode
        settings.model_config = SimpleNamespace(dtype=torch.bfloat16)
        quantization = get_quantization_config("fp8").from_config(checkpoint.BLOCK_FP8)
        with set_default_torch_dtype(torch.bfloat16):
            layer = ColumnParallelLinear(2 * HIDDEN, rows, quant_config=quantization)
        for name, it in [("weight", "weight"), ("weight_scale_inv", "scale"), ("bias", "bias")]:
            getattr(layer, name).weight_loader(getattr(layer, name), getattr(stored, it)[0])
        layer.quant_method.process_weights_after_loading(layer)
    return layer, stored.real[0].chunk(RANKS)[RANK], stored.bias[0].chunk(RANKS)[RANK]


def case_dense_layers_in_block_fp8():
    for mode in (config.CompilationMode.NONE, config.CompilationMode.VLLM_COMPILE):
        layer, weight, bias = dense_layer(mode)
        kernel, x = layer.quant_method.fp8_linear, torch.randn(2, 3, 2 * HIDDEN).bfloat16()
        assert kernel.apply_input_quant == (mode == config.CompilationMode.VLLM_COMPILE)
        # vLLM's own quantiser needs a GPU.
        kernel.quant_fp8 = lambda x, *_, **__: warpsmith.quantize(x)
        before, expected = warpsmith.stats(), x.float() @ weight.T
        errors = (layer(x)[0] - expected - bias).abs() / expected.std()
        assert errors.max() < 0.15 and warpsmith.stats() == before and log.take() == []


def case_dense_layers_that_stay_with_vllm():
    def is_ours():
        return "apply_block_scaled_mm" in vars(dense_layer()[0].quant_method.fp8_linear)

    with patch.object(envs, "VLLM_DISABLED_KERNELS", ["warpsmith"]):
        assert not is_ours() and log.take() == []
    with patch.object(warpsmith._native, "gemm", side_effect=warpsmith.Error("no such kernel")):
        assert not is_ours() and "no such kernel" in log.take()[0]


def case_deep_gemm_warms_up_only_the_dense_layers_that_stay():
    def is_warmed_up(layer):
        with patch.object(deep_gemm_warmup, "fp8_gemm_nt") as multiply:
            deep_gemm_warmup._deepgemm_fp8_gemm_nt_warmup(layer.weight, layer.weight_scale_inv, 8)
        return multiply.called

    with patch.object(envs, "VLLM_DISABLED_KERNELS", ["warpsmith"]):
        left = dense_layer(rows=768)[0]
    with patch.object(
        deep_gemm_warmup, "get_mk_alignment_for_contiguous_layout", lambda: [128] * 2
    ):
        assert is_warmed_up(left) and not is_warmed_up(dense_layer()[0])


def case_compiled_graphs_are_cached_apart():
    with engine() as settings:
        key = getattr(settings, "compile_factors", None) or settings.compute_hash
        whole = key()
        dense_layer()
        assert "warpsmith" in whole and key() == whole
        with patch.object(warpsmith._native, "gemm", side_effect=warpsmith.Error("not bundled")):
            dense_layer(rows=512)
        assert "not bundled" in log.take()[0] and key() != whole


def case_a_cached_graph_finds_its_ops_before_any_trace():
    assert hasattr(torch.ops.warpsmith, "gemm") and hasattr(torch.ops.warpsmith, "quantize")


def start():
    """By the flag where vLLM has one for us, and else by the variable."""
    has_flag = hasattr(config.kernel, "validate_moe_backend")
    os.environ["WARPSMITH_PLUGIN"] = "0" if has_flag else "1"
    plugins.load_general_plugins()
    if has_flag:
        assert "warpsmith._engines.experts" not in sys.modules
        kernels = config.KernelConfig(moe_backend="warpsmith")
        config.VllmConfig(device_config=config.DeviceConfig("cpu"), kernel_config=kernels)
        assert os.environ["WARPSMITH_PLUGIN"] == "1"


if __name__ == "__main__":
    warpsmith.emulate("sm_90a")
    torch.set_grad_enabled(False)
    writers.start()
    start()
    with engine():
        distributed.init_distributed_environment(RANKS, RANK, f"file://{MEETING}", RANK, "gloo")
        distributed.initialize_model_parallel(RANKS)
    init_workspace_manager(torch.device("cpu"))
    run_cases(globals())
