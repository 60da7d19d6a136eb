"""DeepGEMM's mega MoE interface, over the fused layer."""

from __future__ import annotations

from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith import _native, ep, moe
from warpsmith._gemm import Activation
from warpsmith.compat._missing import StandIn, refuse
from warpsmith.compat._ranks import join

from .utils.layout import align

Pair = tuple[Tensor, Tensor]
_BLOCK, _DEADLINE = 128, 60.0


class SymmBuffer(StandIn):
    """The caller fills the first rows of `x`, `x_sf`, `topk_idx` and `topk_weights`."""

    def __init__(
        self, group: Any, experts: int, tokens: int, top_k: int, hidden: int, inner: int
    ) -> None:
        if hidden % _BLOCK or inner % _BLOCK or inner <= 0:
            raise ValueError("hidden and intermediate_hidden: must be multiples of 128")
        tokens = align(tokens, 384)
        self.group, self.num_experts, self.num_topk = group, experts, top_k
        self.num_max_tokens_per_rank, self.hidden, self.intermediate_hidden = tokens, hidden, inner
        ranks = join(group, _DEADLINE)
        sizes = {"experts": experts, "top_k": top_k, "hidden": hidden, "max_tokens": tokens}
        self._exchange: ep.Exchange | None = ep.Exchange(ranks, **sizes, dtype="bf16", fused=True)
        rows = self._exchange.capacity
        self._prepared: set[bool] = set()

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=ranks.device)

        fp8 = self._exchange._fp8
        self.x, self.x_sf = (
            zeros(fp8, tokens, hidden),
            zeros(torch.float32, tokens, hidden // _BLOCK),
        )
        self.topk_idx, self.topk_weights = (
            zeros(torch.int64, tokens, top_k),
            zeros(torch.float32, tokens, top_k),
        )
        # The activations with their scales, and room for the routing.
        ends = [rows * hidden, rows * hidden // 32, rows * inner, rows * inner // 32]
        routing = 4 * rows + tokens * (12 * top_k + 4 * experts + 16) + (1 << 17)
        self.buffer = zeros(torch.int8, sum(ends) + routing)
        parts = self.buffer[: sum(ends)].split(ends)
        self.l1_acts, self.l2_acts = (part.view(fp8).view(rows, -1) for part in parts[::2])
        self.l1_acts_sf, self.l2_acts_sf = (
            part.view(torch.float32).view(-1, rows).T for part in parts[1::2]
        )

    def destroy(self) -> None:
        self._exchange = None
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                setattr(self, name, None)


def get_symm_buffer_for_mega_moe(
    group: Any,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
) -> SymmBuffer:
    if activation != "swiglu" or not mma_type.startswith("fp8") or use_fp8_dispatch is False:
        refuse(f"a buffer for {activation} with {mma_type} or without FP8 dispatch")
    return SymmBuffer(
        group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    )


def transform_weights_for_mega_moe(
    l1_weights: Pair, l2_weights: Pair, activation: str = "swiglu"
) -> tuple[Pair, Pair]:
    """The kernels read the checkpoint's own layout, so nothing is copied."""
    if activation != "swiglu":
        refuse(f"the activation {activation}")
    for name, (values, scales) in {"l1_weights": l1_weights, "l2_weights": l2_weights}.items():
        if not values.is_floating_point() or scales.dtype != torch.float32:
            refuse(f"{name} of {values.dtype} with scales of {scales.dtype}")
    return (l1_weights[0], l1_weights[1]), (l2_weights[0], l2_weights[1])


def fp8_mega_moe(
    y: Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: tuple[int, ...] = (128, 128, 128),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    num_tokens_bound: int | None = None,
) -> None:
    if tuple(recipe) != (128, 128, 128) or activation != "swiglu":
        refuse(f"the recipe {recipe} with {activation}")
    buffer, tokens, stats = sym_buffer, len(y), cumulative_local_expert_recv_stats
    if buffer._exchange is None:
        raise RuntimeError("the buffer has been destroyed")
    if tokens > buffer.num_max_tokens_per_rank:
        raise ValueError(f"y: may have {buffer.num_max_tokens_per_rank} tokens, not {tokens}")

    curve: Activation = (
        "silu" if activation_clamp is None else warpsmith.LimitedSilu(activation_clamp)
    )
    mlp = moe.Mlp.fused(
        (l1_weights[0], l1_weights[1]), (l2_weights[0], l2_weights[1]), activation=curve
    )
    layer, options = (
        (mlp, None, None, (buffer._exchange._native, (None, None, stats))),
        (None, False),
    )
    if (activation_clamp is None) not in buffer._prepared:
        _native.prepare(layer, None, y, options)
        buffer._prepared.add(activation_clamp is None)
    x, ids = (buffer.x[:tokens], buffer.x_sf[:tokens]), buffer.topk_idx[:tokens]
    routing = ids, buffer.topk_weights[:tokens], None
    _native.layer(layer, x, routing, True, y, buffer.buffer.view(torch.uint8), options)
