"""DeepGEMM's mega MoE interface, over the fused layer.

We run FP8 weights with float32 block scales, as DeepGEMM does on Hopper. A layer's buffer, its
weights and its call must all be ours or all be the real package's, so all decide by one rule.
"""

from __future__ import annotations

from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith import _native, ep
from warpsmith._activations import Activation
from warpsmith._torch import SCALE_BLOCK
from warpsmith._weights import Interleaved
from warpsmith.compat._ranks import join
from warpsmith.compat._upstream import DEEP_GEMM, refuse, refuse_given

from .utils.math import align

__all__ = [
    "SymmBuffer",
    "fp8_fp4_mega_moe",
    "fp8_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "get_symm_buffer_for_sm90_mega_moe",
    "mega_moe_pre_dispatch_sm90",
    "requantize_fp8_weights_for_sm90_mega_moe",
    "transform_fp8_block_sf_for_sm90_mega_moe",
    "transform_weights_for_mega_moe",
    "transform_weights_for_mega_moe_sm90",
]

Pair = tuple[Tensor, Tensor]
_DEADLINE = 60.0
# The first matrix has so many rows of the gate, then as many of up, and so on.
_INTERLEAVE = 8


class SymmBuffer:
    """The caller fills the first rows of `x`, `x_sf`, `topk_idx` and `topk_weights`."""

    def __init__(
        self, group: Any, experts: int, tokens: int, top_k: int, hidden: int, inner: int
    ) -> None:
        if hidden % SCALE_BLOCK or inner % SCALE_BLOCK or inner <= 0:
            raise ValueError("hidden and intermediate_hidden: must be multiples of 128")
        tokens = align(tokens, 384)
        self.group, self.num_experts, self.num_topk = group, experts, top_k
        self.num_max_tokens_per_rank, self.hidden, self.intermediate_hidden = tokens, hidden, inner
        ranks = join(group, _DEADLINE)
        sizes = {"experts": experts, "top_k": top_k, "hidden": hidden, "max_tokens": tokens}
        self._exchange: ep.Exchange | None = ep.Exchange(ranks, **sizes, dtype="bf16", fused=True)
        rows = self._exchange.capacity
        self._prepared: set[type] = set()

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=ranks.device)

        fp8 = self._exchange._fp8
        self.x, self.x_sf = (
            zeros(fp8, tokens, hidden),
            zeros(torch.float32, tokens, hidden // SCALE_BLOCK),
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


def _is_for_block_fp8(mma_type: str) -> bool:
    """Whether the weights will be ours. With no real package, nothing else can run."""
    if DEEP_GEMM.find("get_symm_buffer_for_mega_moe") is None:
        return mma_type.startswith("fp8")
    # On Hopper, SGLang's fork has only such weights, and vLLM's has FP4 ones too.
    types = ("fp8xfp8", "fp8xfp4") if DEEP_GEMM.find("fp8_mega_moe") else ("fp8xfp8",)
    is_hopper = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9
    return is_hopper and mma_type in types


@DEEP_GEMM.or_else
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
    **later: object,
) -> SymmBuffer:
    refuse_given(**later)
    if activation != "swiglu" or not _is_for_block_fp8(mma_type) or use_fp8_dispatch is False:
        refuse(f"a buffer for {activation} with {mma_type} or without FP8 dispatch")
    return SymmBuffer(
        group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    )


get_symm_buffer_for_sm90_mega_moe = get_symm_buffer_for_mega_moe


def _block_fp8(name: str, weights: Pair) -> Pair:
    if isinstance(weights, Tensor):
        refuse(f"{name} without scales")
    values, scales = weights
    if not values.is_floating_point() or scales.dtype != torch.float32:
        refuse(f"{name} of {values.dtype} with scales of {scales.dtype}")
    return values, scales


@DEEP_GEMM.or_else
def transform_weights_for_mega_moe(
    l1_weights: Pair, l2_weights: Pair, activation: str = "swiglu", arch_major: int | None = None
) -> tuple[Pair, Pair]:
    """Interleaves the gate's rows with up's, which the engines also do for themselves."""
    if activation != "swiglu":
        refuse(f"the activation {activation}")
    values, scales = _block_fp8("l1_weights", l1_weights)
    by_turns = values.unflatten(-2, (2, -1, _INTERLEAVE)).transpose(-4, -3).reshape(values.shape)
    return (by_turns, scales), _block_fp8("l2_weights", l2_weights)


transform_weights_for_mega_moe_sm90 = transform_weights_for_mega_moe


def transform_fp8_block_sf_for_sm90_mega_moe(w: Tensor, sf: Tensor, is_l1: bool) -> Tensor:
    """Our kernel reads the scales as the checkpoint has them."""
    return _block_fp8("w", (w, sf))[1]


def requantize_fp8_weights_for_sm90_mega_moe(
    weights: Pair, is_sf_transposed_for_utccp: bool = False
) -> Pair:
    """MXFP8 weights with the greatest of each word's four scales in place of all four."""
    values, words = weights
    exponents = words.flatten().view(torch.uint8).view(*words.shape, 4)
    greatest = exponents.amax(-1)
    factors = torch.exp2(exponents.float() - greatest[..., None]).flatten(-2)
    if is_sf_transposed_for_utccp:
        # The scales of each 128 rows are then stored as a transposed matrix of 4 by 32.
        factors = factors.unflatten(-2, (-1, 32, 4)).transpose(-3, -2).flatten(-4, -2)
    rescaled = values.float().unflatten(-1, (-1, 32)) * factors[..., None]
    repeated = greatest.repeat_interleave(4, -1).view(torch.int32)
    return rescaled.flatten(-2).to(values.dtype), torch.empty_like(words).copy_(repeated)


@DEEP_GEMM.or_else
def mega_moe_pre_dispatch_sm90(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    buf_x: Tensor,
    buf_x_sf: Tensor,
    buf_topk_idx: Tensor,
    buf_topk_weights: Tensor,
    num_tokens: int,
    group_size: int = 128,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Fills a buffer. Its rows past `num_tokens` get no expert."""
    if group_size != SCALE_BLOCK:
        refuse(f"the group_size {group_size}")
    used = slice(num_tokens)
    warpsmith.quantize(x[used], out=(buf_x[used], buf_x_sf[used]))
    buf_topk_idx[used], buf_topk_idx[num_tokens:] = topk_idx[used], -1
    torch.mul(topk_weights[used], routed_scaling_factor, out=buf_topk_weights[used])


@DEEP_GEMM.or_else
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
    if tuple(recipe) != (128, 128, 128):
        refuse(f"the recipe {recipe}")
    function = _activation(activation, activation_clamp, 1.0, 0.0)
    _run(y, l1_weights, l2_weights, sym_buffer, cumulative_local_expert_recv_stats, function)


# vLLM looks for `shared_l1_weights` among the parameters, and without it runs those experts apart.
@DEEP_GEMM.or_else
def fp8_fp4_mega_moe(
    y: Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: tuple[int, ...] | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    num_tokens_for_block_m: int | None = None,
    weight_layout: str = "native",
    **later: object,
) -> None:
    refuse_given(**later)
    if weight_layout != "native":
        refuse(f"the weight_layout {weight_layout}")
    function = _activation(activation, activation_clamp, activation_alpha, activation_beta)
    _run(y, l1_weights, l2_weights, sym_buffer, cumulative_local_expert_recv_stats, function)


def _activation(name: str, limit: float | None, alpha: float, beta: float) -> Activation:
    if name == "swiglu" and (alpha, beta) == (1, 0):
        return "silu" if limit is None else warpsmith.LimitedSilu(limit)
    if name == "swiglu" and beta == 1 and limit is not None:
        return warpsmith.ClampedSilu(alpha, limit)
    refuse(f"the activation {name} with {alpha=} and {beta=}")


def _run(
    y: Tensor, l1: Pair, l2: Pair, buffer: SymmBuffer, stats: Tensor | None, activation: Activation
) -> None:
    if not isinstance(buffer, SymmBuffer):
        refuse("another package's buffer")
    if buffer._exchange is None:
        raise RuntimeError("the buffer has been destroyed")
    tokens = len(y)
    if tokens > buffer.num_max_tokens_per_rank:
        raise ValueError(f"y: may have {buffer.num_max_tokens_per_rank} tokens, not {tokens}")
    # Without a matrix for up, the first holds both.
    gate, up = (Interleaved(_block_fp8("l1_weights", l1), is_up) for is_up in (False, True))
    mlp: Any = gate, up, _block_fp8("l2_weights", l2), None, activation, None
    layer = mlp, None, None, None, (buffer._exchange._native, (None, None, stats))
    options = None, False
    if type(activation) not in buffer._prepared:
        _native.prepare(layer, None, y, options)
        buffer._prepared.add(type(activation))
    x, ids = (buffer.x[:tokens], buffer.x_sf[:tokens]), buffer.topk_idx[:tokens]
    routing: _native._Routing = "given", ids, buffer.topk_weights[:tokens], None
    _native.layer(layer, x, routing, (True, 1.0), y, buffer.buffer.view(torch.uint8), options)


def __getattr__(name: str) -> Any:
    return DEEP_GEMM.missing(f"mega.{name}")
