"""Our experts as the middle of vLLM's modular kernel, between its dispatch and its combine."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from .. import moe
from .._torch import SCALE_BLOCK, joined
from .experts import Experts

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


def _yes(*_: object) -> bool:
    return True


class _Experts(mk.FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, layer: Any, experts: Experts, quant_config: Any, **sizes: int) -> None:
        super().__init__(layer.moe_config, quant_config, **sizes)
        self._layer, self._experts = weakref.ref(layer), experts

    # vLLM asks these only while it chooses a back end, and we have checked more than they can say.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_yes)
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = staticmethod(_yes)

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: object) -> None:
        if hook is not None:
            raise NotImplementedError(
                "this model hooks into the experts' second GEMM, which Warpsmith does not offer; "
                "start it without the plug-in"
            )

    def _workspace_shape(self, tokens: int, top_k: int, experts: int) -> tuple[int]:
        """vLLM counts its workspace in 16-bit elements."""
        it = self._experts.settings
        sizes = {"experts": experts, "hidden": it.hidden, "intermediate": it.intermediate}
        return (-(-moe.workspace_bytes(tokens, top_k, **sizes) // 2),)


class TokenExperts(_Experts):
    """For rows of [tokens, hidden]. It weights and sums each token's results itself."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, hidden: int, top_k: int, *rest: Any) -> Shapes:
        # The first workspace overlaps the output.
        experts = self._experts.settings.experts
        return (0,), self._workspace_shape(tokens, top_k, experts), (tokens, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None,
        workspace2: Tensor,
        **_: Any,
    ) -> None:
        x, workspace = joined(hidden_states, a1q_scale), workspace2.view(torch.uint8)
        self._experts.run(
            self._layer(),
            x,
            topk_ids,
            topk_weights,
            output,
            expert_map=expert_map,
            workspace=workspace,
        )


class BatchedExperts(_Experts):
    """For rows of [experts, rows, hidden]. The combine that follows weights and sums them."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *rest: Any) -> Shapes:
        experts = self._experts.settings.experts
        return (0,), self._workspace_shape(experts * rows, 1, experts), (experts, rows, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        topk_ids: Tensor,
        expert_tokens_meta: Any,
        workspace2: Tensor,
        **_: Any,
    ) -> None:
        # The ids are this rank's own, and the other ranks are taken to send as many.
        expected = topk_ids.numel() * self.num_dispatchers // self._experts.settings.all_experts
        x, counts = joined(hidden_states, a1q_scale), expert_tokens_meta.expert_num_tokens
        self._experts.run_masked(
            self._layer(), x, counts, expected, output, workspace=workspace2.view(torch.uint8)
        )


def install_kernel(layer: Any, method: Any, experts: Experts) -> None:
    """A kernel holds none of the layer's tensors, so a reload keeps the one that is there."""
    if method.moe_kernel is not None:
        return
    # It describes only the tokens: they cross between ranks as FP8, or else we quantise them.
    quant_config = FusedMoEQuantConfig.make()
    if experts.settings.takes_fp8_rows:
        block = [SCALE_BLOCK, SCALE_BLOCK]
        quant_config = FusedMoEQuantConfig.make(layer.w13_weight.dtype, block_shape=block)
    around = maybe_make_prepare_finalize(
        moe=layer.moe_config,
        quant_config=quant_config,
        routing_tables=layer._expert_routing_tables(),
        allow_new_interface=True,
    )
    middle: _Experts
    if experts.settings.takes_masked_rows:
        middle = BatchedExperts(
            layer,
            experts,
            quant_config,
            max_num_tokens=around.max_num_tokens_per_rank(),
            num_dispatchers=around.num_dispatchers(),
        )
    else:
        middle = TokenExperts(layer, experts, quant_config)
    method.moe_quant_config, method.moe_kernel = quant_config, mk.FusedMoEKernel(around, middle)
    if type(around).__name__ == "MoEPrepareAndFinalizeNoDPEPModular":
        _write_straight_to_output(method.moe_kernel.impl)


def _write_straight_to_output(impl: Any) -> None:
    """Release 0.26 would give us a buffer of its workspace, and then copy that to the output."""
    run, allocate = impl._fused_experts, impl._allocate_buffers

    def run_into(*, output_alias: Tensor, **arguments: Any) -> Any:
        def allocate_others(*sizes: Any) -> tuple[Any, ...]:
            first, second, output, *rest = allocate(*sizes)
            return first, second, output_alias if output_alias.is_contiguous() else output, *rest

        impl._allocate_buffers = allocate_others
        try:
            return run(output_alias=output_alias, **arguments)
        finally:
            impl._allocate_buffers = allocate

    impl._fused_experts = run_into
