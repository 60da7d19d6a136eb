"""SGLang's own MoE layer on two ranks, with the plug-in and the emulator behind it."""

import argparse
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import warpsmith.compat
from rank import MEETING, RANK, RANKS, Absent, Log, run_cases

warpsmith.compat.install()
Absent(
    "torchvision",
    "sgl_kernel",
    "xgrammar",
    "flashinfer",
    "sentencepiece",
    "mistral_common",
    "meteorjson",
)

import xgrammar

xgrammar.StructuralTag = dict

import checkpoint
import sglang
import writers
from checkpoint import EXPERTS, HIDDEN, Checkpoint
from sglang.srt import distributed, plugins, runtime_context
from sglang.srt.layers.moe import token_dispatcher, utils
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import marlin_utils, modelopt_quant
from sglang.srt.layers.quantization.awq import AWQMarlinConfig
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.gptq import GPTQMarlinConfig
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.server_args import ServerArgs

IS_NEW = not sglang.__version__.startswith("0.")
CONFIGS = {
    "fp8": Fp8Config,
    "compressed-tensors": CompressedTensorsConfig,
    "mxfp4": Mxfp4Config,
    "mxfp8": Fp8Config,
    "awq": AWQMarlinConfig,
    "gptq": GPTQMarlinConfig,
    "modelopt": modelopt_quant.ModelOptFp4Config,
}
log = Log("sglang")
token_dispatcher.standard.get_device = lambda: "cpu"
marlin_utils._check_marlin_supported = lambda *_, **__: (True, None)


@contextmanager
def engine(ep=1, **arguments):
    usual = {"tp_size": RANKS, "ep_size": ep, "device": "cpu", "chunked_prefill_size": 8}
    places = {"moe_ep_size": ep, "moe_ep_rank": RANK % ep}
    places |= {"moe_tp_size": RANKS // ep, "moe_tp_rank": RANK // ep}
    if ep > 1:
        ranks = runtime_context.get_parallel()
        places |= {"moe_ep_group": ranks.moe_tp_group, "moe_tp_group": ranks.moe_ep_group}
    with (
        runtime_context.get_context().override_server_args(**usual | arguments) as settings,
        runtime_context.get_parallel().override(**places),
    ):
        utils.initialize_moe_config(*[settings][IS_NEW:])
        yield


def layer_for(stored, quantization=None, kind=FusedMoE, has_fp4_experts=False, **options):
    if quantization is not None:
        quantization = CONFIGS[quantization["quant_method"]].from_config(dict(quantization))
        quantization.is_fp4_experts = has_fp4_experts
    return kind(
        num_experts=EXPERTS,
        hidden_size=HIDDEN,
        intermediate_size=stored.w1.real.shape[1],
        layer_id=0,
        top_k=stored.ids.shape[1],
        params_dtype=stored.dtype,
        quant_config=quantization,
        prefix="model.layers.0.mlp.experts",
        **options,
    )


def load(layer, stored):
    """As the models' `load_weights` do."""
    if not layer.with_bias:
        for name, shard, expert, tensor in stored.by_expert():
            name = name if hasattr(layer, name) else name.removesuffix("_packed")
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.weight_loader(parameter, tensor, name, shard, expert)
        return
    for name, tensor in stored.share_as_gpt_oss(RANK, RANKS, "weight_bias").items():
        parameter = getattr(layer, name)
        if stored.format == "mxfp4":
            parameter.weight_loader(parameter, tensor, name, None, None)
        else:
            parameter.copy_(tensor)


def call(layer, stored):
    """The sum over the ranks."""
    part = layer(stored.x.clone(), StandardTopKOutput(stored.weights, stored.ids, None)).float()
    torch.distributed.all_reduce(part)
    return part


@contextmanager
def serving(stored, quantization=None, arguments=None, **options):
    with engine(**arguments or {}):
        layer = layer_for(stored, quantization, **options)
        load(layer, stored)
        layer.quant_method.process_weights_after_loading(layer)
        assert log.take() == []
        yield layer


def check(stored, quantization=None, expected=None, **options):
    with serving(stored, quantization, **options) as layer:
        before = warpsmith.stats()
        stored.assert_near(call(layer, stored), expected)
        assert warpsmith.stats() == before, "a kernel was not loaded ahead"


EXPERT_PARALLEL = {"ep": RANKS}
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}


def case_bf16_over_tensor_parallel_ranks():
    stored = Checkpoint("bf16")
    check(stored, expected=2.5 * stored.expected(), routed_scaling_factor=2.5)


def case_fp16_and_gelu_over_expert_parallel_ranks():
    stored = Checkpoint("fp16", checkpoint.gelu)
    check(stored, arguments=EXPERT_PARALLEL, activation="gelu", inplace=False)


def case_block_fp8():
    check(Checkpoint("block"), checkpoint.BLOCK_FP8)


def case_fp8_with_static_tensor_scales():
    check(Checkpoint("tensor"), checkpoint.STATIC_FP8)


def case_fp8_with_channel_scales():
    check(Checkpoint("channel"), checkpoint.compressed_tensors("channel"))


def case_other_activations():
    check(Checkpoint("bf16", checkpoint.gelu_tanh), activation="gelu_tanh")
    check(Checkpoint("bf16", checkpoint.limited(0.5)), swiglu_limit=0.5)
    constants = {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False}
    check(Checkpoint("bf16", checkpoint.clamped(1.5, 0.5)), **constants)
    check(Checkpoint("bf16", checkpoint.capped(0.5)), gemm1_clamp_limit=0.5)
    constants = {"gemm1_alpha": 0.5, "gemm1_clamp_limit": 0.75}
    check(Checkpoint("bf16", checkpoint.situ(0.5, 0.75)), activation="situ", **constants)
    check(Checkpoint("bf16", checkpoint.relu2), activation="relu2", is_gated=False)


# What our flag leaves.
FLAGGED = {"moe_runner_backend": "triton"}


def case_int4():
    for format in ["ct_int4_g32", "awq", "gptq"]:
        ranks = EXPERT_PARALLEL if format == "gptq" else {}
        check(Checkpoint(format), writers.CONFIGS[format], arguments=FLAGGED | ranks)


@patch.object(modelopt_quant, "is_cuda", lambda: True)
@patch.object(modelopt_quant, "swizzle_blockscale", lambda scales: scales.clone())
@patch.object(
    modelopt_quant,
    "_worker_device_capability" if IS_NEW else "get_device_capability",
    lambda: (9, 0),
)
def case_small_floats():
    for format in ["modelopt_nvfp4", "ct_nvfp4", "ct_mxfp4"][: 1 + 2 * IS_NEW]:
        check(Checkpoint(format), writers.CONFIGS[format], arguments=FLAGGED | EXPERT_PARALLEL)


def case_small_floats_under_the_names_of_fp8():
    """MXFP8, and DeepSeek-V4's experts."""
    for format, quantization in (
        ("ct_mxfp8", {"quant_method": "mxfp8", "activation_scheme": "dynamic"}),
        ("ct_mxfp4", checkpoint.BLOCK_FP8),
    ):
        stored = Checkpoint(format)
        for tensors in [*stored.w1.written, *stored.w2.written, *stored.w3.written]:
            tensors["weight_scale_inv"] = tensors.pop("weight_scale")
            if format == "ct_mxfp4":
                tensors["weight"] = tensors.pop("weight_packed").view(torch.int8)
                tensors["weight_scale_inv"] = tensors["weight_scale_inv"].view(torch.float8_e8m0fnu)
        check(stored, quantization, has_fp4_experts=format == "ct_mxfp4")


def case_gpt_oss_in_bf16():
    check(Checkpoint("bf16", checkpoint.clamped(1.702, 7), has_bias=True), **GPT_OSS)


def case_gpt_oss_in_mxfp4_with_one_copy_that_updates_reach():
    first, second, _ = checkpoint.three_gpt_oss(inner=192)
    with serving(first, {"quant_method": "mxfp4"}, **GPT_OSS) as layer:
        first.assert_near(call(layer, first))
        assert sum(it.nbytes for it in layer.parameters()) < 1.4 * first.share_bytes(RANKS)
        addresses = [it.data_ptr() for it in layer.parameters()]
        expected = second.expected(first.x, first.ids, first.weights)
        load(layer, second)
        first.assert_near(call(layer, first), expected)
        layer.quant_method.process_weights_after_loading(layer)
        first.assert_near(call(layer, first), expected)
        assert addresses == [it.data_ptr() for it in layer.parameters()]


def case_the_weight_on_the_input():
    stored = Checkpoint("bf16", top_k=1)
    expected = stored.expected(stored.x * stored.weights, weights=torch.ones_like(stored.weights))
    check(stored, expected=expected, apply_router_weight_on_input=True)


def case_fp8_weights_updated_in_place():
    first, second = Checkpoint("tensor"), Checkpoint("tensor", seed=1)
    with serving(first, checkpoint.STATIC_FP8, EXPERT_PARALLEL) as layer:
        first.assert_near(call(layer, first))
        load(layer, second)
        second.assert_near(call(layer, second))


def case_torch_compile_traces_it_whole():
    stored = Checkpoint("block")
    with serving(stored, checkpoint.BLOCK_FP8) as layer:
        layer.run_moe_core = torch.compile(layer.run_moe_core, backend="aot_eager", fullgraph=True)
        stored.assert_near(call(layer, stored))


def case_deep_ep_in_both_modes():
    """One buffer serves both, as in a server that prefills and decodes."""
    arguments = EXPERT_PARALLEL | {"moe_a2a_backend": "deepep", "deepep_mode": "auto"}
    hopper = SimpleNamespace(multi_processor_count=132)
    dispatcher = token_dispatcher.deepep
    for format, quantization in [("block", checkpoint.BLOCK_FP8), ("bf16", None)]:
        stored, own = Checkpoint(format), slice(RANK, None, RANKS)
        with (
            patch.dict(os.environ, SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK="4"),
            patch.object(torch.cuda, "get_device_properties", lambda device: hopper),
            patch("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True),
            # SGLang's own quantiser needs a GPU.
            patch.object(
                dispatcher,
                "sglang_per_token_group_quant_fp8",
                lambda x, *_, **__: warpsmith.quantize(x),
            ),
            serving(stored, quantization, arguments, kind=DeepEPMoE) as layer,
        ):
            routing = StandardTopKOutput(stored.weights[own], stored.ids[own], None)
            for is_prefill in (True, False, True):
                with patch.object(dispatcher, "get_is_extend_in_batch", return_value=is_prefill):
                    got = layer(stored.x[own].contiguous(), routing)
                stored.assert_near(got, stored.expected()[own])


def case_deep_ep_with_an_elastic_buffer():
    """Its dispatcher alone, which only later releases have."""
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    stored, own, local = Checkpoint("bf16"), slice(RANK, None, RANKS), EXPERTS // RANKS
    routing = StandardTopKOutput(stored.weights[own], stored.ids[own], None)
    sizes = stored.ids.shape[1], EXPERTS, local, HIDDEN, torch.bfloat16
    with engine(**EXPERT_PARALLEL, deepep_v2_mode="hybrid"):
        ranks = torch.distributed.group.WORLD
        dispatcher = deepep_v2.DeepEPv2Dispatcher(ranks, *sizes, use_fp8_dispatch=False)
        for is_prefill in (True, False):
            with patch.object(deepep_v2, "get_is_extend_in_batch", return_value=is_prefill):
                got = dispatcher.dispatch(stored.x[own].contiguous(), routing)
            rows, weights = got.hidden_states, got.topk_weights[:, None]
            ends, places = got.psum_num_recv_tokens_per_expert, torch.arange(len(rows))
            ids = RANK * local + torch.searchsorted(ends, places, right=True).clamp(max=local - 1)
            results = stored.expected(rows, ids[:, None], weights).bfloat16()
            out = dispatcher.combine(deepep_v2.DeepEPv2CombineInput(results, None))
            stored.assert_near(out, stored.expected()[own])


def case_layers_that_stay_with_sglang():
    def reason(arguments=None, **options):
        with engine(**arguments or {}):
            layer = layer_for(Checkpoint("bf16"), **options)
        assert "run_moe_core" not in vars(layer)
        return log.take()

    (line,) = reason(activation="gelu", gemm1_clamp_limit=3.0)
    assert "model.layers.0.mlp.experts" in line and "clamp=3.0" in line
    assert reason(activation="gelu", gemm1_clamp_limit=3.0) == []
    assert "LoRA" in reason({"enable_lora": True})[0]
    assert "sums the experts' results itself" in reason(no_combine=True, inplace=False)[0]
    with patch.object(sys.modules[__name__], "HIDDEN", 132):
        assert "132" in reason()[0]


def start():
    """By the flag."""
    os.environ.pop("WARPSMITH_PLUGIN", None)
    plugins.load_plugins()
    assert "warpsmith._engines.experts" not in sys.modules
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = parser.parse_args(["--model-path", "dummy", "--moe-runner-backend", "warpsmith"])
    settings = ServerArgs.from_cli_args(flags)
    if IS_NEW:
        settings.resolve_once()
    assert (settings.moe_runner_backend, os.environ["WARPSMITH_PLUGIN"]) == ("triton", "1")


if __name__ == "__main__":
    warpsmith.emulate("sm_90a")
    torch.set_grad_enabled(False)
    writers.start()
    start()
    with engine():
        distributed.init_distributed_environment(RANKS, RANK, f"file://{MEETING}", RANK, "gloo")
        distributed.initialize_model_parallel(*[RANKS][IS_NEW:])
    run_cases(globals())
